"""One row for each step that the host engine runs on a CPU tensor, with torchvision's tensor meaning.

torch's rounding and its results' strides differ by release and by processor. So when a kernel first meets a
layout, stock code runs on small examples of it. They decide both, or that the kernel is withdrawn.
"""

from __future__ import annotations

import math
import random
from array import array
from collections.abc import Iterable
from dataclasses import replace
from functools import cache, lru_cache
from time import perf_counter
from typing import Any, Callable, NamedTuple

import torch
from torchvision.transforms import functional as v1

from ... import report
from ...records import Declined, steps
from ...records.steps import Step
from .. import stock
from . import layouts
from .layouts import Layout, StrideRule
from .native import FILTERS, core
from .tensors import NO_TENSOR_KERNEL

_CPU = torch.device("cpu")
_DIFFERS = "the installed torch computes it, or lays it out, differently"
_SIZES = (67, 41), (23, 53)  # of the examples, which a resize swaps
_LEAST_VALUES = 1 << 14  # with fewer, choosing a kernel takes longer than torch does
_VALUES_PER_THREAD = 1 << 17  # torch gains little from a thread that has fewer


class TensorKernel(NamedTuple):
    takes: torch.dtype
    run: Callable[[torch.Tensor, Any, Any, torch.Tensor], None]  # the tensor, step, variant and result
    # A small step that stands for all that round alike. It declines the steps that the kernel cannot run.
    example: Callable[[Any, Layout], Step]
    variants: Callable[[Any], Iterable[Any]] = lambda step: [None]  # the ways in which torch may round
    wins: Callable[[torch.Tensor], bool] = lambda tensor: tensor.numel() >= _LEAST_VALUES
    threads: Callable[[Any], float] = lambda variant: 2  # with more than these, torch is faster


def _memory(dense: torch.Tensor) -> tuple[int, int]:
    return dense.data_ptr(), dense.nbytes


def _images(tensor: torch.Tensor) -> Iterable[torch.Tensor]:
    return tensor if tensor.ndim == 4 else (tensor,)


def _load(image: torch.Tensor) -> core.Picture:
    (channels, height, width), (plane, row, pixel) = image.shape, image.stride()
    return core.load(image.data_ptr(), (height, width, channels), (row, pixel, plane))


def _store(picture: core.Picture, out: torch.Tensor) -> None:
    if layouts.is_interleaved(out):
        picture.store_interleaved(_memory(out))
    else:
        picture.store_planes(_memory(out), None)


def _planes(tensor: torch.Tensor) -> Any:
    shape, strides = tensor.shape, tensor.stride()
    height, width, depth = shape[-2], shape[-1], strides[-1]
    count, spacing = tensor.numel() // (height * width * depth), strides[0 if depth > 1 else -3]
    if shape[-3] == 1:
        spacing = strides[0]
    size = (count - 1) * spacing + (height - 1) * strides[-2] + width * depth
    return (tensor.data_ptr(), size), (count, height, width, depth), (spacing, strides[-2])


def _resize(tensor: torch.Tensor, step: steps.Resize, arithmetic: Any, out: torch.Tensor) -> None:
    filter = FILTERS[step.interpolation]
    if tensor.stride(-1) == out.stride(-1):
        return core.resize_tensor(_planes(tensor), filter, arithmetic, _planes(out))
    between = _empty_like(tensor, out.shape, torch.uint8)
    core.resize_tensor(_planes(tensor), filter, arithmetic, _planes(between))
    for image, place in zip(_images(between), _images(out)):
        _store(_load(image), place)


