"""The checker itself, on a small operator that can be broken in chosen ways."""

import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode

from torchvision_npu.testing import TOLERANCES, OperatorCase, check_operator

pytestmark = pytest.mark.skipif(not hasattr(torch.library, "custom_op"), reason="needs torch 2.4")

faults = set()


def kernel(x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    if x.dim() != 2:
        raise ValueError("x must be a matrix")
    y = (x.double() ** 2 * scale).to(x.dtype)
    if "value" in faults or ("bfloat16 value" in faults and x.dtype == torch.bfloat16):
        y[1, 2] += 0.5
    if "nan" in faults:
        y[0, 1] = float("nan")
    if "mutation" in faults:
        x.data[0, 0] += 1e-6
    return y.double() if "dtype" in faults else y


def backward(ctx, grad):
    x, scale = ctx.saved_tensors
    result = (2 * x.double() * scale * grad).to(x.dtype)
    if "gradient" in faults:
        result = result + (torch.arange(6).view(2, 3) == 3)
    if "upstream" in faults:
        grad.mul_(2)
    return result, None


def meta(x, scale):
    return x.new_empty(x.shape[::-1] if "meta" in faults else x.shape)


def samples(dtype):
    yield {"x": torch.rand(2, 3).to(dtype), "scale": torch.rand(3).to(dtype)}


@pytest.fixture(scope="module")
def square():
    operator = torch.library.custom_op("checker_test::square", kernel, mutates_args=())
    operator.register_fake(meta)
    operator.register_autograd(
        backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
    )
    return OperatorCase(
        "square",
        operator,
        lambda x, scale: x * x * scale,
        samples,
        lambda dtype: [({"x": torch.ones(3, dtype=dtype), "scale": torch.ones(3)}, "x must be")],
        no_grad=["scale"],
        decompositions={torch.ops.checker_test.square.default: kernel},
    )


@pytest.fixture(autouse=True)
def _no_faults():
    faults.clear()


def check(case, **changes):
    check_operator(replace(case, **changes), backend="aot_eager")


def test_a_right_operator_passes_in_every_dtype_and_mode(square):
    seen = []
    check(square, samples=lambda dtype: seen.append(dtype) or samples(dtype))
    assert seen == [*square.dtypes * 3, torch.float32, torch.float64]
    assert {("compiled", dtype) for dtype in seen} <= TOLERANCES.keys()


@pytest.mark.parametrize("mode", ["eager", "decomposed", "compiled"])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("gradient", r"float32, cpu, sample 0: the gradient of x at index \(1, 0\)"),
        ("value", r"float32, cpu, sample 0: output 0 at index \(1, 2\)"),
        ("bfloat16 value", r"bfloat16, cpu, sample 0: output 0 at index \(1, 2\)"),
        ("nan", r"float32, cpu, sample 0: output 0 at index \(0, 1\) is nan"),
    ],
)
def test_a_failure_names_operator_mode_dtype_and_index(square, mode, fault, message):
    faults.add(fault)
    with pytest.raises(AssertionError, match=rf"^square, {mode}, torch\.{message}"):
        check(square, modes=[mode])


@pytest.mark.parametrize(
    ("fault", "mode", "message"),
    [
        ("gradient", "gradcheck", "float64.*Jacobian mismatch for output 0 with respect to input 0"),
        ("gradient", "gradcheck", r"float64, cpu, sample 0: the gradient of x at index \(1, 0\)"),
        ("upstream", "eager", "an input was modified: the upstream gradient of output 0"),
        ("meta", "opcheck", "float32.*test_faketensor failed"),
        ("mutation", "eager", r"an input was modified: x at index \(0, 0\)"),
        ("dtype", "eager", "output 0 has dtype torch.float64"),
    ],
)
def test_other_faults(square, fault, mode, message):
    faults.add(fault)
    with pytest.raises(AssertionError, match=f"^square, {mode}, .*{message}"):
        check(square, modes=[mode])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"no_grad": []}, "the gradient of scale"),
        ({"function": lambda x, scale: (x * x * scale).detach()}, "the reference gives .*gradient of x"),
        ({"function": lambda x, scale: (x * x * scale)[:1]}, r"has shape \[1, 3\]"),
        ({"function": lambda x, scale: x * x * scale, "modes": ["opcheck"]}, "no custom operator"),
        ({"decompositions": {}}, "decomposed.*no entry for checker_test.square"),
        ({"samples": lambda dtype: []}, "no samples"),
        ({"bad_inputs": lambda dtype: [(next(samples(dtype)), "x")]}, "bad input 0: it was accepted"),
        (
            {"bad_inputs": lambda _: [({"x": torch.ones(1), "scale": torch.ones(1)}, "scale")]},
            "does not match",
        ),
    ],
)
def test_a_case_that_does_not_fit_its_operator(square, changes, message):
    with pytest.raises(AssertionError, match=message):
        check(square, **changes)


def test_modes_can_be_switched_off_or_run_alone(square):
    wrong = {torch.ops.checker_test.square.default: lambda x, scale: x * scale}
    check(square, decompositions=wrong, modes=["eager", "gradcheck"])
    with pytest.raises(AssertionError, match="square, decomposed"):
        check(square, decompositions=wrong)

    faults.add("value")
    right = {torch.ops.checker_test.square.default: lambda x, scale: x * x * scale}
    check(square, decompositions=right, modes=["decomposed"])


