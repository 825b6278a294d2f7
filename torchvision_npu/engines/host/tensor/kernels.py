"""One row for each step that the host engine runs on a CPU tensor, with torch's arithmetic.

torch's rounding and its results' strides differ by release and by processor. So when a kernel first meets a
layout, stock code runs on small examples of it. They decide both, or that the kernel is withdrawn.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache, lru_cache
from itertools import product
from time import perf_counter
from typing import Any, Callable, NamedTuple

import torch
from torchvision.transforms import functional as v1

from .... import pool, report
from ....native import core
from ....reasons import Cure, Reason
from ....records import Declined, steps
from ....records.steps import TORCH, Step
from ... import stock
from ..run import run_on_tensor
from . import layouts, roundings
from .layouts import EXAMPLE_SIZES, Layout, StrideRule

NO_TENSOR_KERNEL = Reason("the host engine has this kernel for PIL images only", Cure.CONVERT_LAST)
_CPU = torch.device("cpu")
_DIFFERS = "the installed torch computes it, or lays it out, differently"
_MIXING = steps.Brightness, steps.Contrast, steps.Saturation
_LEAST_VALUES = 1 << 14  # with fewer, choosing a kernel takes longer than torch does
_VALUES_PER_THREAD = 1 << 17  # torch gains little from a thread that has fewer


def _run_contrast(tensor: torch.Tensor, step: Step, out: torch.Tensor) -> None:
    """torch takes the mean, since the order of its sum decides the last bit."""
    leading, fused = tensor.shape[:-3], step.rounding
    grays = torch.empty((*leading, 1, *tensor.shape[-2:]), dtype=torch.float32, device=_CPU)
    run_on_tensor(tensor, steps.Grayscale(1).replace(arithmetic=TORCH, rounding=fused), grays)
    means = grays.mean((-3, -2, -1), keepdim=True).flatten().tolist()
    for index, mean in zip(product(*map(range, leading)), means):
        run_on_tensor(tensor[index], step.replace(rounding=(mean, fused)), out[index])


class TensorKernel(NamedTuple):
    takes: torch.dtype
    # A small step that stands for all that round alike. It declines the steps that the kernel cannot run.
    example: Callable[[Any, Layout], Step]
    roundings: Callable[[Any], Iterable[Any]] = lambda step: [None]  # that torch may have
    run: Callable[[torch.Tensor, Any, torch.Tensor], None] = run_on_tensor
    is_v2_only: bool = False  # v1 computes it in another way
    assumes_float32: bool = False  # torch computes it in the default dtype
    wins: Callable[[torch.Tensor], bool] = lambda tensor: tensor.numel() >= _LEAST_VALUES
    threads: Callable[[Any], float] = lambda rounding: 2  # with more than these, torch is faster


def _resize_example(step: steps.Resize, layout: Layout) -> Step:
    is_antialiased = step.antialias and step.interpolation in ("bilinear", "bicubic", "lanczos")
    if not (is_antialiased or step.interpolation == "nearest"):
        raise Declined("a resize without antialiasing")
    if layout.is_interleaved and layout.channels not in (1, 3):
        raise Declined("two or four interleaved channels")
    if not 1 < min(step.height, step.width) <= max(step.height, step.width) <= core.LONGEST_SIDE:
        raise Declined("the result is one pixel thin, or too long")
    return step.replace(height=EXAMPLE_SIZES[1][0], width=EXAMPLE_SIZES[1][1], reads_view=False)


def _convert_example(step: steps.ToDtype, layout: Layout) -> Step:
    if step.dtype != torch.float32:
        raise Declined("the result is not float32")
    return step


def _normalize_example(step: steps.Normalize, layout: Layout) -> Step:
    count = layout.channels
    return steps.Normalize((0.3, 0.4, 0.5, 0.6)[:count], (0.21, 0.22, 0.23, 0.7)[:count], False, step.api)


def _is_interleaved(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and tensor.stride(-1) == 3


def _repays_padding(tensor: torch.Tensor) -> bool:
    return tensor.numel() >= _LEAST_VALUES and _is_interleaved(tensor)


def _repays_conversion(tensor: torch.Tensor) -> bool:
    """torch's two passes are quick in the cache, and its threads share out a large result's page faults."""
    return tensor.numel() >= 16 * _LEAST_VALUES and torch.get_num_threads() == 1


def _repays_mixing(tensor: torch.Tensor, values: int) -> bool:
    """On planes, torch is as quick until its floats outgrow the cache."""
    return values >= 2 * _LEAST_VALUES and (values >= 64 * _LEAST_VALUES or _is_interleaved(tensor))


def _repays_contrast(tensor: torch.Tensor) -> bool:
    """Each picture of a batch has its own mean, and so its own call of the core."""
    return not tensor.is_nested and _repays_mixing(tensor, tensor.shape[-3:].numel())


def _pad_example(step: steps.Pad, layout: Layout) -> Step:
    if step.mode != "constant" or not all(level in range(256) for level in step.fill):
        raise Declined("padding that is not one colour of whole levels")
    if not 0 < max(step.left, step.top, step.right, step.bottom) <= core.LONGEST_SIDE // 4:
        raise Declined("no padding, or too much")
    if not (layout.is_interleaved and layout.channels == 3):
        raise Declined("torch is as fast on planes")
    return steps.Pad(1, 2, 1, 4, "constant", (5, 6, 7))


def _recoloring(
    small: Step, roundings: Callable[[Any], Iterable[Any]] = lambda step: [None], **others: Any
) -> TensorKernel:
    def example(step: Any, layout: Layout) -> Step:
        if layout.channels != 3:
            raise Declined("the tensor is not RGB")
        return small

    return TensorKernel(
        torch.uint8, example, roundings, is_v2_only=True, assumes_float32=True, threads=lambda _: 4, **others
    )


TENSOR_KERNELS: dict[type[Step], TensorKernel] = {
    steps.Resize: TensorKernel(
        torch.uint8,
        _resize_example,
        lambda step: roundings.of_resize(step.interpolation),
        threads=roundings.threads_of_resize,
    ),
    steps.ToDtype: TensorKernel(
        torch.uint8,
        _convert_example,
        lambda step: [(1 / 255, False), (255, True), (1, False)],  # a factor, and whether it divides
        wins=_repays_conversion,
        threads=lambda _: 1,
    ),
    steps.Normalize: TensorKernel(
        torch.float32, _normalize_example, wins=lambda _: True, threads=lambda _: 1
    ),
    steps.Pad: TensorKernel(torch.uint8, _pad_example, is_v2_only=True, wins=_repays_padding),
    steps.Brightness: _recoloring(steps.Brightness(1.3), wins=lambda it: _repays_mixing(it, it.numel())),
    steps.Contrast: _recoloring(
        steps.Contrast(1.3), lambda _: roundings.of_mixing(), run=_run_contrast, wins=_repays_contrast
    ),
    steps.Saturation: _recoloring(steps.Saturation(1.3), lambda _: roundings.of_mixing()),
    steps.Hue: _recoloring(steps.Hue(0.1)),
}


def _with_stock(tensor: torch.Tensor, step: Step) -> torch.Tensor:
    if isinstance(step, steps.Normalize) and step.api == "v1":
        return stock.call(v1.normalize, tensor, list(step.mean), list(step.std))
    return stock.run(tensor, step)


class _Plan(NamedTuple):
    rounding: Any
    strides: StrideRule
    threads: float


@cache
def _plan(step: Step, layout: Layout) -> _Plan | None:
    kernel, cases = TENSOR_KERNELS[type(step)], []
    for before, (height, width) in (EXAMPLE_SIZES, EXAMPLE_SIZES[::-1]):
        tensor = layouts.example(layout, before, kernel.takes)
        case = step.replace(height=height, width=width) if isinstance(step, steps.Resize) else step
        try:
            cases.append((tensor, case, _with_stock(tensor, case)))
        except (RuntimeError, ValueError):  # as v1's resize gives for five axes
            return None
    rule = layouts.stride_rule(cases[0][2])
    if rule is None:
        return None

    def agrees(rounding: Any, tensor: torch.Tensor, case: Step, expected: torch.Tensor) -> bool:
        strides, dtype = layouts.strides_of(expected.shape, rule), case.dtype_after(kernel.takes)
        out = torch.empty_strided(expected.shape, strides, dtype=dtype, device=_CPU)
        try:
            kernel.run(tensor, case.replace(rounding=rounding), out)
        except ValueError:  # the core cannot go from the one layout to the other
            return False
        return (out.stride(), out.dtype) == (expected.stride(), expected.dtype) and torch.equal(out, expected)

    for rounding in kernel.roundings(step):
        if all(agrees(rounding, *case) for case in cases):
            return _Plan(rounding, rule, kernel.threads(rounding))
    return None


@lru_cache(maxsize=16)
def _plan_for(step: Step, shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[Step, float, Any, Any]:
    """The step with its rounding, the most threads, and the result's shape and strides.

    Most pipelines repeat a few calls exactly.
    """
    layout = layouts.layout_of(shape, strides)
    if max(shape[-2:]) > core.LONGEST_SIDE // 2:
        raise Declined("the tensor is too long")
    plan = _plan(TENSOR_KERNELS[type(step)].example(step, layout), layout)
    if plan is None:
        raise Declined(_DIFFERS)
    after = (*shape[:-2], *step.size_after((shape[-2], shape[-1])))
    return step.replace(rounding=plan.rounding), plan.threads, after, layouts.strides_of(after, plan.strides)


def rounding_of(step: Step, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    """The installed torch's, for a tensor like this. Declines if the kernel has no such way."""
    return _plan_for(step, shape, strides)[0].rounding


