"""Decodes a deferred clip's frames when they are asked for, in the way that repeats the least work."""

from __future__ import annotations

import math
import os
import threading
import warnings
from contextlib import suppress
from time import perf_counter

import torch

from .. import report
from ..deferred.tensor import outside_modes
from ..deferred.weak_id_set import WeakIdSet
from . import device, memory
from .frame_buffer import FrameBuffer
from .held import Held
from .plan import DAMAGED, Irregular, Plan
from .playback import Playback, Salvage
from .requests import slots_of

# How much of a clip may be decoded again before it is decoded whole. Samples of many frames repay more of it.
_REPEATS_FOR_ONE_FRAME, _REPEATS_FOR_SEVERAL = 0.5, 2

_existing: WeakIdSet[Frames] = WeakIdSet()


class Frames:
    """Shared by a clip and its views. Frames go by their numbers, and come as [T, H, W, 3]."""

    def __init__(self, held: Held) -> None:
        self.shape, self.is_inference = held.shape, torch.is_inference_mode_enabled()
        self._held: Held | None = held  # until it is decoded
        self._whole: torch.Tensor | None = None
        self._is_damaged, self._may_be_whole = False, True
        self._forget_reads()
        _existing.add(self)

    def _forget_reads(self) -> None:
        self._lock = threading.RLock()
        self._forget_place()

    def _forget_place(self) -> None:
        self._playback: Playback | Salvage | None = None
        self._latest: tuple[list[int], torch.Tensor] | None = None
        self._reached = math.inf

    @property
    def is_decoded(self) -> bool:
        return self._whole is not None

    def whole(self) -> torch.Tensor:
        with self._lock, outside_modes(self.is_inference):
            if held := self._held:
                self._forget_place()
                self._whole = self._decode(held, held.times)
                self._held = self._playback = None
        assert self._whole is not None
        return self._whole

    def copies(self, numbers: list[int]) -> torch.Tensor:
        with self._lock:
            held = self._held
            if held and numbers and not self._decodes_whole_instead(held, numbers):
                return self._decode(held, [held.times[number] for number in numbers])
        return self.whole()[numbers] if numbers else memory.empty(*self.shape[1:3])

    def lent(self, numbers: list[int]) -> torch.Tensor:
        """Not to be written to. A script often reads one view several times over."""
        with self._lock:
            if not (self._latest and self._latest[0] == numbers):
                self._latest = None  # before the next ones take memory
                pixels = self.copies(numbers)
                if self.is_decoded:
                    return pixels
                self._latest = numbers, pixels
            return self._latest[1]

    def _decodes_whole_instead(self, held: Held, numbers: list[int]) -> bool:
        """Reading backwards or at random decodes each group of frames many times."""
        allowed = _REPEATS_FOR_ONE_FRAME if len(numbers) == 1 else _REPEATS_FOR_SEVERAL
        time, repeats = held.times[numbers[0]], held.repeats
        if len(numbers) == 1 and held.times[numbers[0] + 1 : numbers[0] + 2] == [self._reached]:
            repeats += held.positions[time] - held.key_for(time)  # a step back, which more will follow
        if self._may_be_whole and repeats > allowed * len(held.entries):
            _decode_if_they_fit([self])
            self._may_be_whole = False
        return self.is_decoded

    def _decode(self, held: Held, times: list[int]) -> torch.Tensor:
        started, slots, engine, reason = perf_counter(), slots_of(times), "host", ""
        goes_on, self._reached = len(slots) == 1 or min(slots) >= self._reached, max(slots)
        pixels = None
        if not self._is_damaged:
            try:
                if goes_on:
                    pixels = self._played(held, Playback, slots)
                else:
                    plan = Plan(held.listing.runs(slots), len(times), held.listing.sequence_sets)
                    pixels, engine, reason = device.decode_to_cpu(held, plan)
                    for step in plan.steps:
                        held.packet(step.position)
            except Irregular:
                self._is_damaged = True
        if pixels is None:
            pixels, reason = self._played(held, Salvage, slots), DAMAGED
        if pixels.shape[1:] != self.shape[1:]:
            raise ValueError(f"{held.name}: the frame size changes. Read each part by itself.")
        report.note("read_video", engine, started, reason)
        return pixels

    def _played(
        self, held: Held, kind: type[Playback | Salvage], slots: dict[int, list[int]]
    ) -> torch.Tensor:
        playback, self._playback = self._playback, None  # an interrupt must not leave it in mid-step
        if not (isinstance(playback, kind) and playback.time <= min(slots)):
            playback = kind(held)
        lost = 0
        with FrameBuffer(held.name, sum(map(len, slots.values())), threads=1) as buffer:
            for time in sorted(slots):
                if (frame := playback.frame(time)) is None:
                    number = held.times.index(time)
                    raise RuntimeError(f"{held.name}: frame {number} is damaged, and so are all before it")
                lost += frame.pts != time
                buffer.put(frame, slots[time])
            pixels = buffer.finish()
        self._playback = playback
        if lost:
            message = f"{held.name} is damaged, so the last good frame stands in for {lost} that are lost"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return pixels


def _decode_if_they_fit(clips: list[Frames]) -> None:
    if clips and 2 * sum(math.prod(frames.shape) for frames in clips) < memory.free_memory():
        for frames in clips:
            frames._may_be_whole = False
            with suppress(MemoryError, RuntimeError):  # nobody has asked for all the frames yet
                frames.whole()


def _before_fork() -> None:
    """Or each worker of each epoch would decode a dataset's clip again, into memory of its own."""
    _decode_if_they_fit([it for it in _existing.values() if it._may_be_whole and not it.is_decoded])


def _after_fork() -> None:
    """A thread that was reading is gone."""
    for frames in _existing.values():
        frames._forget_reads()


os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
