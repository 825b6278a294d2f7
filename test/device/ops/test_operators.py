"""The operators on an NPU. The simulated one also denies them float64 and the CPU fallback."""

import copy
import sys
import warnings
from contextlib import nullcontext
from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch
import torchvision
from device.npu import simulated, simulator, torch_npu
from support import python
from torchvision import ops

import torchvision_npu
from torchvision_npu.engines.dvpp import native_ops, runtime
from torchvision_npu.ops import _routes
from torchvision_npu.testing import check_operator
from torchvision_npu.testing.operator_catalogue import DETECTION, FUSED
from torchvision_npu.testing.operator_report import operator_outcomes

pytestmark = pytest.mark.filterwarnings("ignore:.*create_unbacked_symint:FutureWarning")

CASES = {case.name: case for case in DETECTION + FUSED}
NATIVE = ["roi_align", "deform_conv2d", *["deformable_aggregation"] * bool(find_spec("mx_driving"))]
LAST_DEVICE = f"npu:{torch.npu.device_count() - 1}"
refuse_float64 = simulator.refuse_float64 if simulator else nullcontext


@pytest.fixture(autouse=True)
def profile(monkeypatch):
    monkeypatch.setattr(torch.npu.conv, "allow_hf32", False)  # the bounds here are float32's
    _routes.disagreement.cache_clear()
    no_fallback = simulator.deny("torchvision") if simulator else nullcontext()
    with torch.random.fork_rng([]), no_fallback, torchvision_npu.profile() as result:
        torch.default_generator.manual_seed(0)
        yield result
    _routes.disagreement.cache_clear()


@pytest.fixture
def without_native_kernels(monkeypatch):
    monkeypatch.setenv("TORCHVISION_NPU_OPERATORS", "torch")


def routes(profile):
    return {(row.operation, row.engine) for row in profile.rows}


def both_ways(name, route):
    return {(name, route)} if name == "nms" else {(name, route), (f"{name}_backward", route)}


def first_sample(name, dtype=torch.float32):
    """One that Ascend's kernel takes, if there is one."""
    return list(CASES[name].samples(dtype))[-1 if name == "deform_conv2d" else 0]


def check_eagerly(name, *samples):
    case = replace(CASES[name], modes=["eager"], dtypes=[torch.float32], bad_inputs=None)
    check_operator(replace(case, samples=lambda _: samples) if samples else case, "npu")


def on_device(sample):
    return {name: value.npu() if torch.is_tensor(value) else value for name, value in sample.items()}


@pytest.mark.parametrize("name", CASES)
def test_every_mode(name, profile):
    with refuse_float64():
        check_operator(
            replace(CASES[name], modes=["eager", "decomposed", "compiled", "opcheck"]), LAST_DEVICE
        )
    check_operator(replace(CASES[name], modes=["gradcheck"]), LAST_DEVICE)
    assert routes(profile) == both_ways(name, "torch") | (
        both_ways(name, "ascend") if name in NATIVE else set()
    )


@pytest.mark.parametrize("name", NATIVE)
def test_without_a_native_kernel(name, profile, monkeypatch):
    monkeypatch.setattr(torch.ops, "npu", object())
    monkeypatch.setitem(sys.modules, "mx_driving.ops.npu_deformable_aggregation", None)
    monkeypatch.setattr(native_ops, "driving_sdk", native_ops.driving_sdk.__wrapped__)
    with refuse_float64():
        check_operator(replace(CASES[name], modes=["eager"]), "npu")
    assert routes(profile) == both_ways(name, "torch")
    assert all("has no npu_" in row.reason or "cannot be imported" in row.reason for row in profile.rows)


@simulated
def test_gradcheck_moves_to_the_cpu_where_there_is_no_float64(profile):
    with refuse_float64():
        simulator.reset()
        check_operator(replace(CASES["swiglu_group"], modes=["gradcheck"]), "npu")
    assert routes(profile) == both_ways("swiglu_group", "torch")
    assert not simulator.counters().downloads.copies


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("ratio", [-1, 0, 3])
def test_native_roi_align(ratio, aligned, profile):
    sample = {**first_sample("roi_align"), "sampling_ratio": ratio, "aligned": aligned}
    check_eagerly("roi_align", sample)
    assert routes(profile) == both_ways("roi_align", "ascend")
    assert torch_npu.get_npu_format(ops.roi_align(**on_device(sample))) == 0