def planned(tensor: torch.Tensor, step: Step, at_once: int = 1) -> tuple[Step, Any, Any]:
    """The step with its rounding, and the result's shape and strides. It reads no pixels.

    `at_once` is how many such steps can have a thread each.
    """
    kernel = TENSOR_KERNELS.get(type(step))
    if kernel is None:
        raise Declined(NO_TENSOR_KERNEL)
    if tensor.dtype is not kernel.takes or tensor.is_neg():
        raise Declined(f"the tensor is not {str(kernel.takes).removeprefix('torch.')}")
    if kernel.assumes_float32 and torch.get_default_dtype() is not torch.float32:
        raise Declined("the default dtype is not float32")
    if isinstance(step, _MIXING) and type(step.factor) is not float:  # torch would multiply in uint8
        raise Declined("the factor is an integer")
    step, most_threads, shape, strides = _plan_for(step, tensor.shape, tensor.stride())
    if min(torch.get_num_threads(), tensor.numel() // _VALUES_PER_THREAD) > most_threads * at_once:
        raise Declined("torch's threads are faster on a tensor this large")
    return step, shape, strides


def applied(tensor: torch.Tensor, step: Step) -> torch.Tensor:
    """Takes a plain CPU tensor, [..., C, H, W]. Declines before changing anything."""
    if isinstance(step, steps.Crop):
        report.note(step.operation, "host")
        return tensor[..., step.top : step.top + step.height, step.left : step.left + step.width]
    step, shape, strides = planned(tensor, step)
    started, kernel = perf_counter(), TENSOR_KERNELS[type(step)]
    if getattr(step, "inplace", False):
        if not tensor.is_inference():
            torch.autograd.graph.increment_version(tensor)
        elif not torch.is_inference_mode_enabled():
            raise Declined("an in-place step on an inference tensor")
        out = tensor
    else:
        out = pool.empty(shape, strides, step.dtype_after(kernel.takes))
    kernel.run(tensor, step, out)
    report.note(step.operation, "host", started)
    return out
