"""torch's resize of uint8 tensors, and which of its roundings the installed torch has."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import torch

from ....native import FILTERS, core
from ....records import Declined, steps
from ....records.steps import Step
from . import layouts
from .layouts import Layout
from .pictures import memory, through_pictures


def _planes(tensor: torch.Tensor) -> Any:
    shape, strides = tensor.shape, tensor.stride()
    height, width, depth = shape[-2], shape[-1], strides[-1]
    count, spacing = tensor.numel() // (height * width * depth), strides[0 if depth > 1 else -3]
    if shape[-3] == 1:
        spacing = strides[0]
    size = (count - 1) * spacing + (height - 1) * strides[-2] + width * depth
    return (tensor.data_ptr(), size), (count, height, width, depth), (spacing, strides[-2])


def resize(tensor: torch.Tensor, step: steps.Resize, arithmetic: Any, out: torch.Tensor) -> None:
    filter = FILTERS[step.interpolation]
    if tensor.stride(-1) == out.stride(-1):
        return core.resize_tensor(_planes(tensor), filter, arithmetic, _planes(out))
    between = _empty_like(tensor, out.shape, torch.uint8)
    core.resize_tensor(_planes(tensor), filter, arithmetic, _planes(between))
    through_pictures(lambda step, variant: ())(between, step, None, out)


def _empty_like(tensor: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Dense, with the channels first or last as `tensor` has them."""
    planar, interleaved = (
        ((1, 1, 1), (0, 1, 1), (0, 0, 1), (0, 0, 0)),
        ((1, 1, 1), (0, 0, 0), (1, 0, 1), (1, 0, 0)),
    )
    return layouts.empty(
        shape, (interleaved if layouts.is_interleaved(tensor) else planar)[-len(shape) :], dtype
    )


def example(step: steps.Resize, layout: Layout) -> Step:
    if not (
        step.interpolation == "nearest"
        or (step.antialias and step.interpolation in ("bilinear", "bicubic", "lanczos"))
    ):
        raise Declined("a resize without antialiasing")
    if layout.is_interleaved and layout.channels not in (1, 3):
        raise Declined("two or four interleaved channels")
    if not 1 < min(step.height, step.width) <= max(step.height, step.width) <= core.LONGEST_SIDE:
        raise Declined("the result is one pixel thin, or too long")
    return _small_resize(step.interpolation, step.antialias, step.api)


@cache
def _small_resize(*form: Any) -> Step:
    return steps.Resize(*layouts.EXAMPLE_SIZES[1], *form)


def _resizes_floats_alike(interpolation: str, arithmetic: Any, is_interleaved: bool) -> bool:
    """Compares before the rounding to levels, which hides nearly every difference."""
    layout = Layout(1, 3, is_interleaved, (False, False, False), False)
    for before, after in ((131, 17), (7, 29)), ((17, 131), (29, 7)):
        image = layouts.example(layout, before)
        expected = torch.nn.functional.interpolate(image.float(), after, mode=interpolation, antialias=True)
        out = _empty_like(image, expected.shape, torch.float32)
        _, shape, strides = _planes(_empty_like(image, (1, 3, after[0], 4 * after[1]), torch.uint8))
        core.resize_tensor(
            _planes(image), FILTERS[interpolation], arithmetic, (memory(out), shape, strides), True
        )
        if not torch.equal(out, expected):
            return False
    return True


@cache
def arithmetics(interpolation: str) -> list[tuple[bool, bool, int]]:
    """With 16-bit weights, and then through single precision if any form of that matches this torch."""
    if interpolation == "lanczos":  # only v2 has it, and never goes through floats
        return [(False, False, 0), (False, True, 0)]
    if interpolation != "nearest":
        for fused, group in (True, 4), (False, 0), (True, 0), (True, 2), (True, 8), (True, 16):
            if all(
                _resizes_floats_alike(interpolation, (True, fused, group), last) for last in (False, True)
            ):
                return [(False, fused, 0), (True, fused, group)]
    return [(False, False, 0)]


def threads(arithmetic: Any) -> float:
    """On x86, torch's own uint8 kernel uses one thread however many it has."""
    is_serial = not arithmetic[0] and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return math.inf if is_serial else 4
