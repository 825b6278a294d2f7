"""How an image tensor lies in memory, apart from its size. Stock's result has strides that depend on this."""

from __future__ import annotations

import math
import random
from typing import NamedTuple

import torch

from ....records import Declined
from ....records.steps import Size

EXAMPLE_SIZES = (67, 41), (23, 53)  # a resize swaps them
_MANY_CHANNELS = 4  # torch treats more alike
_DENSE, _WITH_GAPS, _UNSQUEEZED = range(3)
_UNUSUAL = "the tensor's shape or strides are unusual"


class Layout(NamedTuple):
    """A crop leaves gaps. `unsqueeze` leaves an axis whose stride follows from the next axis alone."""

    leading: tuple[
        tuple[int, int], ...
    ]  # from the innermost: a length of 1, or 2 for any more, and a spacing
    channels: int
    is_interleaved: bool  # channels last
    has_plane_gaps: bool = False
    has_row_gaps: bool = False


def layout_of(shape: tuple[int, ...], strides: tuple[int, ...]) -> Layout:
    channels, height, width = shape[-3:]
    plane, row, pixel = strides[-3:]
    is_interleaved = plane == 1 and pixel == channels and channels <= _MANY_CHANNELS
    is_planar = pixel == 1 and plane >= row * height
    if not (is_interleaved or is_planar) or height < 2 or width < 2 or row < width * pixel:
        raise Declined(_UNUSUAL)
    leading, inner, extent = [], channels * plane, max(channels * plane, row * height)
    for length, stride in zip(shape[-4::-1], strides[-4::-1]):
        if stride < extent and (length, stride) != (1, inner):
            raise Declined(_UNUSUAL)
        spacing = _DENSE if stride == extent else _WITH_GAPS if stride > extent else _UNSQUEEZED
        leading.append((min(length, 2), spacing))
        inner, extent = length * stride, max(extent, length * stride)
    gaps = plane > row * height, row > width * pixel
    return Layout(tuple(leading), min(channels, _MANY_CHANNELS), is_interleaved, *gaps)


def example(layout: Layout, size: Size, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
    """Random levels in this layout."""
    pixel = layout.channels if layout.is_interleaved else 1
    row = (size[1] + layout.has_row_gaps) * pixel
    plane = 1 if layout.is_interleaved else (size[0] + layout.has_plane_gaps) * row
    shape, strides = [layout.channels, *size], [plane, row, pixel]
    extent = max(layout.channels * plane, row * size[0])
    for length, spacing in layout.leading:
        stride = (extent, extent + row, shape[0] * strides[0])[spacing]
        shape, strides, extent = [length, *shape], [stride, *strides], max(extent, length * stride)
    levels = torch.frombuffer(bytearray(random.Random(0).randbytes(extent)), dtype=torch.uint8)
    return levels.to(dtype).as_strided(shape, strides)


StrideRule = tuple[tuple[int, ...], ...]  # for each stride, the axes whose lengths it is the product of


def stride_rule(dense: torch.Tensor) -> StrideRule | None:
    order = sorted(range(dense.ndim), key=dense.stride)
    inner = [tuple(order[:count]) for count in range(dense.ndim + 1)]
    products = dict(zip(strides_of(dense.shape, tuple(inner)), inner))
    if not products.keys() >= set(dense.stride()):
        return None
    return tuple(products[stride] for stride in dense.stride())


def strides_of(shape: tuple[int, ...], rule: StrideRule) -> list[int]:
    return [math.prod(shape[axis] for axis in axes) for axes in rule]
