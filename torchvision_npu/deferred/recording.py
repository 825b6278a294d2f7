"""One call of a processor, and the memory of its tensors, which is written when the call ends."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, Callable

import torch

from .. import pool, report
from ..engines.host.assembly import UNCHANGED, Assembly, Levels, levels_of_floats
from ..records import Declined
from ..records.pieces import Axis, Piece, Pieces, nested
from .tensor import Contents, computed, contents_of, outside_modes

OPERATION = "preprocess"
TO_DEVICE = "the pixels go to a device"
SMALL = "the picture, or a part cut from it, is small"
_AS_FLOATS = UNCHANGED.float()

SharedMemory = Callable[[int], Any]  # a storage of that many bytes that is ready to send, or None


class Memory:
    """What a tensor and its views share."""

    value: torch.Tensor | None = None
    assembly: Assembly | None = None  # while the value is being written

    def __init__(self, recording: Recording, dtype: torch.dtype, size: int, pieces: Iterable[Piece]) -> None:
        self.recording, self.dtype, self.size, self.pieces = recording, dtype, size, Pieces(pieces)
        self.is_inference = torch.is_inference_mode_enabled()

    def compute(self) -> torch.Tensor:
        if self.value is None:
            self.recording.interrupt()
            _start([self])
        assert self.value is not None
        if self.assembly:
            self.assembly.finish()
            self.assembly = None
        return self.value


class BorrowedMemory(Memory):
    """An ordinary tensor's. Pieces read it in place, until other code gets it and might change it."""

    def __init__(self, recording: Recording, tensor: torch.Tensor) -> None:
        self.recording, self.dtype, self._tensor = recording, tensor.dtype, tensor
        self.size = 1 + sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride()))
        self.is_inference = tensor.is_inference()
        self._lent: Callable[[], Levels | None] = lambda: None

    def _axes(self) -> tuple[Axis, ...]:
        pairs = zip(self._tensor.shape, self._tensor.stride())
        return nested(Axis(length, stride, stride) for length, stride in pairs if stride)

    @cached_property
    def pieces(self) -> Pieces:  # type: ignore[override]
        tensor, axes = self._tensor, self._axes()
        if any(outer.step < inner.length * inner.step for outer, inner in zip(axes, axes[1:])):
            raise Declined("the tensor overlaps itself")
        if self.dtype is torch.uint8:
            levels = Levels.of(tensor)
            self._lent = weakref.ref(levels)
            return Pieces([Piece(levels, UNCHANGED, axes)])
        if self.size != tensor.numel() or 0 in tensor.stride():
            raise Declined("the floats have gaps")
        self.recording.floats.append(self)
        return Pieces([Piece(levels_of_floats(tensor), _AS_FLOATS, axes)])

    def compute(self) -> torch.Tensor:
        if self.value is None:
            vars(self).pop("pieces", None)
            self.value = self._tensor.as_strided((self.size,), (1,))
            if levels := self._lent():
                # Only the view's own pages are touched, though it may be a crop of a huge picture.
                view = self._axes()
                shape, strides = [axis.length for axis in view], [axis.step for axis in view]
                copy = torch.empty_like(self.value).as_strided(shape, strides)
                levels.move_to(copy.copy_(self.value.as_strided(shape, strides)))
        return self.value


def _start(memories: Sequence[Memory], shared: SharedMemory = lambda size: None) -> None:
    """Gives them their places, and one assembly that takes over their pieces."""
    values = []
    for memory in memories:
        with outside_modes(memory.is_inference):
            layout = (memory.size,), (1,), memory.dtype
            storage = shared(memory.size * memory.dtype.itemsize)
            values.append(pool.empty(*layout) if storage is None else pool.tensor_over(storage, *layout))
    work = Assembly((it, value) for memory, value in zip(memories, values) for it in memory.pieces.all)
    for memory, value in zip(memories, values):
        memory.assembly, memory.value = work, value
        del memory.pieces


class View(Contents):
    """Its layout takes its part when torch is to make another view."""

    layout: torch.Tensor

    def __init__(self, memory: Memory, layout: torch.Tensor) -> None:
        self.memory, self.layout, self.offset = memory, layout, int(layout.storage_offset())
        self.shape, self.dtype, self.is_inference = layout.shape, memory.dtype, memory.is_inference

    def track(self, tensor: torch.Tensor) -> None:
        self.memory.recording.tensors.append(weakref.ref(tensor))

    def is_waiting(self) -> bool:
        return self.memory.value is None

    def _compute(self) -> torch.Tensor:
        value = self.memory.compute()
        return value.as_strided(self.shape, self.layout.stride(), value.storage_offset() + self.offset)

    def copied(self, steps: Sequence[int], start: int = 0) -> list[Piece]:
        return self.memory.pieces.copied(self.shape, self.layout.stride(), self.offset, steps, start)


class _Thread(threading.local):
    recording: Recording | None = None


_thread = _Thread()


def current() -> Recording | None:
    return _thread.recording


class Recording:
    """No deferred tensor outlives it, even in a traceback."""

    def __init__(self, shared: SharedMemory) -> None:
        self._shared = shared
        self.tensors: list[weakref.ref[torch.Tensor]] = []
        self.floats: list[BorrowedMemory] = []
        self.pictures = 0
        self.reason = ""  # for the first thing that was not recorded
        self.was_interrupted = False

    def decline(self, reason: str) -> None:
        if not self.was_interrupted:
            self.reason = self.reason or reason

    def __enter__(self) -> Recording:
        _thread.recording = self
        return self

    def interrupt(self) -> None:
        """Before pixels are computed early. Levels made from floats would only add to their memory."""
        self.was_interrupted = True
        while self.floats:
            self.floats.pop().compute()

    def _finish(self) -> bool:
        """Whether anything was left to compute."""
        alive = [tensor for reference in self.tensors if (tensor := reference()) is not None]
        memories = (view.memory for tensor in alive if isinstance(view := contents_of(tensor), View))
        due = list(dict.fromkeys(it for it in memories if it.value is None and type(it) is Memory))
        _start(due, self._shared)
        for tensor in alive:
            computed(tensor)
        self.tensors, self.floats = [], []
        return bool(due)

    def __exit__(self, error_type: object, *error: object) -> None:
        _thread.recording = None
        try:
            due = self._finish()
        except BaseException:  # such as Ctrl-C
            self._finish()
            raise
        if error_type:
            return
        if due and not (self.reason or self.was_interrupted):
            report.note(OPERATION, "host")
        else:
            report.note(OPERATION, report.STOCK, reason=self.reason or "its own code takes the pixels")
