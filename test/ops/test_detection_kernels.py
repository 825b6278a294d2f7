"""The portable kernels, called directly on the CPU, against torchvision's CPU kernels."""

import random

import pytest
import torch

import torchvision_npu
from torchvision_npu.ops import _chunks, _nms
from torchvision_npu.ops._detection import PORTABLE

TOLERANCE = {torch.float32: 2e-5, torch.float64: 1e-12}


@pytest.fixture(params=["whole", "in tiny chunks"])
def rng(request, monkeypatch):
    if request.param != "whole":
        monkeypatch.setattr(_chunks, "ON_HOST", 300)
        monkeypatch.setattr(_nms, "BLOCK", 37)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(len(request.param))
        yield random.Random(request.param)


def assert_same(name, *args):
    tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
    before = [tensor.clone() for tensor in tensors]
    actual, expected = PORTABLE[name](*args), getattr(torch.ops.torchvision, name)(*args)
    bound = TOLERANCE[args[0].dtype]
    torch.testing.assert_close(actual, expected, rtol=bound, atol=bound, equal_nan=True)
    torch.testing.assert_close(tensors, before, rtol=0, atol=0, equal_nan=True)
    return expected


def random_regions(rng, channels):
    dtype = rng.choice(list(TOLERANCE))
    count, height, width = rng.randint(1, 3), rng.randint(1, 20), rng.randint(1, 20)
    scale, boxes = rng.choice([1.0, 0.5, 0.25, 0.3]), rng.choice([0, 1, 9])
    corner = torch.rand(boxes, 2) * 30 - 8
    extent = (torch.rand(boxes, 2) - 0.1) * rng.choice([1, 10, 30, 150])  # some are inverted
    corners = torch.cat([corner, corner + extent], 1)
    if rng.random() < 0.5:  # on the ties of rounding and the edges of pixels
        corners = (corners * 2).round() / 2
    rois = torch.cat([torch.randint(count, (boxes, 1)), corners / scale], 1)
    features = torch.randn(count, channels, height, width, dtype=dtype)
    return features.contiguous(memory_format=torch.channels_last), rois.to(dtype), scale


@pytest.mark.parametrize("name", ["roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool"])
def test_random_regions(name, rng):
    for _ in range(80):
        bins = rng.randint(1, 4), rng.randint(1, 4)
        features, rois, scale = random_regions(rng, 2 * bins[0] * bins[1] if "ps" in name else 3)
        if name == "roi_pool":
            features = features.round()  # ties
        ratio = [rng.choice([-1, 0, 1, 2, 5])] if "align" in name else []
        if name == "roi_align":
            options = *ratio, rng.random() < 0.5
            if ratio[0] <= 0 and options[1]:  # torchvision fails to allocate a negative count of samples
                rois = rois[(rois[:, 3] < rois[:, 1]) == (rois[:, 4] < rois[:, 2])]
            grad = torch.randn_like(assert_same(name, features, rois, scale, *bins, *options))
            assert_same("_roi_align_backward", grad, rois, scale, *bins, *features.shape, *options)
        else:
            output, saved = assert_same(name, features, rois, scale, *bins, *ratio)
            grad = torch.randn_like(output)
            assert_same(f"_{name}_backward", grad, rois, saved, scale, *bins, *ratio, *features.shape)


def test_roi_pool_passes_over_nan_and_minus_infinity():
    nan, inf = float("nan"), float("inf")
    features = torch.tensor([[nan, 1, -inf, -inf], [2, nan, -inf, nan], [inf, inf, 0, 0], [0, 0, 0, 0]])
    output, _ = assert_same("roi_pool", features[None, None], torch.tensor([[0.0, 0, 0, 3, 3]]), 1.0, 2, 2)
    assert output[0, 0, 0, 0] == 2


