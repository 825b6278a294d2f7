"""The tensor inside a processor's call. It records the torch operations below, and any other computes it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from itertools import product
from typing import Any, Callable

import torch
from PIL import Image

from .. import pool
from ..engines.host import assembly
from ..engines.host.assembly import UNCHANGED, ZERO, Levels
from ..engines.host.tensor import kernels
from ..records import Declined
from ..records.pieces import Axis, Piece, Pieces, by_channel, nested
from ..records.record import Record
from ..records.steps import Step
from ..sources.pixels import PixelSource, require_sides
from . import policy
from .image import pixels_of
from .recording import SMALL, BorrowedMemory, Memory, Recording, View
from .strides import Miniature, miniature, outcome
from .tensor import LAYOUT, DeferredTensor, contents_of, name_of
from .translation import UNUSUAL

NEEDS = ("torch.UntypedStorage._cdata",)
LEAST_VALUES = 1 << 14  # with fewer, recording an operation takes longer than running it
_MOST_CHANNELS = 4
_MOST_TABLES = 256
_CPU, _META = torch.device("cpu"), torch.device("meta")

_RECORDERS: dict[str, Callable[..., Any]] = {}


class RecordedTensor(DeferredTensor):
    known_without_memory = DeferredTensor.known_without_memory | LAYOUT

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_of(func)
        if name not in cls.known_without_memory:
            try:
                if name not in _RECORDERS:
                    raise Declined("it is not recorded")
                return _RECORDERS[name](func, *args, **kwargs or {})
            except Declined as declined:
                decline((*args, *(kwargs or {}).values()), f"{name}: {declined.reason}")
            except (RuntimeError, TypeError, ValueError, IndexError):  # torch's own call raises its own error
                decline(args, f"{name}: {UNUSUAL}")
        return super().__torch_function__(func, types, args, kwargs)


def decline(values: Iterable[Any], reason: str) -> None:
    for value in values:
        if type(value) in (list, tuple):
            decline(value, reason)
        elif isinstance(view := contents_of(value), View):
            view.memory.recording.decline(reason)


def view_of(tensor: Any) -> View:
    view = contents_of(tensor)
    if not isinstance(view, View) or view.memory.value is not None:
        raise Declined("one of its tensors has been computed")
    return view


def _layout(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=_META)


def _dense(
    recording: Recording, shape: Sequence[int], strides: Sequence[int], pieces: list[Piece]
) -> torch.Tensor:
    dtype = pieces[0].table.dtype
    return RecordedTensor(
        View(Memory(recording, dtype, math.prod(shape), pieces), _layout(shape, strides, dtype))
    )


def _miniature(view: View) -> Miniature:
    return miniature(view.shape, view.layout.stride(), view.dtype)


# Where a recording starts


def borrowed(recording: Recording, tensor: torch.Tensor) -> torch.Tensor:
    """For a plain CPU tensor of uint8 or float32."""
    recording.pictures += tensor.shape[:-3].numel()
    return RecordedTensor(
        View(BorrowedMemory(recording, tensor), _layout(tensor.shape, tensor.stride(), tensor.dtype))
    )


def of_image(recording: Recording, image: Image.Image, strides: Sequence[int]) -> torch.Tensor:
    """For a loaded RGB image. One that has its pixels is read at the end, so that no copy of it waits."""
    shape, pixels = (3, image.height, image.width), pixels_of(image)
    require_sides(shape)
    record = pixels.record() if pixels else None
    levels = Levels(lambda: policy.tensors_of([record or Record(PixelSource.of(image))])[0], math.prod(shape))
    recording.pictures += 1
    axes = nested(map(Axis, shape, strides, (1, 3 * image.width, 3)))
    return _dense(recording, shape, strides, [Piece(levels, UNCHANGED, axes)])


def laid_out(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """As a copy, unless it has those strides."""
    view = view_of(tensor)
    if view.layout.stride() == tuple(strides):
        return tensor
    return _dense(view.memory.recording, view.shape, strides, view.copied(strides))


def resized(tensor: torch.Tensor, step: Step) -> torch.Tensor:
    view = view_of(tensor)
    layout, recording = view.layout, view.memory.recording
    step, shape, strides = kernels.planned(layout, step, recording.pictures)
    image_shape, pieces = view.shape[-3:], []
    steps = pool.contiguous_strides(image_shape)
    for index in product(*map(range, shape[:-3])):
        offset = view.offset + sum(map(math.prod, zip(index, layout.stride())))
        image = view.memory.pieces.copied(image_shape, layout.stride()[-3:], offset, steps)
        levels, own_strides = assembly.resized(image, image_shape, step)
        axes = nested(map(Axis, shape[-3:], strides[-3:], own_strides))
        pieces.append(Piece(levels, UNCHANGED, axes, sum(map(math.prod, zip(index, strides)))))
    return _dense(recording, shape, strides, pieces)


# torch's operations


def _records(names: str) -> Callable[[Callable[..., Any]], None]:
    return lambda recorder: _RECORDERS.update(dict.fromkeys(names.split(), recorder))


def _require_plain(values: Iterable[Any]) -> None:
    for value in values:
        if isinstance(value, (tuple, list)):
            _require_plain(value)
        elif isinstance(value, torch.Tensor):
            raise Declined("an argument is a tensor")


@_records(
    """view reshape flatten unflatten permute transpose swapaxes movedim moveaxis unsqueeze squeeze expand
    narrow select unbind split chunk unfold"""
)
def _rearrange(func: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    view = view_of(tensor)
    _require_plain((args, *kwargs.values()))
    result = func(view.layout, *args, **kwargs)
    if result is view.layout:
        return tensor
    layouts = result if isinstance(result, tuple) else (result,)
    if min(layout.numel() for layout in layouts) < LEAST_VALUES:
        raise Declined(SMALL)
    if layouts[0].dtype is not view.dtype:
        raise Declined(UNUSUAL)
    if layouts[0].untyped_storage()._cdata != view.layout.untyped_storage()._cdata:
        if func.__name__ not in ("reshape", "flatten"):  # such as `torch.nn.functional.unfold`
            raise Declined("it is not recorded")
        pieces = view.copied(pool.contiguous_strides(view.shape))
        return _dense(view.memory.recording, result.shape, result.stride(), pieces)
    views = tuple(RecordedTensor(View(view.memory, layout)) for layout in layouts)
    return views if layouts is result else views[0]


@_records("__getitem__")
def _index(func: Any, tensor: Any, index: Any) -> Any:
    for item in index if type(index) is tuple else (index,):
        bounds = (item.start, item.stop, item.step) if type(item) is slice else (item,)
        if not all(type(it) is int or it is None or it is ... for it in bounds):
            raise Declined("an index that is not a number or a slice")
    return _RECORDERS["view"](func, tensor, index)


# Each with the table that it was made from, which keeps that id its own. Every picture repeats a few.
_tables: dict[tuple[Any, ...], tuple[torch.Tensor, torch.Tensor]] = {}


def _with_tables(
    pieces: Iterable[Piece], change: Callable[[torch.Tensor], torch.Tensor], *key: Any
) -> list[Piece]:
    """The key stands for the change."""
    changed = []
    for piece in pieces:
        if not (known := _tables.get(own_key := (id(piece.table), torch.get_default_dtype(), *key))):
            if len(_tables) > _MOST_TABLES:
                _tables.clear()
            known = _tables[own_key] = piece.table, change(piece.table)
        changed.append(piece._replace(table=known[1]))
    return changed


@_records("to float contiguous clone")
def _copy(func: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    view = view_of(tensor)
    _require_plain((args, *kwargs.values()))
    result = outcome(func, _miniature(view), *args, **kwargs)
    if result.is_input:
        return tensor
    if not (result.dtype is view.dtype or result.dtype.is_floating_point):
        raise Declined("a conversion to integers")
    strides = result.strides(view.shape, view.layout.stride())
    pieces = _with_tables(view.copied(strides), lambda table: table.to(result.dtype), result.dtype)
    return _dense(view.memory.recording, view.shape, strides, pieces)


@_records("add sub mul div true_divide __rsub__ add_ sub_ mul_ div_ __idiv__ __itruediv__")
def _compute_values(func: Any, tensor: Any, other: Any) -> Any:
    """With a number, or with one for each channel. torch does the arithmetic, on the tables."""
    view, rows, axis = view_of(tensor), 1, 0
    small_other: Miniature | int = 1
    if (
        type(other) is torch.Tensor
        and other.is_cpu
        and not other.requires_grad
        and other.ndim <= len(view.shape)
    ):
        small_other, rows = miniature(other.shape, other.stride(), other.dtype), other.numel()
        axis = other.shape.index(rows) - other.ndim if rows > 1 else 0
        if rows != 1 and not 1 < rows == view.shape[axis] <= _MOST_CHANNELS:
            raise Declined("it is not one number for each channel")
    elif type(other) not in (int, float):
        raise Declined("it is not one number for each channel")
    result, memory = outcome(func, _miniature(view), small_other), view.memory
    strides = view.layout.stride() if result.is_input else result.strides(view.shape, ())
    if result.is_input and (type(memory) is not Memory or view.layout.numel() != memory.size or 0 in strides):
        raise Declined("it changes a part of a tensor, or the script's own")
    pieces = memory.pieces.all if result.is_input else view.copied(strides)
    if rows > 1:
        pieces = [part for piece in pieces for part in by_channel(piece, rows, strides[axis])]

    def change(table: torch.Tensor) -> torch.Tensor:
        operand = other.reshape(rows, 1) if small_other != 1 and other.ndim else other
        return func(table.expand(max(rows, len(table)), -1).clone(), operand)

    pieces = _with_tables(
        pieces, change, func, small_other, repr(other if small_other == 1 else other.tolist())
    )
    if result.is_input:
        memory.pieces = Pieces(pieces)
        return tensor
    return _dense(memory.recording, view.shape, strides, pieces)


def _joined(func: Any, tensors: Any, dim: int, adds_axis: bool) -> torch.Tensor:
    views = [view_of(tensor) for tensor in tensors]
    first = views[0]
    small = tuple(dict.fromkeys(map(_miniature, views)))
    result = outcome(func, small * 2 if len(small) < len(views) else small, dim)
    dim %= len(first.shape) + adds_axis
    shapes = [(*view.shape[:dim], 1, *view.shape[dim:]) if adds_axis else tuple(view.shape) for view in views]
    if len({(shape[:dim], shape[dim + 1 :], view.dtype) for shape, view in zip(shapes, views)}) > 1:
        raise Declined(UNUSUAL)
    shape = (*shapes[0][:dim], sum(shape[dim] for shape in shapes), *shapes[0][dim + 1 :])
    strides = result.strides(shape, ())
    steps, start, pieces = [*strides[:dim], *strides[dim + adds_axis :]], 0, []
    for view, own_shape in zip(views, shapes):
        pieces += view.copied(steps, start)
        start += own_shape[dim] * strides[dim]
    return _dense(first.memory.recording, shape, strides, pieces)


@_records("stack")
def _stack(func: Any, tensors: Any, dim: int = 0) -> torch.Tensor:
    return _joined(func, tensors, dim, True)


@_records("cat concat concatenate")
def _cat(func: Any, tensors: Any, dim: int = 0) -> torch.Tensor:
    return _joined(func, tensors, dim, False)


@_records("repeat")
def _repeat(func: Any, tensor: Any, *counts: Any) -> torch.Tensor:
    view, counts = view_of(tensor), tuple(counts[0]) if isinstance(counts[0], (tuple, list)) else counts
    if not all(type(count) is int and count > 0 for count in counts):
        raise Declined(UNUSUAL)
    result = outcome(func, _miniature(view), tuple(min(count, 2) for count in counts))
    lengths = (1,) * (len(counts) - len(view.shape)) + tuple(view.shape)
    shape = [count * length for count, length in zip(counts, lengths)]
    strides = result.strides(shape, ())
    repeats = [Axis(count, length * stride) for count, length, stride in zip(counts, lengths, strides)]
    pieces = view.copied(strides[-len(view.shape) :])
    return _dense(
        view.memory.recording,
        shape,
        strides,
        [it._replace(axes=nested((*it.axes, *repeats))) for it in pieces],
    )


@_records("pad")
def _pad(func: Any, tensor: Any, pad: Any, mode: str = "constant", value: Any = None) -> torch.Tensor:
    view = view_of(tensor)
    if mode != "constant" or not all(type(width) is int and width >= 0 for width in pad):
        raise Declined("padding that is not a constant border")
    result = outcome(func, _miniature(view), tuple(min(width, 1) for width in pad))
    borders = [*zip(pad[::2], pad[1::2]), *[(0, 0)] * (len(view.shape) - len(pad) // 2)][::-1]
    shape = [length + sum(border) for length, border in zip(view.shape, borders)]
    strides = result.strides(shape, ())
    fill = func(torch.empty((1, 0), dtype=view.dtype, device=_CPU), (0, 256), value=value)
    box, start, pieces = list(shape), 0, []
    for axis, (before, after) in enumerate(borders):
        for first, width in (0, before), (shape[axis] - after, after):
            box[axis] = width
            if width:
                axes = nested(map(Axis, box, strides))
                pieces.append(Piece(ZERO, fill, axes, start + first * strides[axis]))
        box[axis], start = view.shape[axis], start + before * strides[axis]
    return _dense(view.memory.recording, shape, strides, view.copied(strides, start) + pieces)


@_records("empty_like zeros_like ones_like full_like new_empty new_zeros new_ones new_full")
def _make_like(func: Any, tensor: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Memory that is never touched costs next to nothing."""
    view = view_of(tensor)
    return func(
        torch.empty_strided(view.shape, view.layout.stride(), dtype=view.dtype, device=_CPU), *args, **kwargs
    )