def test_boxes_outside_the_map_are_declined_per_call(profile):
    inside = first_sample("roi_align")
    check_eagerly("roi_align", {**inside, "spatial_scale": 1.0}, inside)
    assert {row[1:4] for row in profile.rows if row.operation == "roi_align"} == {
        ("torch", "npu_roi_align is defined only for boxes inside the map", 1),
        ("ascend", "", 1),
    }


def test_a_native_kernel_with_another_meaning_is_not_used(profile, monkeypatch):
    monkeypatch.setattr(native_ops, "_sampling", lambda ratio, aligned: (max(ratio, 0), 0))
    sample = first_sample("roi_align")
    check_eagerly("roi_align", {**sample, "aligned": True}, sample)
    assert {row[1:4] for row in profile.rows} == {
        ("torch", "Ascend's kernel gave other values in its trial", 1),
        ("ascend", "", 1),
    }


@simulated
@pytest.mark.parametrize("late", [True, False])
@pytest.mark.parametrize("name", ["roi_align", "deform_conv2d"])
def test_a_failed_trial_raises_since_later_work_would_be_dropped(name, late, profile):
    sample, kernel = on_device(first_sample(name)), "npu_" + name.replace("deform", "deformable")
    expected = f"task queue error: {kernel}.*trial .* {name}.*TORCHVISION_NPU_OPERATORS=torch"
    with simulator.late(late), simulator.inject(kernel, "queue"), pytest.raises(RuntimeError, match=expected):
        CASES[name].function(**sample)
    assert not profile.rows


def test_ascends_kernels_can_be_switched_off(profile, monkeypatch, without_native_kernels):
    check_eagerly("roi_align", first_sample("roi_align"))
    assert {row[1:3] for row in profile.rows} == {("torch", "TORCHVISION_NPU_OPERATORS is torch")}
    monkeypatch.setenv("TORCHVISION_NPU_OPERATORS", "off")
    with pytest.raises(ValueError, match="'off'; it must be one of auto, torch"):
        ops.roi_align(**on_device(first_sample("roi_align")))


@pytest.mark.parametrize(
    ("channels", "offset_groups", "reason"),
    [(104, 1, ""), (96, 1, "fewer than 104"), (108, 1, "a multiple of 8"), (128, 2, "one offset group")],
)
def test_deformable_convolution_keeps_off_the_ai_cpu(channels, offset_groups, reason, profile):
    sample = {"input": torch.rand(1, channels, 3, 3), "offset": torch.rand(1, 8 * offset_groups, 2, 2)}
    if simulator:
        simulator.reset()
    check_eagerly("deform_conv2d", {**sample, "weight": torch.rand(2, channels, 2, 2) / channels})
    assert routes(profile) == both_ways("deform_conv2d", "torch" if reason else "ascend")
    assert all(reason in row.reason for row in profile.rows)
    assert not simulator or not simulator.counters().ai_cpu


@pytest.mark.parametrize("hf32", [True, False])
def test_the_convolutions_trial_allows_hf32_but_not_another_meaning(hf32, profile, monkeypatch):
    monkeypatch.setattr(torch.npu.conv, "allow_hf32", hf32)
    sample = on_device(first_sample("deform_conv2d"))
    sample["input"].requires_grad_()
    ops.deform_conv2d(**sample).sum().backward()
    assert routes(profile) == both_ways("deform_conv2d", "ascend")

    def displaced(conv, input, weight, offset, *rest):
        return convolve(conv, input, weight, offset + 0.05, *rest)

    convolve = native_ops._convolve
    monkeypatch.setattr(native_ops, "_convolve", displaced)
    _routes.disagreement.cache_clear()
    ops.deform_conv2d(**sample).sum().backward()
    assert sum("other values" in row.reason for row in profile.rows) == 2


