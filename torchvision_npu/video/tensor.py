"""The deferred clip: a tensor that decodes the frames which are read, and all of them for any other use.

The clip and each view of it have a *layout*: a meta tensor with stock's shape, strides and offset. It tells
which frames a view covers, and where the view lies in the clip's memory once there is any.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cache
from numbers import Integral
from typing import TYPE_CHECKING, Any, Callable

import numpy as np
import torch

from ..deferred.tensor import LAYOUT, Contents, DeferredTensor, computed, contents_of, name_of, outside_modes

if TYPE_CHECKING:
    from .frames import Frames


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These need no pixels where they give a view.
_VIEWS = _names(
    """__getitem__ chunk contiguous detach expand flatten moveaxis movedim narrow permute reshape select split
    squeeze swapaxes transpose unbind unflatten unsqueeze view"""
)
# These only read, as do torch's operators, apart from those in place and those that look at memory.
_READS = _names(
    """__getitem__ bfloat16 bool byte cpu cuda double float half int interpolate long short tolist type
    __and__ __bool__ __eq__ __float__ __floordiv__ __index__ __int__ __invert__ __or__ __rdiv__ __rsub__
    __xor__"""
)
_LOOKS_AT_MEMORY = "as_strided", "is_set_to", "set_", "_"
_WRITES_TO_FIRST = _names("__setitem__ add_ copy_")


class _Contents(Contents):
    layout: torch.Tensor

    def __init__(self, frames: Frames, layout: torch.Tensor, base: Contents | None) -> None:
        super().__init__(tuple(layout.shape), layout.dtype)
        self.frames, self.layout, self.base = frames, layout, base
        self.frame_size, self.start = math.prod(frames.shape[1:]), int(layout.storage_offset())

    def _compute(self) -> torch.Tensor:
        return self.frames.whole().as_strided(self.shape, self.layout.stride(), self.start)

    def _axes(self) -> list[tuple[int, int]]:
        return list(zip(self.layout.shape, self.layout.stride()))

    def _stays_in_a_frame(self, axes: list[tuple[int, int]]) -> bool:
        start = self.start % self.frame_size
        return start + sum((size - 1) * stride for size, stride in axes) < self.frame_size

    def numbers(self) -> range:
        """Of the frames that it covers."""
        if not self.layout.numel():
            return range(0)
        size, start, axes = self.frame_size, self.start, self._axes()
        end = start + sum((length - 1) * stride for length, stride in axes)
        step = math.gcd(*(stride // size for length, stride in axes if length > 1 and not stride % size))
        is_even = step and self._stays_in_a_frame([axis for axis in axes if axis[1] % size])
        return range(start // size, end // size + 1, step if is_even else 1)

    def over(self, pixels: torch.Tensor) -> torch.Tensor:
        """The same values, in a tensor of just those frames."""
        step, size = self.numbers().step, self.frame_size
        strides = [
            stride if stride % size else max(stride // step, size) * (stride > 0)
            for _, stride in self._axes()
        ]
        start = pixels.storage_offset() + self.start % size
        return pixels.as_strided(self.shape, strides, start)

    def chosen(self, key: Any) -> torch.Tensor | None:
        """For a key that starts with a list of frames, which makes a copy on stock too."""
        first, *rest = key if isinstance(key, tuple) and key else (key,)
        axes, size = self._axes(), self.frame_size
        if not (_lists_rows(first) and axes and not axes[0][1] % size and self._stays_in_a_frame(axes[1:])):
            return None
        rows = torch.arange(self.shape[0], device="cpu")[first]
        frame, start = divmod(self.start, size)
        pixels = self.frames.copies([frame + row * axes[0][1] // size for row in rows.flatten().tolist()])
        picked = pixels.as_strided((len(pixels), *self.shape[1:]), (size, *self.layout.stride()[1:]), start)
        if rows.ndim == 1 and not rest and picked.numel() == pixels.numel():
            return picked
        return picked[(torch.arange(len(pixels), device="cpu").view(rows.shape), *rest)]


def _lists_rows(index: Any) -> bool:
    if isinstance(index, (list, range)):
        return all(isinstance(row, (Integral, np.bool_)) for row in index)
    if not isinstance(index, (torch.Tensor, np.ndarray)):
        return False
    is_mask = str(index.dtype).endswith(("bool", "uint8"))
    return index.ndim == 1 or (index.ndim > 1 and not is_mask)


def _selects_rows(tensor: torch.Tensor, dim: Any = None, index: Any = None) -> bool:
    """Unlike indexing, `index_select` takes no mask, table or negative row."""
    is_list = type(index) is torch.Tensor and index.ndim == 1 and index.dtype == torch.int64
    return is_list and dim in (0, -tensor.ndim) and bool((index >= 0).all())


def _is_basic(index: Any) -> bool:
    if isinstance(index, tuple):
        return all(map(_is_basic, index))
    if isinstance(index, torch.Tensor):
        return type(index) is torch.Tensor and index.ndim == 0 and index.dtype in (torch.int64, torch.int32)
    return index is None or index is ... or (isinstance(index, (Integral, slice)) and type(index) is not bool)


def _waiting(tensor: Any) -> _Contents | None:
    contents = contents_of(tensor)
    return contents if isinstance(contents, _Contents) and not contents.frames.is_decoded else None


@cache
def _only_reads(name: str) -> bool:
    is_plain = name and not (name.endswith("_") or name.startswith(_LOOKS_AT_MEMORY) or "." in name)
    return name in _READS or bool(is_plain and hasattr(torch.ops.aten, name))


def _leaves(value: Any) -> list[Any]:
    return [leaf for item in value for leaf in _leaves(item)] if isinstance(value, (list, tuple)) else [value]


def _addresses(values: Any) -> set[int]:
    tensors = (it for it in values if isinstance(it, torch.Tensor) and not isinstance(it, DeferredTensor))
    return {it.untyped_storage().data_ptr() for it in tensors if it.layout == torch.strided and it.numel()}


def _replaced(value: Any, stand_ins: dict[int, torch.Tensor]) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_replaced(item, stand_ins) for item in value)
    return stand_ins.get(id(value), value)


def _read(function: Callable[..., Any], args: Any, kwargs: Any, copies: bool = False) -> Any:
    """Calls a function that writes to no view, with only the views' frames decoded.

    NotImplemented if the views are as large as their clip, or the result would be a view of those frames.
    """
    views = {id(it): (it, contents) for it in _leaves([args, *kwargs.values()]) if (contents := _waiting(it))}
    by_clip: dict[Frames, dict[int, range]] = {}
    for key, (_, contents) in views.items():
        by_clip.setdefault(contents.frames, {})[key] = contents.numbers()
    if any(sum(map(len, ranges.values())) >= frames.shape[0] for frames, ranges in by_clip.items()):
        return NotImplemented
    stand_ins = {}
    for frames, ranges in by_clip.items():
        with outside_modes(frames.is_inference):
            pixels = frames.lent([number for numbers in ranges.values() for number in numbers])
            for key, part in zip(ranges, pixels.split(list(map(len, ranges.values())))):
                stand_ins[key] = views[key][1].over(part)
    result = function(*_replaced(args, stand_ins), **{k: _replaced(v, stand_ins) for k, v in kwargs.items()})
    if _addresses(stand_ins.values()).isdisjoint(_addresses(_leaves(result))):
        return result
    if copies:  # the view has gaps that its stand-in lacks
        return result.clone()
    return next((views[key][0] for key, it in stand_ins.items() if it is result), NotImplemented)


def _viewed(contents: _Contents, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    layout = contents.layout
    result = function(layout, *args[1:], **kwargs)
    if result is layout:
        return args[0]
    parts = _leaves(result)
    if any(part.dtype != layout.dtype for part in parts):
        return NotImplemented
    if any(part.untyped_storage().nbytes() == part.numel() for part in parts):
        return _read(function, args, kwargs, copies=True)
    with outside_modes(contents.is_inference):
        views = [DeferredClip(_Contents(contents.frames, part, contents.base or contents)) for part in parts]
    return views[0] if isinstance(result, torch.Tensor) else tuple(views)


@torch.compiler.disable
def _without_the_rest(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """NotImplemented where the call needs the whole clip."""
    name, contents = getattr(function, "__name__", ""), _waiting(args[0]) if args else None
    if hasattr(function, "overloads") or kwargs.get("out") is not None or kwargs.get("inplace"):
        return NotImplemented  # another library's operator may have the name of one of torch's
    if contents:
        if name == "index_select" and _selects_rows(*args) and not kwargs:
            if (chosen := contents.chosen(args[2])) is not None:
                return chosen.contiguous()
        elif name == "__getitem__" and not _is_basic(args[1]):
            if (chosen := contents.chosen(args[1])) is not None:
                return chosen
        elif name == "__getitem__" or (name in _VIEWS and contents.base):
            return _viewed(contents, function, args, kwargs)
    if name in _WRITES_TO_FIRST and args:
        return _read(function, (computed(args[0]), *args[1:]), kwargs)
    return _read(function, args, kwargs) if _only_reads(name) else NotImplemented


class DeferredClip(DeferredTensor):
    known_without_memory = DeferredTensor.known_without_memory | LAYOUT | {"storage_offset"}

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = NotImplemented
        is_known = name_of(func) in cls.known_without_memory
        if not (is_known or torch.jit.is_tracing()) and any(map(_waiting, _leaves(args))):
            result = _without_the_rest(func, args, kwargs or {})
        return super().__torch_function__(func, types, args, kwargs) if result is NotImplemented else result

    def __iter__(self) -> Iterator[torch.Tensor]:
        """torch's would make a view of every frame at once."""
        return (self[row] for row in range(len(self))) if self.ndim else iter(computed(self))

    def reading(self, function: Callable[[torch.Tensor], Any]) -> Any:
        """Calls a function that does not write, on an ordinary tensor with these values."""
        result = _read(function, (self,), {}) if _waiting(self) else NotImplemented
        return function(computed(self)) if result is NotImplemented else result

    def npu(self, *args: Any, **kwargs: Any) -> Any:
        return self.reading(lambda frames: frames.npu(*args, **kwargs))  # type: ignore[attr-defined]

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return self.reading(repr)


def deferred_clip(frames: Frames, planar: bool) -> torch.Tensor:
    with outside_modes(frames.is_inference):
        # The spare byte tells every view from a copy, which fills its storage.
        memory = torch.empty(math.prod(frames.shape) + 1, dtype=torch.uint8, device="meta")
        layout = memory[:-1].view(frames.shape)
        return DeferredClip(_Contents(frames, layout.permute(0, 3, 1, 2) if planar else layout, None))
