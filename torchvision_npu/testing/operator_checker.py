"""Runs every check that a case asks for."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.autograd.gradcheck import GradcheckError
from torch.utils._pytree import tree_map_only

from ..report import no_warnings
from .operator_case import TOLERANCES, OperatorCase, Sample
from .operator_comparison import (
    differences,
    evaluate,
    furthest_from_finite_differences,
    left_wide,
    modifications,
    placed,
    reference_results,
    tensors_in,
)
from .operator_modes import CustomCalls, fresh_compiler, isolated, running


def check_operator(
    case: OperatorCase, device: torch.device | str = "cpu", *, backend: str | None = None
) -> None:
    """Raises AssertionError at the first failure, naming the operator, mode, dtype, sample and index.

    `backend` is for `torch.compile`: by default Inductor on the CPU and CUDA, and `aot_eager` elsewhere.
    The 'compiled' and 'opcheck' modes empty the compiler's in-memory caches.
    """
    device = torch.device(device)
    backend = backend or ("inductor" if device.type in ("cpu", "cuda") else "aot_eager")
    for mode in case.modes:
        for dtype in {"opcheck": case.dtypes[:1], "gradcheck": [torch.float64]}.get(mode, case.dtypes):
            with isolated(device):
                _check(case, mode, dtype, device, backend)


@contextmanager
def _blaming(context: str) -> Iterator[None]:
    try:
        yield
    except AssertionError as error:
        raise AssertionError(f"{context}: {error}") from error
    except Exception as error:
        raise AssertionError(f"{context}: {type(error).__name__}: {error}") from error


def _check(case: OperatorCase, mode: str, dtype: torch.dtype, device: torch.device, backend: str) -> None:
    context = f"{case.name}, {mode}, {dtype}, {device}"
    with _blaming(context):
        samples = list(case.samples(dtype))
        bad_inputs = list(case.bad_inputs(dtype)) if case.bad_inputs and mode == "eager" else []
        if not samples:
            raise AssertionError("the case has no samples")
    for number, sample in enumerate(samples[:1] if mode == "gradcheck" else samples):
        with _blaming(f"{context}, sample {number}"):
            if mode == "gradcheck":
                _gradcheck(case, sample, device)
            elif mode == "opcheck":
                _opcheck(case, sample, device)
            else:
                _compare(case, sample, mode, dtype, device, backend)
    for number, (sample, pattern) in enumerate(bad_inputs):
        with _blaming(f"{context}, bad input {number}"):
            _expect_error(case, sample, pattern, device)


def _compare(
    case: OperatorCase, sample: Sample, mode: str, dtype: torch.dtype, device: torch.device, backend: str
) -> None:
    tolerance = {**TOLERANCES, **case.tolerances}.get((mode, dtype), 0.0)
    expected, arguments = reference_results(case, sample), placed(case, sample, device)
    with running(case, mode, backend) as function:
        actual = evaluate(function, arguments)
    for difference in (
        *modifications(arguments, sample),
        *differences(actual, expected, dtype, device),
        *left_wide(case, sample, actual, dtype),
    ):
        if difference.size > tolerance:
            raise AssertionError(f"{difference.description} (tolerance {tolerance:g})")


def _expect_error(case: OperatorCase, sample: Sample, pattern: str, device: torch.device) -> None:
    arguments = placed(case, sample, device)
    try:
        case.function(**arguments)
    except Exception as error:
        if not re.search(pattern, str(error)):
            raise AssertionError(f"the error does not match {pattern!r}: {error}") from error
    else:
        raise AssertionError(f"it was accepted, but should raise an error that matches {pattern!r}")


def _opcheck(case: OperatorCase, sample: Sample, device: torch.device) -> None:
    if not hasattr(torch.library, "opcheck"):
        warnings.warn(f"torch {torch.__version__} has no opcheck, so that mode is skipped", stacklevel=4)
        return
    arguments, recorder = placed(case, sample, device), CustomCalls()
    with recorder:
        case.function(**arguments)
    if not recorder.calls:
        raise AssertionError("the function calls no custom operator: leave 'opcheck' out of its modes")
    tests = ["test_schema", "test_faketensor", "test_aot_dispatch_dynamic"]
    if device.type in ("cpu", "cuda"):  # torch has this test for no other device
        tests.append("test_autograd_registration")
    for operator, *inputs in recorder.calls:
        args, kwargs = tree_map_only(Tensor, lambda it: it.detach().requires_grad_(it.requires_grad), inputs)
        with fresh_compiler():
            torch.library.opcheck(operator, args, kwargs, test_utils=tests)


def _gradcheck(case: OperatorCase, sample: Sample, device: torch.device) -> None:
    # Finite differences move one element at a time, which an expanded tensor does not allow.
    sample = tree_map_only(Tensor, Tensor.clone, dict(sample))
    arguments = placed(case, sample, device if _holds_float64(device) else torch.device("cpu"))
    leaves = [tensor for tensor in tensors_in(arguments) if tensor.requires_grad]

    def function(*values: Tensor) -> tuple[Tensor, ...]:
        replacements = dict(zip(map(id, leaves), values))
        current = tree_map_only(Tensor, lambda tensor: replacements.get(id(tensor), tensor), arguments)
        return tuple(tensors_in(case.function(**current)))

    if not leaves:
        return
    try:
        # Accelerators add up gradients in any order.
        torch.autograd.gradcheck(function, tuple(leaves), fast_mode=True, nondet_tol=1e-12)
    except GradcheckError as error:
        if "Jacobian mismatch" not in str(error):
            raise
        furthest = furthest_from_finite_differences(case.function, arguments)
        raise AssertionError(f"{furthest.description} from finite differences. {error}") from error


def _holds_float64(device: torch.device) -> bool:
    """An NPU quietly gives float32 instead, which is too coarse for finite differences."""
    try:
        with no_warnings():
            return torch.zeros(1).to(device).to(torch.float64).dtype == torch.float64
    except (RuntimeError, TypeError):
        return False
