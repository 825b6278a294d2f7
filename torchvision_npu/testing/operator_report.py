"""The operators' lines of `torchvision-npu check`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from time import perf_counter

import torch

from .. import report
from ..ops._routes import ASCEND, FAILED_TRIAL, HF32_TOLERANCE, NATIVE_TOLERANCE, TORCH
from .operator_case import TOLERANCES, OperatorCase
from .operator_catalogue import DETECTION, FUSED
from .operator_comparison import Difference, differences, evaluate, modifications, placed, reference_results
from .operator_modes import isolated, running
from .outcome import Outcome


def operator_outcomes(device: torch.device | str) -> Iterator[Outcome]:
    """One for each operator: its samples in float32, forward and backward. Nothing is compiled."""
    device = torch.device(device)
    for case in DETECTION:
        # Off the NPU torchvision has kernels of its own, and only decomposing reaches this package's.
        yield _outcome(case, "eager" if device.type == "npu" else "decomposed", device)
    for case in FUSED:
        yield _outcome(case, "eager", device)


def _outcome(case: OperatorCase, mode: str, device: torch.device) -> Outcome:
    found: list[Difference] = []
    seconds = 0.0
    with isolated(device), report.profile() as profile:
        try:
            for sample in case.samples(torch.float32):
                expected, arguments = reference_results(case, sample), placed(case, sample, device)
                with running(case, mode) as function:
                    started = perf_counter()
                    actual = evaluate(function, arguments)
                    found += (
                        *differences(actual, expected, torch.float32, device),
                        *modifications(arguments, sample),
                    )
                    seconds += perf_counter() - started
        except Exception as error:  # the other operators still get their lines
            found.append(Difference(math.inf, f"{type(error).__name__}: {error}".splitlines()[0]))
    size, description = max(found)
    is_native = profile.calls(engine=ASCEND) > 0
    native_bound = HF32_TOLERANCE if case.name == "deform_conv2d" else NATIVE_TOLERANCE
    bound = native_bound if is_native else TOLERANCES[mode, torch.float32]
    # Some samples lie outside the native kernels' limits on purpose. Other reasons are news.
    reasons = {
        row.reason for row in profile.rows if row.reason and (not is_native or row.reason == FAILED_TRIAL)
    }
    note = description if size > bound else "; ".join(sorted(reasons))
    return Outcome(case.name, ASCEND if is_native else TORCH, size, bound, seconds, note)
