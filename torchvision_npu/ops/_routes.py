"""Chooses between an Ascend kernel and torch operations, and reports the choice."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Hashable, Sequence
from time import perf_counter
from typing import Any, Callable, NamedTuple

import torch

from .. import report
from ..engines.dvpp import native_ops

TORCH = "torch"
ASCEND = "ascend"
FAILED_TRIAL = "Ascend's kernel gave other values in its trial"
NATIVE_TOLERANCE = 2**-11
# Ascend's convolutions round their inputs to HF32 by default, which keeps half of float32's mantissa.
HF32_TOLERANCE = 2**-7

_SWITCH = "TORCHVISION_NPU_OPERATORS"


class Native(NamedTuple):
    kernel: Callable[..., Any]
    # From the arguments to a reason, or to ''.
    declines: Callable[..., str]
    # From the arguments to the options that change the kernel's meaning, and from those to a small call.
    variant: Callable[..., tuple[Hashable, ...]]
    trial: Callable[..., Sequence[Any]]
    tolerance: float = NATIVE_TOLERANCE


def _switched_off() -> str:
    value = os.environ.get(_SWITCH) or "auto"
    if value not in ("auto", TORCH):
        raise ValueError(f"{_SWITCH} is {value!r}; it must be one of auto, {TORCH}")
    return f"{_SWITCH} is {TORCH}" if value == TORCH else ""


def untraced(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """After a graph break, `torch.compile` would compile the kernel's own Python, again for each shape."""
    disabled = torch._disable_dynamo(kernel)  # its first call imports the compiler, which is slow
    return lambda *args: (disabled if "torch._dynamo" in sys.modules else kernel)(*args)


def routed(operation: str, portable: Callable[..., Any], native: Native | None = None) -> Callable[..., Any]:
    def kernel(*args: Any) -> Any:
        started, device, reason = perf_counter(), args[0].device, ""
        chosen, route = portable, TORCH
        # A kernel chooses its own precision, also when backward is called inside an autocast region.
        with torch._C._DisableAutocast():
            if device.type == "npu":
                native_ops.warn_if_compiling()
            if native and device.type == "npu":
                reason = (
                    _switched_off()
                    or native.declines(*args)
                    or disagreement(operation, portable, native, native.variant(*args), device)
                )
                if not reason:
                    chosen, route = native.kernel, ASCEND
            result = chosen(*args)
        report.note(operation, route, started, reason)
        return result

    return untraced(kernel)


@functools.cache
def disagreement(
    operation: str,
    portable: Callable[..., Any],
    native: Native,
    variant: tuple[Hashable, ...],
    device: torch.device,
) -> str:
    """The conventions of Ascend's kernels vary by chip and release, so each has to pass a trial first."""
    args = native.trial(*variant)
    expected = portable(*args)
    try:
        actual = native.kernel(*(arg.to(device) if isinstance(arg, torch.Tensor) else arg for arg in args))
        actual = [each.cpu() for each in (actual if isinstance(actual, tuple) else [actual])]
    except RuntimeError as error:  # torch_npu drops all later work, so no other route would be computed
        raise RuntimeError(
            f"{error}, in the trial of Ascend's kernel for {operation}. The device may not work again in "
            f"this process. To do without Ascend's kernels, set {_SWITCH}={TORCH}"
        ) from error
    agree = all(
        got.shape == wanted.shape and torch.allclose(got, wanted, native.tolerance, native.tolerance)
        for got, wanted in zip(actual, expected if isinstance(expected, tuple) else [expected])
    )
    return "" if agree else FAILED_TRIAL


def noise(*shape: int) -> torch.Tensor:
    """Fixed values in [0, 1) for a trial, whatever the default device, dtype and seed."""
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")