def _empty_like(tensor: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Dense, with the channels first or last as `tensor` has them."""
    planar, interleaved = (
        ((1, 1, 1), (0, 1, 1), (0, 0, 1), (0, 0, 0)),
        ((1, 1, 1), (0, 0, 0), (1, 0, 1), (1, 0, 0)),
    )
    return layouts.empty(
        shape, (interleaved if layouts.is_interleaved(tensor) else planar)[-len(shape) :], dtype
    )


def _resize_example(step: steps.Resize, layout: Layout) -> Step:
    if not (
        step.interpolation == "nearest" or (step.antialias and step.interpolation in ("bilinear", "bicubic"))
    ):
        raise Declined("a resize without antialiasing")
    if layout.is_interleaved and layout.channels not in (1, 3):
        raise Declined("two or four interleaved channels")
    if not 1 < min(step.height, step.width) <= max(step.height, step.width) <= core.LONGEST_SIDE:
        raise Declined("the result is one pixel thin, or too long")
    return _small_resize(step.interpolation, step.antialias, step.api)


@cache
def _small_resize(*form: Any) -> Step:
    return steps.Resize(*_SIZES[1], *form)


def _resizes_floats_alike(interpolation: str, arithmetic: Any, is_interleaved: bool) -> bool:
    """Compares before the rounding to levels, which hides nearly every difference."""
    layout = Layout(1, 3, is_interleaved, (False, False, False), False)
    for before, after in ((131, 17), (7, 29)), ((17, 131), (29, 7)):
        image = layouts.example(layout, before, _noise())
        expected = torch.nn.functional.interpolate(image.float(), after, mode=interpolation, antialias=True)
        out = _empty_like(image, expected.shape, torch.float32)
        _, shape, strides = _planes(_empty_like(image, (1, 3, after[0], 4 * after[1]), torch.uint8))
        core.resize_tensor(
            _planes(image), FILTERS[interpolation], arithmetic, (_memory(out), shape, strides), True
        )
        if not torch.equal(out, expected):
            return False
    return True


@cache
def _arithmetics(interpolation: str) -> list[tuple[bool, bool, int]]:
    """With 16-bit weights, and then through single precision if any form of that matches this torch."""
    if interpolation != "nearest":
        for fused, group in (True, 4), (False, 0), (True, 0), (True, 2), (True, 8), (True, 16):
            if all(
                _resizes_floats_alike(interpolation, (True, fused, group), last) for last in (False, True)
            ):
                return [(False, fused, 0), (True, fused, group)]
    return [(False, False, 0)]


def _resize_threads(arithmetic: Any) -> float:
    """On x86, torch's own uint8 kernel uses one thread however many it has."""
    is_serial = not arithmetic[0] and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return math.inf if is_serial else 4


def _convert(tensor: torch.Tensor, step: steps.ToDtype, scaling: Any, out: torch.Tensor) -> None:
    if tensor.stride() != out.stride():
        tensor = torch.empty_like(out, dtype=torch.uint8).copy_(tensor)
    core.scale_bytes(_memory(tensor), scaling[0], scaling[1], _memory(out))


def _convert_example(step: steps.ToDtype, layout: Layout) -> Step:
    if step.dtype != torch.float32:
        raise Declined("the result is not float32")
    return step


@lru_cache(maxsize=64)
def _pairs(means: tuple[float, ...], stds: tuple[float, ...]) -> bytes:
    return array("f", [value for pair in zip(means, stds) for value in pair]).tobytes()


def _normalize(tensor: torch.Tensor, step: steps.Normalize, variant: None, out: torch.Tensor) -> None:
    plane = 1 if layouts.is_interleaved(tensor) else tensor.shape[-2] * tensor.shape[-1]
    core.normalize(_memory(tensor), plane, _pairs(step.mean, step.std), _memory(out))


def _normalize_example(step: steps.Normalize, layout: Layout) -> Step:
    if any(layout.gaps):
        raise Declined("the tensor has gaps")
    return _small_normalize(layout.channels, step.api)


@cache
def _small_normalize(channels: int, api: steps.Api) -> Step:
    return steps.Normalize((0.3, 0.4, 0.5, 0.6)[:channels], (0.21, 0.22, 0.23, 0.7)[:channels], False, api)


def _mirror(tensor: torch.Tensor, step: Step, variant: None, out: torch.Tensor) -> None:
    for image, place in zip(_images(tensor), _images(out)):
        _store(_load(image).mirror(), place)


def _mirror_example(step: Step, layout: Layout) -> Step:
    if not (layout.is_interleaved and layout.channels == 3):
        raise Declined("torch is as fast on planes")
    return step


def _has_many_pixels_to_mirror(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return is_dense and tensor.numel() >= _LEAST_VALUES and tensor.stride(-1) == 3


TENSOR_KERNELS: dict[type[Step], TensorKernel] = {
    steps.Resize: TensorKernel(
        torch.uint8,
        _resize,
        _resize_example,
        lambda step: _arithmetics(step.interpolation),
        threads=_resize_threads,
    ),
    steps.ToDtype: TensorKernel(
        torch.uint8, _convert, _convert_example, lambda step: [(1 / 255, False), (255, True), (1, False)]
    ),
    steps.Normalize: TensorKernel(torch.float32, _normalize, _normalize_example, wins=lambda tensor: True),
    steps.HorizontalFlip: TensorKernel(
        torch.uint8, _mirror, _mirror_example, wins=_has_many_pixels_to_mirror, threads=lambda variant: 4
    ),
}


@cache
def _noise() -> torch.Tensor:
    return torch.frombuffer(bytearray(random.Random(0).randbytes(1 << 15)), dtype=torch.uint8)


def _with_stock(tensor: torch.Tensor, step: Step) -> torch.Tensor:
    if isinstance(step, steps.Normalize) and step.api == "v1":
        return stock.call(v1.normalize, tensor, list(step.mean), list(step.std))
    return stock.run(tensor, step)


class _Plan(NamedTuple):
    variant: Any
    strides: StrideRule
    threads: float


@cache
def _plan(step: Step, api: steps.Api | None, layout: Layout) -> _Plan | None:
    """`api` is here for the key, since steps that differ only in it may be equal."""
    kernel, cases = TENSOR_KERNELS[type(step)], []
    for before, (height, width) in (_SIZES, _SIZES[::-1]):
        tensor = layouts.example(layout, before, _noise().to(kernel.takes))
        case = replace(step, height=height, width=width) if isinstance(step, steps.Resize) else step
        cases.append((tensor, case, _with_stock(tensor, case)))
    rule = layouts.stride_rule(cases[0][2])
    if rule is None:
        return None

    def agrees(variant: Any, tensor: torch.Tensor, case: Step, expected: torch.Tensor) -> bool:
        out = layouts.empty(expected.shape, rule, case.dtype_after(kernel.takes))
        kernel.run(tensor, case, variant, out)
        return (out.stride(), out.dtype) == (expected.stride(), expected.dtype) and torch.equal(out, expected)

    for variant in kernel.variants(step):
        if all(agrees(variant, *case) for case in cases):
            return _Plan(variant, rule, kernel.threads(variant))
    return None


@lru_cache(maxsize=16)
def _plan_for(
    step: Step, api: steps.Api | None, shape: tuple[int, ...], strides: tuple[int, ...]
) -> tuple[_Plan, tuple[int, ...], list[int]]:
    """With the result's shape and strides. Most pipelines repeat a few calls exactly."""
    layout = layouts.layout_of(shape, strides)
    if max(shape[-2:]) > core.LONGEST_SIDE:
        raise Declined("the tensor is too long")
    plan = _plan(TENSOR_KERNELS[type(step)].example(step, layout), api, layout)
    if plan is None:
        raise Declined(_DIFFERS)
    after = (*shape[:-2], *step.size_after((shape[-2], shape[-1])))
    return plan, after, layouts.strides_of(after, plan.strides)


def run(tensor: torch.Tensor, step: Step) -> torch.Tensor:
    """Takes a plain CPU tensor, [C, H, W] or [N, C, H, W]."""
    if isinstance(step, steps.Crop):
        report.note(step.operation, "host")
        return tensor[..., step.top : step.top + step.height, step.left : step.left + step.width]
    kernel = TENSOR_KERNELS.get(type(step))
    if kernel is None:
        raise Declined(NO_TENSOR_KERNEL)
    if tensor.dtype is not kernel.takes or tensor.is_neg():
        raise Declined(f"the tensor is not {str(kernel.takes).removeprefix('torch.')}")
    plan, shape, strides = _plan_for(step, getattr(step, "api", None), tensor.shape, tensor.stride())
    if min(torch.get_num_threads(), tensor.numel() // _VALUES_PER_THREAD) > plan.threads:
        raise Declined("torch's threads are faster on a tensor this large")
    started = perf_counter()
    if getattr(step, "inplace", False):
        if not tensor.is_inference():
            torch.autograd.graph.increment_version(tensor)
        elif not torch.is_inference_mode_enabled():
            raise Declined("an in-place step on an inference tensor")
        out = tensor
    else:
        out = torch.empty_strided(shape, strides, dtype=step.dtype_after(kernel.takes), device=_CPU)
    kernel.run(tensor, step, plan.variant, out)
    report.note(step.operation, "host", started)
    return out
