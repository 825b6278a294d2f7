"""How an image tensor lies in memory, apart from its size. Stock's result has strides that depend on this."""

from __future__ import annotations

import math
import random
from functools import cache
from itertools import product
from typing import NamedTuple

import torch

from ....records import Declined
from ....records.steps import Size

EXAMPLE_SIZES = (67, 41), (23, 53)  # primes, for `stride_rule`; a resize swaps them
_MANY_CHANNELS = 4  # torch treats more alike


class Layout(NamedTuple):
    images: int  # 0 without a batch axis, 1, or 2 for any more
    channels: int
    is_interleaved: bool  # channels last
    gaps: tuple[bool, bool, bool]  # after each image, plane and row, as a crop leaves
    is_unsqueezed: bool  # one interleaved image, whose batch axis has the stride of a pixel


def layout_of(shape: tuple[int, ...], strides: tuple[int, ...]) -> Layout:
    channels, height, width = shape[-3:]
    plane, row, pixel = strides[-3:]
    is_interleaved = plane == 1 and pixel == channels and channels <= _MANY_CHANNELS
    extent = row * height if is_interleaved else plane * channels
    images, spacing = (min(shape[0], 2), strides[0]) if len(shape) == 4 else (0, extent)
    is_unsqueezed = images == 1 and is_interleaved and spacing == channels
    if is_interleaved:
        is_known = is_unsqueezed or spacing >= extent
    else:
        is_known = pixel == 1 and plane >= row * height and spacing == extent
    if not is_known or len(shape) > 4 or height < 2 or width < 2 or row < width * pixel:
        raise Declined("the tensor's shape or strides are unusual")
    gaps = spacing > extent, plane > row * height, row > width * pixel
    return Layout(images, min(channels, _MANY_CHANNELS), is_interleaved, gaps, is_unsqueezed)


@cache
def _noise() -> torch.Tensor:
    return torch.frombuffer(bytearray(random.Random(0).randbytes(1 << 15)), dtype=torch.uint8)


def example(layout: Layout, size: Size, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
    """Random levels in this layout."""
    values = _noise().to(dtype)
    images, channels, is_interleaved, (image_gap, plane_gap, row_gap), is_unsqueezed = layout
    pixel = channels if is_interleaved else 1
    row = (size[1] + row_gap) * pixel
    plane = 1 if is_interleaved else (size[0] + plane_gap) * row
    spacing = (size[0] + image_gap) * row if is_interleaved else plane * channels
    if not images:
        return values.as_strided((channels, *size), (plane, row, pixel))
    return values.as_strided(
        (images, channels, *size), (channels if is_unsqueezed else spacing, plane, row, pixel)
    )


def is_interleaved(tensor: torch.Tensor) -> bool:
    return tensor.stride(-1) > 1


StrideRule = tuple[tuple[int, ...], ...]  # each stride as a product of powers of channels, height and width


def stride_rule(dense: torch.Tensor) -> StrideRule | None:
    """From a tensor whose height and width are different primes above its number of channels."""
    powers = {math.prod(map(pow, dense.shape[-3:], each)): each for each in product((0, 1), repeat=3)}
    if not powers.keys() >= set(dense.stride()):
        return None
    return tuple(powers[stride] for stride in dense.stride())


def strides_of(shape: tuple[int, ...], rule: StrideRule) -> list[int]:
    channels, height, width = shape[-3:]
    return [channels**c * height**h * width**w for c, h, w in rule]


def empty(shape: tuple[int, ...], rule: StrideRule, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(shape, strides_of(shape, rule), dtype=dtype, device="cpu")
