"""Chooses between an Ascend kernel and torch operations, and reports the choice."""

from __future__ import annotations

import functools
import sys
from collections.abc import Hashable, Sequence
from time import perf_counter
from typing import Any, Callable, NamedTuple

import torch

from .. import report

TORCH = "torch"
ASCEND = "ascend"
NATIVE_TOLERANCE = 2**-11


class Native(NamedTuple):
    kernel: Callable[..., Any]
    # From the arguments to a reason, or to ''.
    declines: Callable[..., str]
    # From the arguments to the options that change the kernel's meaning, and from those to a small call.
    variant: Callable[..., tuple[Hashable, ...]]
    trial: Callable[..., Sequence[Any]]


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
            if native and device.type == "npu":
                reason = native.declines(*args) or disagreement(
                    portable, native, native.variant(*args), device
                )
                if not reason:
                    chosen, route = native.kernel, ASCEND
            result = chosen(*args)
        report.note(operation, route, started, reason)
        return result

    return untraced(kernel)


@functools.cache
def disagreement(
    portable: Callable[..., Any], native: Native, variant: tuple[Hashable, ...], device: torch.device
) -> str:
    """The conventions of Ascend's kernels vary by chip and release, so each has to pass a trial first."""
    args = native.trial(*variant)
    expected = portable(*args)
    try:
        actual = native.kernel(*(arg.to(device) if isinstance(arg, torch.Tensor) else arg for arg in args))
        actual = [each.cpu() for each in (actual if isinstance(actual, tuple) else [actual])]
    except RuntimeError as error:
        return f"Ascend's kernel failed its trial: {str(error).strip()}".splitlines()[0]
    agree = all(
        got.shape == wanted.shape and torch.allclose(got, wanted, NATIVE_TOLERANCE, NATIVE_TOLERANCE)
        for got, wanted in zip(actual, expected if isinstance(expected, tuple) else [expected])
    )
    return "" if agree else "Ascend's kernel gave other values in its trial"


def noise(*shape: int) -> torch.Tensor:
    """Fixed values in [0, 1) for a trial, whatever the default device, dtype and seed."""
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")