def test_decomposing_reaches_torchs_own_composites(square):
    seen = []

    def sigmoid(x):
        seen.append(x.shape)
        return 1 / (1 + (-x).exp())

    def silu(x, scale):
        return torch.nn.functional.silu(x)

    decompositions = {torch.ops.aten.sigmoid.default: sigmoid}
    check(square, function=silu, reference=silu, decompositions=decompositions, modes=["decomposed"])
    assert seen


def test_a_tolerance_can_be_replaced_for_one_mode_and_dtype(square):
    faults.add("value")
    with pytest.raises(AssertionError, match=r"eager, torch\.float16"):
        check(square, tolerances={("eager", torch.float32): 0.6})


@pytest.mark.parametrize(
    "changes",
    [{"modes": ["jit"]}, {"modes": []}, {"dtypes": []}, {"tolerances": {"eager": 1}}, {"no_grad": "index"}],
)
def test_a_misspelt_case_is_refused(square, changes):
    with pytest.raises(ValueError, match=next(iter(changes))):
        replace(square, **changes)


@pytest.mark.parametrize("mode", ["eager", "decomposed", "compiled", "opcheck", "gradcheck"])
def test_a_failure_leaves_no_state_behind(square, mode):
    def state():
        dynamo = torch._dynamo.config
        flags = torch.is_grad_enabled(), dynamo.capture_dynamic_output_shape_ops, dynamo.suppress_errors
        return *flags, _get_current_dispatch_mode(), torch.get_rng_state().tolist()

    faults.add("meta" if mode == "opcheck" else "gradient")
    with torch.no_grad():
        before = state()
        with pytest.raises(AssertionError, match=mode):
            check(square, modes=[mode])
        assert state() == before
        faults.clear()
        check(square, modes=[mode], dtypes=[torch.float32])


def compare(function, reference, **changes):
    check(OperatorCase("plain", function, reference, samples, modes=["eager"]), **changes)


@pytest.mark.parametrize(
    "view", [lambda x: x[:, ::2], lambda x: x[1:], lambda x: x[0].expand(3, 4), lambda x: x.t()]
)
def test_a_sample_keeps_its_layout(view):
    def function(x):
        layouts.add((x.stride(), x.storage_offset()))
        return x * 2

    layouts, x = set(), view(torch.rand(3, 4))
    changes = {"samples": lambda dtype: [{"x": view(torch.rand(3, 4).to(dtype))}]}
    compare(function, lambda x: x + x, **changes)
    assert layouts == {(x.stride(), x.storage_offset())}
    compare(function, lambda x: x + x, modes=["gradcheck"], **changes)


@pytest.mark.parametrize(
    ("function", "reference", "message"),
    [
        (lambda x, scale: (x * 2, 3), lambda x, scale: (x * 2, 4), "output 1 is 3, expected 4"),
        (lambda x, scale: (x * 2, None), lambda x, scale: (x * 2, x), "output 1 is None"),
        (lambda x, scale: None, lambda x, scale: None, "returns no tensor"),
        (lambda x, scale: x.float(), lambda x, scale: x, "float16.*output 0 has dtype torch.float32"),
        (lambda x, scale: x.float() * 1j, lambda x, scale: x * 1.1j, "output 0 at index"),
        (lambda x, scale: {"a": x, "b": -x}, lambda x, scale: {"b": x, "a": -x}, "output 0 at index"),
    ],
)
def test_wrong_outputs_of_other_kinds(function, reference, message):
    with pytest.raises(AssertionError, match=message):
        compare(function, reference)


@pytest.mark.parametrize(
    ("function", "reference"),
    [
        (lambda x, scale: (x * 2, None, 3), lambda x, scale: (x + x, None, 3)),
        (lambda x, scale: x.float() * 2, lambda x, scale: x.float() + x),
        (lambda x, scale: x.float() * 1.000001j, lambda x, scale: x.float() * 1j),
        (lambda x, scale: {"a": x, "b": -x}, lambda x, scale: {"b": -x, "a": x}),
    ],
)
def test_right_outputs_of_other_kinds(function, reference):
    compare(function, reference)


def test_samples_may_draw_from_python_and_numpy(square):
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]

    def drawing(dtype):
        drawn.add((random.random(), np.random.rand()))
        return samples(dtype)

    drawn, before = set(), states()
    check(square, samples=drawing, modes=["eager"])
    assert len(drawn) == 1 and states() == before


def test_the_callers_default_device_changes_nothing(square):
    with torch.device("meta"):
        check(square, dtypes=[torch.float32])
        assert torch.empty(0).is_meta


def test_the_example_in_the_manual():
    page = (Path(__file__).parents[2] / "docs" / "operators.md").read_text(encoding="utf-8")
    example = page.partition("## The checker")[2].partition("```python")[2].partition("```")[0]
    names = {}
    exec(example, names)
    with pytest.raises(AssertionError, match="the gradient of b"):
        check(names["case"], no_grad=[])
