import pytest
import torch

import torchvision_npu
from torchvision_npu.ops import _chunks, deformable_aggregation
from torchvision_npu.testing import OperatorCase, check_operator
from torchvision_npu.testing import operator_references as references

backward = torch.ops.torchvision_npu.deformable_aggregation_backward


def sample(dtype=torch.float32, channels=16):
    """Six cameras and four scales."""
    generator = torch.Generator().manual_seed(0)
    shapes = torch.tensor([[16, 44], [8, 22], [4, 11], [2, 5]]).repeat(6, 1, 1)
    areas = shapes.prod(2)
    return {
        "mc_ms_feat": torch.randn(2, int(areas.sum()), channels, generator=generator).to(dtype),
        "spatial_shape": shapes.int(),
        "scale_start_index": areas.flatten().cumsum(0).view(6, 4) - areas,
        "sampling_location": (1.4 * torch.rand(2, 10, 13, 6, 2, generator=generator) - 0.2).to(dtype),
        "weights": torch.rand(2, 10, 13, 6, 4, 8, generator=generator).to(dtype) / 10,
    }


@pytest.mark.parametrize("chunk", [_chunks.ON_HOST, 20_000])
def test_many_cameras_and_scales(chunk, monkeypatch):
    monkeypatch.setattr(_chunks, "ON_HOST", chunk)
    case = OperatorCase(
        "deformable_aggregation",
        deformable_aggregation,
        references.deformable_aggregation,
        lambda dtype: [sample(dtype, channels=64)],
        dtypes=[torch.float32, torch.float64],
        modes=["eager"],
        tolerances={("eager", torch.float32): 2**-11},
    )
    with torchvision_npu.profile() as profile:
        check_operator(case)
    assert profile.calls(engine="torch") == profile.calls() == 4


def test_locations_are_x_then_y_and_the_border_is_excluded():
    features = torch.arange(8.0).view(1, 8, 1)
    locations = torch.tensor([[0.875, 0.25], [0.125, 0.75], [0, 0.5], [0.5, 1]]).view(1, 4, 1, 1, 2)
    maps = torch.tensor([[[2.0, 4]]]), torch.zeros(1, 1)  # cast to integers, as DrivingSDK does
    output = deformable_aggregation(features, *maps, locations, torch.ones(1, 4, 1, 1, 1, 1))
    assert output.flatten().tolist() == [3, 4, 0, 0]


def test_no_visible_point_gives_zeros():
    inputs = sample()
    inputs["sampling_location"] += 2
    output = deformable_aggregation(**inputs)
    assert output.shape == (2, 10, 16)
    assert not any(each.any() for each in (output, *backward(torch.ones_like(output), *inputs.values())))


def test_autocast_changes_nothing_and_dtypes_may_be_mixed():
    inputs = sample()
    inputs["mc_ms_feat"] = inputs["mc_ms_feat"].bfloat16().requires_grad_()
    inputs["weights"].requires_grad_()
    expected = deformable_aggregation(**inputs)
    with torch.autocast("cpu"):
        output = deformable_aggregation(**inputs)
        output.sum().backward()
    assert torch.equal(output, expected)
    assert (output.dtype, inputs["weights"].grad.dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("name", ["grad_output", *sample()])
def test_backward_names_a_bad_argument(name, device):
    inputs = {
        key: value.to(device) for key, value in {"grad_output": torch.ones(2, 10, 16), **sample()}.items()
    }
    shapes = [inputs[key].shape for key in ("mc_ms_feat", "sampling_location", "weights")]
    assert [grad.shape for grad in backward(**inputs)] == shapes
    with pytest.raises(RuntimeError, match=f"backward: {name} must not be empty"):
        backward(**{**inputs, name: inputs[name][:0]})
    with pytest.raises(RuntimeError, match=f"backward: {name} must have shape"):
        backward(**{**inputs, name: inputs[name][0]})


def test_backward_refuses_a_map_that_overruns():
    inputs = sample()
    inputs["scale_start_index"] += 1
    with pytest.raises(RuntimeError, match="scale_start_index put a 2x5 map"):
        backward(torch.ones(2, 10, 16), **inputs)


def test_a_second_derivative_is_an_error():
    inputs = sample()
    weights = inputs["weights"].requires_grad_()
    (grad,) = torch.autograd.grad(deformable_aggregation(**inputs).sum(), weights, create_graph=True)
    with pytest.raises(RuntimeError, match="first derivatives only"):
        grad.sum().backward()