def test_a_box_far_larger_than_the_map_costs_only_the_map():
    rois = torch.tensor([[0, -1e5, -1e5, 1e5, 1e5]], dtype=torch.float64)
    output = PORTABLE["roi_align"](torch.ones(1, 1, 8, 8, dtype=torch.float64), rois, 1.0, 1, 1, -1, False)
    assert output.item() == pytest.approx(9 * 9 / 2e5**2)  # samples at -0.5, 0.5... 7.5


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -1e30])
def test_a_wild_box_spoils_no_other(value):
    features = torch.arange(64.0).view(1, 4, 4, 4)
    rois = torch.tensor([[0, 0, 0, 3, 3], [0, value, 0, 2, value]])
    for name, options in (
        ("roi_align", (-1, True)),
        ("roi_pool", ()),
        ("ps_roi_align", (2,)),
        ("ps_roi_pool", ()),
    ):
        actual = PORTABLE[name](features, rois, 1.0, 2, 2, *options)
        expected = getattr(torch.ops.torchvision, name)(features, rois[:1], 1.0, 2, 2, *options)
        if name != "roi_align":
            actual, expected = actual[0], expected[0]
        torch.testing.assert_close(actual[:1], expected)


def test_random_convolutions(rng):
    for _ in range(40):
        dtype, count, use_mask = rng.choice(list(TOLERANCE)), rng.choice([0, 1, 2, 3]), rng.random() < 0.5
        groups, offset_groups = rng.choice([1, 2, 3]), rng.choice([1, 2, 3])
        kernel, stride, dilation, size, padding = (
            [rng.randint(*limits) for _ in "yx"] for limits in [(1, 3), (1, 2), (1, 2), (5, 8), (0, 2)]
        )
        out = [
            (n + 2 * p - d * (k - 1) - 1) // s + 1
            for n, p, d, k, s in zip(size, padding, dilation, kernel, stride)
        ]
        points = offset_groups * kernel[0] * kernel[1]
        offset = 2 * torch.randn(count, 2 * points, *out)
        tensors = (
            torch.randn(count, 6, *size),
            torch.randn(2 * groups, 6 // groups, *kernel),
            offset.round() if rng.random() < 0.4 else offset,  # a new layer's offsets are whole numbers
            torch.rand(count, points, *out) if use_mask else torch.zeros(count, 1),
            torch.randn(2 * groups),
        )
        args = (
            *(each.to(dtype) for each in tensors),
            *stride,
            *padding,
            *dilation,
            groups,
            offset_groups,
            use_mask,
        )
        assert_same("_deform_conv2d_backward", torch.randn_like(assert_same("deform_conv2d", *args)), *args)


def test_random_suppression(rng):
    with torchvision_npu.profile() as profile:
        for _ in range(60):
            count, dtype = rng.choice([0, 1, 2, 50, 200]), rng.choice(list(TOLERANCE))
            corner = torch.randint(12, (count, 2))  # whole numbers put ratios exactly on the threshold
            boxes = torch.cat([corner, corner + torch.randint(-1, 9, (count, 2))], 1).to(dtype)
            scores = torch.randint(-4, 4, (count,)).to(dtype)
            if count and rng.random() < 0.3:
                scores[-1] = boxes[0, 1] = float("nan")
            assert_same("nms", boxes, scores, rng.choice([-0.5, 0.0, 0.1, 0.2, 0.3, 1 / 3, 0.5, 0.7, 1.0]))
    assert profile.calls("nms", "stock") == 0


def test_a_long_chain_is_finished_on_the_host(rng):
    left = torch.arange(100.0)
    boxes = torch.stack([left, 0 * left, left + 2, 0 * left + 1], 1)
    with torchvision_npu.profile() as profile:
        assert assert_same("nms", boxes, -left, 0.3).tolist() == list(range(0, 100, 2))
    (row,) = profile.rows
    assert row.engine == "stock"
    assert row.reason == f"a chain of overlaps in one block outlasts {_nms.ROUNDS} rounds"


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_a_sample_outside_the_map_is_not_spoilt_by_its_edge(value):
    image = torch.rand(1, 1, 4, 4)
    image[..., -1, -1] = value
    box = torch.tensor([[0.0, 9, 9, 12, 12]])
    assert_same("roi_align", image, box, 1.0, 2, 2, 2, False)
    far, ones = torch.full((1, 2, 4, 4), 9.0), torch.ones(1, 1, 4, 4)
    weight, bias = torch.ones(1, 1, 1, 1), torch.zeros(1)
    assert_same("deform_conv2d", image, weight, far, ones, bias, 1, 1, 0, 0, 1, 1, 1, 1, True)