@simulated
@pytest.mark.parametrize(("first", "second", "route"), [("ops", "npu", "ascend"), ("npu", "ops", "torch")])
def test_driving_sdk_is_imported_before_the_npu_opens_or_not_at_all(first, second, route, tmp_path):
    lines = {"ops": "torchvision_npu.ops", "npu": "torch.ones(1).npu()"}
    script = f"""
        import torch, torch_npu, torchvision_npu
        {lines[first]}
        {lines[second]}
        with torchvision_npu.profile() as seen:
            inputs = [tensor.npu() for tensor in torchvision_npu.ops._aggregation._trial()]
            torchvision_npu.ops.deformable_aggregation(*inputs)
        print(*seen.rows[0][1:3])
    """
    printed = python(script).stdout
    assert printed.startswith(route)
    assert ("import mx_driving first" in printed) == (route == "torch")


@simulated
def test_jit_compile_is_warned_of_once():
    sample = on_device(first_sample("nms"))
    runtime.warn_if_compiling.cache_clear()
    torch.npu.set_compile_mode(jit_compile=True)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            ops.nms(**sample), ops.nms(**sample)
    finally:
        torch.npu.set_compile_mode(jit_compile=False)
    assert ["set_compile_mode(jit_compile=False)" in str(each.message) for each in caught] == [True]


def test_a_kernel_of_over_2048_points_is_declined(profile):
    sample = {"input": torch.rand(1, 1, 46, 46), "offset": torch.rand(1, 4232, 1, 1)}
    check_eagerly("deform_conv2d", {**sample, "weight": torch.rand(1, 1, 46, 46)})
    assert {row[1:3] for row in profile.rows} == {
        ("torch", "npu_deformable_conv2d takes at most 2048 kernel points")
    }


@pytest.mark.skipif("deformable_aggregation" not in NATIVE, reason="needs DrivingSDK")
@pytest.mark.parametrize(
    ("sizes", "limit"),
    [
        ({"B": 129}, "batches of at most 128"),
        ({"C": 320}, "at most 256 channels"),
        ({"G": 4}, "8 groups"),
        ({"C": 32}, "a multiple of 8 channels per group"),
        ({"K": 7}, "at most 6 cameras"),
        ({"S": 5}, "at most 4 scales"),
        ({"A": 2049}, "at most 2048 anchors and 2048 points"),
        ({"P": 2049}, "at most 2048 anchors and 2048 points"),
    ],
)
def test_driving_sdk_limits(sizes, limit, profile):
    B, A, P, K, S, G, C = {**dict.fromkeys("BAPKS", 1), "G": 8, "C": 64, **sizes}.values()
    tensors = (
        torch.rand(B, 4, C),
        torch.full((K, S, 2), 2),
        torch.zeros(K, S, dtype=torch.int64),
        torch.rand(B, A, P, K, 2),
        torch.rand(B, A, P, K, S, G) / (A * P),
    )
    expected = CASES["deformable_aggregation"].reference(*tensors)
    actual = torchvision_npu.ops.deformable_aggregation(*(tensor.npu() for tensor in tensors))
    torch.testing.assert_close(actual.cpu(), expected)
    assert [row[1:3] for row in profile.rows] == [("torch", f"DrivingSDK takes {limit}")]


@pytest.mark.skipif("deformable_aggregation" not in NATIVE, reason="needs DrivingSDK")
def test_driving_sdk_is_not_shown_nan_or_the_border(profile):
    sample = first_sample("deformable_aggregation")
    sample["sampling_location"][0, 0, :, 0] = torch.tensor(
        [[0, 0.5], [0.5, 1], [torch.nan, 0.5], [0.5, torch.inf]]
    )
    check_eagerly("deformable_aggregation", sample)
    assert routes(profile) == both_ways("deformable_aggregation", "ascend")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", [case.name for case in DETECTION])
def test_autocast_takes_mixed_dtypes(name, dtype, profile):
    sample, first = first_sample(name), "boxes" if name == "nms" else "input"
    sample[first] = sample[first].to(dtype).float().requires_grad_()
    expected = CASES[name].function(**sample)
    narrow = sample[first].detach().to("npu", dtype).requires_grad_()
    with torch.autocast("npu", dtype):
        actual = CASES[name].function(**{**on_device(sample), first: narrow})
        if name != "nms":
            actual.sum().backward()  # a gradient whose strides are all 0
    torch.testing.assert_close(actual.cpu(), expected if name == "nms" else expected.to(dtype))
    if name != "nms":
        expected.sum().backward()
        torch.testing.assert_close(narrow.grad.cpu(), sample[first].grad.to(dtype))
    assert routes(profile) == both_ways(name, "ascend" if name in NATIVE else "torch")


