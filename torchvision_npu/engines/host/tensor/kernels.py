"""One row for each step that the host engine runs on a CPU tensor, with torchvision's tensor meaning.

torch's rounding and its results' strides differ by release and by processor. So when a kernel first meets a
layout, stock code runs on small examples of it. They decide both, or that the kernel is withdrawn.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterable
from dataclasses import replace
from functools import cache, lru_cache
from time import perf_counter
from typing import Any, Callable, NamedTuple

import torch
from torchvision.transforms import functional as v1

from .... import report
from ....native import core
from ....records import Declined, steps
from ....records.source import Instructions
from ....records.steps import Step
from ... import stock
from . import color, layouts, resize
from .layouts import EXAMPLE_SIZES, Layout, StrideRule
from .pictures import memory, through_pictures
from .tables import NO_TENSOR_KERNEL

_CPU = torch.device("cpu")
_DIFFERS = "the installed torch computes it, or lays it out, differently"
_LEAST_VALUES = 1 << 14  # with fewer, choosing a kernel takes longer than torch does
_VALUES_PER_THREAD = 1 << 17  # torch gains little from a thread that has fewer


class TensorKernel(NamedTuple):
    takes: torch.dtype
    run: Callable[[torch.Tensor, Any, Any, torch.Tensor], None]  # the tensor, step, variant and result
    # A small step that stands for all that round alike. It declines the steps that the kernel cannot run.
    example: Callable[[Any, Layout], Step]
    variants: Callable[[Any], Iterable[Any]] = lambda step: [None]  # the ways in which torch may round
    is_v2_only: bool = False  # v1 computes it in another way
    assumes_float32: bool = False  # torch computes it in the default dtype
    wins: Callable[[torch.Tensor], bool] = lambda tensor: tensor.numel() >= _LEAST_VALUES
    threads: Callable[[Any], float] = lambda variant: 2  # with more than these, torch is faster


def _convert(tensor: torch.Tensor, step: steps.ToDtype, scaling: Any, out: torch.Tensor) -> None:
    if tensor.stride() != out.stride():
        tensor = torch.empty_like(out, dtype=torch.uint8).copy_(tensor)
    core.scale_bytes(memory(tensor), scaling[0], scaling[1], memory(out))


def _convert_example(step: steps.ToDtype, layout: Layout) -> Step:
    if step.dtype != torch.float32:
        raise Declined("the result is not float32")
    return step


@lru_cache(maxsize=64)
def _pairs(means: tuple[float, ...], stds: tuple[float, ...]) -> bytes:
    return array("f", [value for pair in zip(means, stds) for value in pair]).tobytes()


def _normalize(tensor: torch.Tensor, step: steps.Normalize, variant: None, out: torch.Tensor) -> None:
    plane = 1 if layouts.is_interleaved(tensor) else tensor.shape[-2] * tensor.shape[-1]
    core.normalize(memory(tensor), plane, _pairs(step.mean, step.std), memory(out))


def _normalize_example(step: steps.Normalize, layout: Layout) -> Step:
    if any(layout.gaps):
        raise Declined("the tensor has gaps")
    return _small_normalize(layout.channels, step.api)


@cache
def _small_normalize(channels: int, api: steps.Api) -> Step:
    return steps.Normalize((0.3, 0.4, 0.5, 0.6)[:channels], (0.21, 0.22, 0.23, 0.7)[:channels], False, api)


def _is_large_and_interleaved(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return is_dense and tensor.numel() >= _LEAST_VALUES and tensor.stride(-1) == 3


def _pad_example(step: steps.Pad, layout: Layout) -> Step:
    if step.mode != "constant" or not all(level in range(256) for level in step.fill):
        raise Declined("padding that is not one colour of whole levels")
    if not 0 < max(step.left, step.top, step.right, step.bottom) <= core.LONGEST_SIDE // 4:
        raise Declined("no padding, or too much")
    if not (layout.is_interleaved and layout.channels == 3):
        raise Declined("torch is as fast on planes")
    return steps.Pad(1, 2, 1, 4, "constant", (5, 6, 7))


def _pad(step: steps.Pad, variant: None) -> Instructions:
    return (("pad", step.left, step.top, step.right, step.bottom, 0, *map(int, step.fill), 255),)


def _recoloring(run: Callable[..., None], step: Step, mixes: bool = False) -> TensorKernel:
    def example(_: Step, layout: Layout) -> Step:
        if layout.channels != 3:
            raise Declined("the tensor is not RGB")
        return step

    def variants(_: Step) -> Iterable[Any]:
        return color.fusings() if mixes else [None]

    return TensorKernel(
        torch.uint8, run, example, variants, is_v2_only=True, assumes_float32=True, threads=lambda variant: 4
    )


TENSOR_KERNELS: dict[type[Step], TensorKernel] = {
    steps.Resize: TensorKernel(
        torch.uint8,
        resize.resize,
        resize.example,
        lambda step: resize.arithmetics(step.interpolation),
        threads=resize.threads,
    ),
    steps.ToDtype: TensorKernel(
        torch.uint8,
        _convert,
        _convert_example,
        lambda step: [(1 / 255, False), (255, True), (1, False)],
        # torch's two passes are quick in the cache, and its threads share out a large result's page faults.
        wins=lambda tensor: tensor.numel() >= 8 * _LEAST_VALUES,
        threads=lambda variant: 1,
    ),
    steps.Normalize: TensorKernel(
        torch.float32, _normalize, _normalize_example, wins=lambda tensor: True, threads=lambda variant: 1
    ),
    steps.Pad: TensorKernel(
        torch.uint8, through_pictures(_pad), _pad_example, is_v2_only=True, wins=_is_large_and_interleaved
    ),
    steps.Brightness: _recoloring(through_pictures(color.brighten), steps.Brightness(1.3)),
    steps.Contrast: _recoloring(color.stretch_contrast, steps.Contrast(1.3), mixes=True),
    steps.Saturation: _recoloring(through_pictures(color.saturate), steps.Saturation(1.3), mixes=True),
    steps.Hue: _recoloring(
        through_pictures(lambda step, variant: (("shift_hue", step.factor),)), steps.Hue(0.1)
    ),
}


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
    for before, (height, width) in (EXAMPLE_SIZES, EXAMPLE_SIZES[::-1]):
        tensor = layouts.example(layout, before, kernel.takes)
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
    if max(shape[-2:]) > core.LONGEST_SIDE // 2:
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
    if kernel.assumes_float32 and torch.get_default_dtype() is not torch.float32:
        raise Declined("the default dtype is not float32")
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
