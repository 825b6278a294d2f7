import math

import pytest
import torch

import torchvision_npu
from torchvision_npu.ops import _chunks, _swiglu, swiglu_group, swiglu_group_backward
from torchvision_npu.testing import OperatorCase, check_operator
from torchvision_npu.testing import operator_references as references

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def sample(dtype=torch.float32, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    grad, x, weight = (torch.randn(2, 3, width, generator=generator).to(device) for width in (4, 8, 1))
    x = (2 * x).to(dtype)
    return {
        "grad_output": grad.to(dtype),
        "x": x,
        "weight": weight,
        "y_origin": swiglu_group(x, clamp_limit=2),
    }


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(6,), (6, 1), (2, 3), (3, 2), (2, 3, 1), (1, 1, 6, 1)])
def test_backward_with_a_weight_of_any_shape(shape, dtype, monkeypatch):
    monkeypatch.setattr(_chunks, "ON_HOST", 32)
    inputs, options = sample(dtype), {"group_index": torch.tensor([2, 3]), "clamp_limit": 2.0}
    inputs["weight"] = inputs["weight"].view(shape)
    with torchvision_npu.profile() as profile:
        grad_x, grad_weight = swiglu_group_backward(**inputs, **options)
    assert profile.calls("swiglu_group_backward", "torch") == 1

    x, grad = inputs["x"].double().requires_grad_(), inputs["grad_output"].double()
    y = references.swiglu_group(x, inputs["weight"].double(), **options)
    torch.testing.assert_close(grad_x, torch.autograd.grad(y, x, grad)[0].to(dtype))
    torch.testing.assert_close(swiglu_group(inputs["x"], inputs["weight"], **options), y.to(dtype))
    expected = (grad * inputs["y_origin"]).sum(2).flatten() * (torch.arange(6) < 5)
    torch.testing.assert_close(grad_weight, expected.float().view(shape))

    on_meta = swiglu_group_backward(**{name: tensor.to("meta") for name, tensor in inputs.items()})
    assert [(each.shape, each.dtype) for each in on_meta] == [(x.shape, dtype), (shape, torch.float32)]


def test_the_backward_operator_passes_the_checker_too():
    def reference(grad_output, x, weight, y_origin, **options):
        y = references.swiglu_group(x, weight, **options)
        (grad_x,) = torch.autograd.grad(y, x, grad_output, create_graph=True)
        live = torch.arange(6).view(weight.shape) < options["group_index"].sum()
        return grad_x, (grad_output * y_origin).sum(-1, keepdim=True).to(weight.dtype) * live

    def samples(dtype):
        inputs = sample(dtype)
        weight = inputs["weight"].to(torch.promote_types(dtype, torch.float32))
        yield {**inputs, "weight": weight, "group_index": torch.tensor([4]), "clamp_limit": 2.5}

    case = OperatorCase(
        "swiglu_group_backward", swiglu_group_backward, reference, samples, decompositions=_swiglu.PORTABLE
    )
    with torchvision_npu.profile() as profile:
        check_operator(case, backend="aot_eager")
    assert profile.calls("swiglu_group_backward", "torch")


def test_second_derivatives():
    inputs = sample(torch.float64)
    leaves = inputs["x"].requires_grad_(), inputs["weight"].double().requires_grad_()
    assert torch.autograd.gradgradcheck(lambda *args: swiglu_group(*args, clamp_limit=2.5), leaves)


def test_without_a_weight_there_is_no_gradient_for_it():
    assert swiglu_group_backward(torch.ones(2, 1), torch.ones(2, 2))[1] is None


def test_only_the_row_counts_have_to_agree():
    inputs = sample()
    flat = {
        **inputs,
        "grad_output": inputs["grad_output"].view(6, 4),
        "y_origin": inputs["y_origin"].view(3, 2, 4),
    }
    assert all(map(torch.equal, swiglu_group_backward(**flat), swiglu_group_backward(**inputs)))


def test_the_limit_itself_has_no_gradient_and_the_gate_no_lower_bound():
    grad_x, _ = swiglu_group_backward(torch.ones(1, 3), torch.tensor([[2.0, 1, -3, 1, -2, 2]]), clamp_limit=2)
    assert (grad_x[0] != 0).tolist() == [False, True, True, True, False, False]


def test_infinite_gates():
    x = torch.tensor([[-math.inf, math.inf, 3, 3]])
    assert swiglu_group(x).tolist() == [[0, math.inf]]
    assert swiglu_group_backward(torch.ones(1, 2), x)[0].tolist() == [[0, 3, 0, math.inf]]


def test_nan_in_a_dead_row_stays_there():
    inputs = sample()
    for tensor in inputs.values():
        tensor[1] = math.nan
    counts = torch.tensor([3])
    y = swiglu_group(inputs["x"], inputs["weight"], counts)
    for result in y, *swiglu_group_backward(**inputs, group_index=counts):
        assert result[0].isfinite().all() and result[0].all() and not result[1].any()


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("weight", lambda weight: weight[:, :2], "weight has 4 elements, but x has 6 rows"),
        ("weight", lambda weight: weight.double(), "weight must be float32"),
        ("weight", lambda _: None, "together or not at all, got only y_origin"),
        ("y_origin", lambda _: None, "together or not at all, got only weight"),
        ("y_origin", lambda y: y[0], "y_origin has 3 rows, but x has 6"),
        ("y_origin", lambda y: y[..., 1:], "last size of y_origin must be 4"),
        ("y_origin", lambda y: y.half(), "y_origin must have the dtype of x"),
        ("grad_output", lambda grad: grad[0], "grad_output has 3 rows, but x has 6"),
        ("grad_output", lambda grad: grad[..., :2], "last size of grad_output must be 4"),
        ("grad_output", lambda grad: grad.half(), "grad_output must have the dtype of x"),
    ],
)
def test_bad_backward_arguments(name, change, message, device):
    inputs = sample(device=device)
    with pytest.raises(RuntimeError, match=message):
        swiglu_group_backward(**{**inputs, name: change(inputs[name])})


def test_forward_counts_weights_on_meta_tensors():
    with pytest.raises(RuntimeError, match="weight has 5 elements, but x has 6 rows"):
        swiglu_group(torch.empty(2, 3, 8, device="meta"), torch.empty(5, device="meta"))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_forward_mode_is_an_error_rather_than_a_zero():
    x = sample()["x"]
    with pytest.raises(RuntimeError, match="swiglu_group has no forward-mode derivative"):
        torch.func.jvp(swiglu_group, (x,), (torch.ones_like(x),))
    constant = torch.func.jvp(lambda scale: scale * swiglu_group(x), (torch.ones(()),), (torch.ones(()),))
    assert torch.equal(constant[1], swiglu_group(x))