@pytest.mark.parametrize("scripted", [False, True])
@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("roi_align", lambda: ops.RoIAlign((2, 3), 0.5, -1, True)),
        ("roi_pool", lambda: ops.RoIPool((2, 3), 0.5)),
        ("ps_roi_align", lambda: ops.PSRoIAlign(2, 0.5, 2)),
        ("ps_roi_pool", lambda: ops.PSRoIPool(2, 0.5)),
        ("deform_conv2d", lambda: ops.DeformConv2d(104, 6, (3, 2), (2, 1), (1, 0), (1, 2), groups=2)),
    ],
)
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_module_forms(name, make, scripted, profile):
    sample, module = first_sample(name), make()
    inputs = [sample[key] for key in ("input", "boxes", "offset", "mask") if key in sample]
    moved = copy.deepcopy(module).npu()
    with torch.inference_mode():
        actual = (torch.jit.script(moved) if scripted else moved)(*(tensor.npu() for tensor in inputs))
        torch.testing.assert_close(actual.cpu(), module(*inputs))
    assert routes(profile) == {(name, "ascend" if name in NATIVE else "torch")}


def test_known_answers(profile):
    boxes = torch.tensor([[0.0, 0, 10, 10], [1, 1, 11, 11], [20, 20, 30, 30]], device=LAST_DEVICE)
    scores = torch.tensor([-0.1, -0.2, -0.3], device=LAST_DEVICE)
    for count, expected in (3, [0, 2]), (1, [0]), (0, []):
        kept = ops.nms(boxes[:count], scores[:count], 0.5)
        assert (kept.tolist(), kept.dtype, kept.device) == (expected, torch.int64, boxes.device)
    assert ops.batched_nms(boxes, scores, torch.tensor([0, 1, 0], device=LAST_DEVICE), 0.5).tolist() == [
        0,
        1,
        2,
    ]

    image = torch.arange(16.0, device="npu").view(1, 1, 4, 4)
    box = torch.tensor([[0.0, 1, 1, 3, 3]], device="npu")
    assert [ops.roi_align(image, box, 1, 1.0, 2, aligned).item() for aligned in (False, True)] == [10, 7.5]
    halves = torch.tensor([[0.0, 0, 2, 10]], device="npu")  # 0.5 and 2.5 round to 1 and 3
    assert ops.roi_pool(image, [halves], 1, 0.25).item() == 13
    assert halves.tolist() == [[0, 0, 2, 10]]
    assert routes(profile) == {("nms", "torch"), ("roi_align", "ascend"), ("roi_pool", "torch")}


@pytest.mark.parametrize("name", ["roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool"])
def test_bad_boxes(name):
    sample = on_device(first_sample(name))
    with pytest.raises(RuntimeError, match="rois is on cpu, but input is on npu:0"):
        CASES[name].function(**{**sample, "boxes": sample["boxes"].cpu()})
    with pytest.raises(RuntimeError, match="batch index outside the 1 images"):
        CASES[name].function(**{**sample, "input": sample["input"][:1]})


@simulated
def test_native_roi_align_waits_once_each_way(profile):
    sample = on_device(first_sample("roi_align"))
    sample["input"].requires_grad_()
    for _ in "the trials", "the count":
        simulator.reset()
        ops.roi_align(**sample).sum().backward()
    assert routes(profile) == both_ways("roi_align", "ascend")
    # The stand-in kernel itself makes two downloads and one upload.
    assert simulator.counters().synchronizations == {"copy": 2 * (1 + 3)}


@simulated
@pytest.mark.parametrize("name", ["nms", "roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool"])
def test_the_host_does_not_wait_per_box(name, without_native_kernels):
    def waits(copies):
        sample = first_sample(name)
        sample.update(
            {key: torch.cat([sample[key]] * copies) for key in ("boxes", "scores") if key in sample}
        )
        sample = on_device(sample)
        simulator.reset()
        CASES[name].function(**sample)
        return simulator.counters().synchronizations

    assert waits(10) == waits(1)


@simulated
def test_unpatch_gives_the_operators_back_to_the_fallback(profile):
    sample = on_device(first_sample("nms"))
    torchvision_npu.unpatch()
    try:
        with pytest.raises(RuntimeError, match="CPU fallback is denied"):
            ops.nms(**sample)
    finally:
        torchvision_npu.patch()
    ops.nms(**sample)
    assert profile.calls("nms", "torch") == 1


def test_outcomes(monkeypatch):
    monkeypatch.setattr(torch.npu.conv, "allow_hf32", True)
    outcomes = list(operator_outcomes("npu"))
    assert all(
        outcome.passed and (not outcome.note or "cannot be imported" in outcome.note) for outcome in outcomes
    )
    assert {each.name: each.route for each in outcomes} == {
        name: "ascend" if name in NATIVE else "torch" for name in CASES
    }


@pytest.mark.parametrize("route", ["ascend", "torch"])
def test_faster_rcnn_trains_and_detects_as_on_the_cpu(route, profile, request, monkeypatch):
    if route == "torch":
        request.getfixturevalue("without_native_kernels")
    # The two devices have different generators, and training samples its proposals at random.
    monkeypatch.setattr(torch, "randperm", lambda count, device: torch.arange(count, device=device))
    original = torchvision.models.detection.fasterrcnn_mobilenet_v3_large_320_fpn(
        weights_backbone=None,
        num_classes=3,
        min_size=96,
        max_size=128,
        box_batch_size_per_image=16,
        box_detections_per_img=10,
    )
    pictures = torch.rand(2, 3, 96, 128)
    target = {"boxes": torch.tensor([[8.0, 10, 60, 70], [50, 30, 120, 90]]), "labels": torch.tensor([1, 2])}

    def run(device):
        model, images = copy.deepcopy(original).to(device), list(pictures.to(device))
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1.0  # otherwise an untrained network's features vanish in inference
        losses = model(images, [{key: value.to(device) for key, value in target.items()}] * 2)
        sum(losses.values()).backward()
        torch.optim.SGD(model.parameters(), lr=1e-3).step()
        with torch.no_grad():
            detections = model.eval()(images)
        return losses, {name: each.grad for name, each in model.named_parameters()}, detections

    expected = run("cpu")
    with refuse_float64():
        actual = run("npu")
    assert all(len(found["boxes"]) > 1 for found in expected[2])
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, check_device=False)
    # No box is large enough for the second level of the pyramid.
    rows = [row for row in profile.rows if "takes no empty tensor" not in row.reason]
    assert {row[:2] for row in rows} == {("nms", "torch"), *both_ways("roi_align", route)}


@simulated
def test_deformable_convolution_never_waits(profile, without_native_kernels):
    sample = on_device(first_sample("deform_conv2d"))
    sample["input"].requires_grad_()
    simulator.reset()
    ops.deform_conv2d(**sample).sum().backward()
    assert not simulator.counters().synchronizations
    assert routes(profile) == both_ways("deform_conv2d", "torch")


@pytest.mark.parametrize("autocast", [False, True])
def test_the_compiler_stays_out_of_a_kernel_after_a_graph_break(autocast, profile):
    def backend(graph, inputs):
        traced.extend(str(node.target) for node in graph.graph.nodes if node.op.startswith("call"))
        return graph

    def suppress(boxes, scores):
        return torch.ops.torchvision.nms(boxes, scores, 0.4)

    traced, sample = [], first_sample("nms")
    tensors = sample["boxes"], sample["scores"]
    torch.compiler.reset()
    try:
        with torch.autocast("npu", enabled=autocast):
            actual = torch.compile(suppress, backend=backend)(*(tensor.npu() for tensor in tensors))
    finally:
        torch.compiler.reset()
    assert torch.equal(actual.cpu(), suppress(*tensors))
    assert all("nms" in target for target in traced)
    assert profile.calls("nms", "torch") == profile.calls() == 1
