"""Functionals and transform classes on NPU tensors: the values, and which engine gave them."""

import pytest
import torch
import torchvision
from device.npu import assert_close, pixels, routes, simulated, simulator
from support import LEAVES_IMAGE, assert_declined
from torchvision import transforms, tv_tensors
from torchvision.transforms import InterpolationMode, v2
from torchvision.transforms import functional as F1
from torchvision.transforms.v2 import functional as F2

from torchvision_npu import profile
from torchvision_npu.engines import Declined, cuda, selection, stock
from torchvision_npu.engines.dvpp import cann, planning
from torchvision_npu.engines.dvpp.table import FLOAT_ROUNDING
from torchvision_npu.records.steps import HorizontalFlip, Resize, Step
from torchvision_npu.testing.parity_cases import CASES

pytestmark = pytest.mark.usefixtures("dvpp")

both_apis = pytest.mark.parametrize("F", [F1, F2], ids=["v1", "v2"])
MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.3, 0.25]
BILINEAR = InterpolationMode.BILINEAR
NEED_COLOUR = ("AdjustSaturation", "AdjustHue", "RgbToGrayscale")
NO_BOUND = "no bound is known for DVPP's result"
ONLY_FAST = {  # why stock code runs these cases at the default precision
    **dict.fromkeys(
        ("pad reflect", "pad symmetric"), "reflect or symmetric padding, which is untested on DVPP"
    ),
    "resize down": "shrinking with antialiasing, which DVPP lacks",
    **dict.fromkeys(
        ("adjust_contrast above 1", "adjust_saturation above 1"),
        "a factor above 1, which magnifies DVPP's rounding",
    ),
    **dict.fromkeys(
        ("adjust_sharpness", "equalize", "affine", "rotate", "rotate, expanding", "perspective"), NO_BOUND
    ),
}


def run_both(call, image, bound, declines=()):
    """All of it runs on DVPP or, for the reason in `declines`, as stock code."""
    torch.manual_seed(0)
    expected = stock.call(call, image)
    state = torch.get_rng_state()
    on_device = image.npu().as_subclass(type(image))
    torch.manual_seed(0)
    with profile() as seen:
        actual = call(on_device)
    assert torch.equal(torch.get_rng_state(), state)
    assert routes(seen) == {"stock" if declines else "dvpp"}, str(seen)
    assert_declined(seen, declines)
    assert type(actual) is type(expected)
    for pair in zip(actual, expected) if isinstance(actual, tuple) else [(actual, expected)]:
        assert type(pair[0]) is type(pair[1])
        assert_close(*pair, bound)
    assert torch.equal(on_device.cpu(), image)


@both_apis
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_every_case_in_every_form(case, F):
    for dtype in (torch.uint8, torch.float32)[: 1 + case.takes_float]:
        for leading in (), (1,), (3,):
            for channels in 3, 1:
                declines = ONLY_FAST[case.name] if case.only_fast else ()
                if channels == 1 and case.operator in NEED_COLOUR:
                    declines = "a gray image"
                elif "bicubic" in case.name and F is F2 and dtype == torch.uint8:
                    declines = "v2's bicubic on uint8, which on the CPU clips between its passes"
                image = pixels(*leading, channels=channels, dtype=dtype)
                bound = case.bound if dtype == torch.uint8 else case.float_bound
                run_both(lambda x: case.call(F, x), image, bound, declines)


@simulated
@both_apis
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_fast_launches_the_operator_once_per_image(case, F, fast):
    image = pixels(2)
    actual = case.call(F, image.npu())
    launches = simulator.counters().launches
    if case.name == "resized_crop":
        assert launches == ({"CropAndResize": 2} if F is F2 else {"Crop": 2, "Resize": 2})
    else:
        assert launches == {case.operator: 2}
    # The simulator follows CANN's documents, so this shows the conventions, not the chip's accuracy.
    expected = (
        F.resize(image, [20, 27], antialias=False) if case.name == "resize down" else case.call(F, image)
    )
    assert_close(actual, expected, case.bound)


@simulated
@both_apis
def test_nearest_warps_take_a_colour_fill(F, fast):
    run_both(lambda x: F.affine(x, 0, [7, -4], 1, [0, 0], fill=[10, 20, 30]), pixels(), 0)


@both_apis
@pytest.mark.parametrize("leading", [(), (2,)])
def test_conversion_normalisation_and_erasing(F, leading):
    image, floats = pixels(*leading), pixels(*leading, dtype=torch.float32)
    run_both(
        lambda x: F.convert_image_dtype(x) if F is F1 else F.to_dtype(x, scale=True), image, FLOAT_ROUNDING
    )
    run_both(lambda x: F.normalize(x, MEAN, STD), floats, FLOAT_ROUNDING)
    run_both(lambda x: F.erase(x, 2, 3, 10, 20, torch.tensor([1.0, 2, 3]).view(3, 1, 1)), image, 0)


def test_normalize_in_place_changes_its_argument():
    floats = pixels(dtype=torch.float32)
    on_device = floats.npu()
    with profile() as seen:
        assert F1.normalize(on_device, MEAN, STD, inplace=True) is on_device
    assert routes(seen) == {"dvpp"}
    assert_close(on_device, F1.normalize(floats, MEAN, STD), FLOAT_ROUNDING)


def test_to_tensor_takes_the_loaders_shape():
    with profile() as seen:
        actual = transforms.ToTensor()(pixels(1).npu())
    assert routes(seen) == {"dvpp"}
    assert_close(actual, pixels(1) / 255, FLOAT_ROUNDING)


@both_apis
def test_a_crop_is_a_view_unless_dvpp_is_asked_for(F, monkeypatch):
    monkeypatch.delenv("TORCHVISION_NPU_ENGINE")
    image = pixels().npu()
    with profile() as seen:
        for crop in F.crop(image, 3, 5, 21, 33), F.center_crop(image, [20, 30]), *F.five_crop(image, [8, 8]):
            image.zero_()
            crop.fill_(1)
            assert image.cpu().sum() == crop.numel()
    assert routes(seen) == {"stock"}
    assert_declined(seen, {"crop": "torchvision's crop is a view, which costs nothing"})


def test_center_crop_of_a_batch():
    x = torch.randint(0, 256, (4, 3, 480, 960), dtype=torch.uint8)
    run_both(lambda x: torchvision.transforms.functional.center_crop(x, (100, 200)), x, 0)


CLASSES = [
    ("CenterCrop", (20,), 0),
    ("RandomCrop", (40, 3), 0),
    ("FiveCrop", (20,), 0),
    ("TenCrop", ((20, 30),), 0),
    ("TenCrop", (20, True), 0),
    ("Pad", (3,), 0),
    ("RandomHorizontalFlip", (1,), 0),
    ("RandomVerticalFlip", (1,), 0),
    ("Resize", (70, BILINEAR, None, True), 2),
    ("RandomResizedCrop", (80, (0.3, 1), (0.75, 1.3), BILINEAR, True), 2),
    ("ColorJitter", (0.4,), 2),
    ("ColorJitter", (0, (0.5, 1)), 2),
    ("ColorJitter", (0, 0, (0.5, 1)), 2),
    ("ColorJitter", (0, 0, 0, 0.3), 2),
    ("GaussianBlur", (5,), 2),
    ("Grayscale", (3,), 1),
    ("RandomGrayscale", (1,), 1),
    ("RandomPosterize", (4, 1), 0),
    ("RandomSolarize", (100, 1), 0),
    ("RandomInvert", (1,), 0),
    ("RandomAutocontrast", (1,), 1),
    ("RandomErasing", (1,), 0),
]
FAST_CLASSES = [
    ("RandomAffine", (20, (0.1, 0.1), (0.8, 1.2), 5, BILINEAR)),
    ("RandomRotation", (30, BILINEAR)),
    ("RandomPerspective", (0.3, 1)),
    ("RandomEqualize", (1,)),
    ("RandomAdjustSharpness", (2, 1)),
]


@pytest.mark.parametrize("api", [transforms, v2], ids=["v1", "v2"])
@pytest.mark.parametrize(("name", "arguments", "bound"), CLASSES)
def test_transform_classes(api, name, arguments, bound):
    image = pixels() if api is transforms else tv_tensors.Image(pixels(2))
    run_both(getattr(api, name)(*arguments), image, bound)


@pytest.mark.parametrize("api", [transforms, v2], ids=["v1", "v2"])
@pytest.mark.parametrize(("name", "arguments"), FAST_CLASSES)
def test_transform_classes_without_a_bound_need_fast(api, name, arguments, monkeypatch):
    transform = getattr(api, name)(*arguments)
    run_both(transform, pixels(), 2, NO_BOUND)
    monkeypatch.setenv("TORCHVISION_NPU_PRECISION", "fast")
    with profile() as seen:
        assert transform(pixels().npu()).shape == pixels().shape
    assert routes(seen) == {"dvpp"}


def test_a_video_keeps_its_class_and_leading_dimensions():
    run_both(lambda x: F2.adjust_hue(x, 0.1), tv_tensors.Video(pixels(2, 3)), 2)


def test_shrinking_keeps_its_antialiasing():
    stripes = torch.zeros(3, 64, 64, dtype=torch.uint8)
    stripes[..., ::4] = 255
    assert F1.resize(stripes.npu(), [16, 16], antialias=True).cpu()[0, 8, 8] == 64


DECLINED = {
    "a size outside 6x4 to 4096x8192": (lambda F, x: F.hflip(x), pixels(size=(4, 4097))),
    "a size outside 6x4 to 32768x32768": (lambda F, x: F.crop(x, 0, 0, 3, 9), pixels()),
    "a dtype other than uint8 and float32": (lambda F, x: F.hflip(x), pixels(dtype=torch.float16)),
    "a channel count other than 1 and 3": (lambda F, x: F.vflip(x), pixels(channels=2)),
    "a batch of more than 4, which torch does whole where DVPP needs a launch per image": (
        lambda F, x: F.invert(x),
        pixels(5),
    ),
    "a float batch of more than 4, which torch does whole": (
        lambda F, x: F.hflip(x),
        pixels(5, dtype=torch.float32),
    ),
    LEAVES_IMAGE: (lambda F, x: F.crop(x, -2, 40, 20, 40), pixels()),
    "padding of 2048 or more": (lambda F, x: F.pad(x, [2048, 0]), pixels()),
    "negative padding": (lambda F, x: F.pad(x, [-2, 1]), pixels()),
    "a fill that is not a level of the image": (
        lambda F, x: F.pad(x, [2], fill=2),
        pixels(dtype=torch.float32),
    ),
    "an output wider than 4096 from an input of 128x16 or less": (
        lambda F, x: F.resize(x, [53, 4100], antialias=False),
        pixels(),
    ),
    "an interpolation other than nearest, bilinear and bicubic": (
        lambda F, x: F.resize(x, [64, 128], InterpolationMode.NEAREST_EXACT),
        pixels(),
    ),
    "antialiased bicubic, whose kernel differs from DVPP's": (
        lambda F, x: F.resize(x, [60], InterpolationMode.BICUBIC, None, True),
        pixels(),
    ),
    "a kernel larger than 5": (lambda F, x: F.gaussian_blur(x, [7, 3]), pixels()),
    "a factor of 0": (lambda F, x: F.adjust_saturation(x, 0), pixels()),
    "a float image": (lambda F, x: F.solarize(x, 0.5), pixels(dtype=torch.float32)),
    "a gray image": (lambda F, x: F.normalize(x, [0.5], [0.2]), pixels(channels=1, dtype=torch.float32)),
    "float values outside [0, 1]": (
        lambda F, x: F.resize(x, [80], antialias=True),
        pixels(dtype=torch.float32) * 4 - 2,
    ),
    "a value that is not one colour in whole levels": (
        lambda F, x: F.erase(x, 1, 1, 8, 8, torch.rand(3, 8, 8) * 255),
        pixels(),
    ),
}


@both_apis
@pytest.mark.parametrize("reason", DECLINED)
def test_a_call_outside_the_limits_runs_as_stock_on_the_device(F, reason):
    call, image = DECLINED[reason]
    run_both(lambda x: call(F, x), image, 2, reason)
    assert not simulator or not simulator.counters().rejections


def test_a_large_batch_stays_on_dvpp_where_torch_needs_many_operations():
    run_both(lambda x: F2.adjust_hue(x, 0.1), pixels(6), 2)


@pytest.mark.parametrize(
    ("step", "largest"), [(HorizontalFlip(), (8192, 4096)), (Resize(16, 16, "nearest"), (32768, 32768))]
)
def test_ranges_include_their_ends(step, largest):
    for size in (4, 6), largest:
        assert len(planning.plan(cann.OPERATORS, (step,), 3, size, torch.uint8)) == 1
    for size in (3, 6), (4, 5), (largest[0] + 1, 6), (4, largest[1] + 1):
        with pytest.raises(Declined, match="a size outside"):
            planning.plan(cann.OPERATORS, (step,), 3, size, torch.uint8)


def test_every_engine_declines_a_step_that_it_has_no_row_for():
    class New(Step):
        operation = "new"

    with pytest.raises(Declined, match="no operator"):
        selection.choice().device_engine.run(pixels().npu(), (HorizontalFlip(), New()))
    with pytest.raises(Declined, match="only decodes"):
        cuda.CudaEngine(None).plan((New(),), 3, (8, 8), torch.uint8)
    with pytest.raises(Declined, match="only the host"):
        stock.require_runnable_on_device(New(), (8, 8))
    assert not simulator or not simulator.counters().launches


@simulated
def test_a_large_uint8_batch_is_not_flipped_on_the_ai_cpu():
    run_both(F1.hflip, pixels(6), 0)
    assert not simulator.counters().ai_cpu


BAD_CALLS = [
    lambda F, x: F.adjust_hue(x, 0.7),
    lambda F, x: F.adjust_brightness(x, -1),
    lambda F, x: F.pad(x, [1, 2, 3]),
    lambda F, x: F.pad(x, [1], padding_mode="wrap"),
    lambda F, x: F.pad(x, [1], [1, 2, 3], "edge"),
    lambda F, x: F.pad(x, [70], padding_mode="reflect"),
    lambda F, x: F.gaussian_blur(x, [4, 4]),
    lambda F, x: F.solarize(x, 300),
    lambda F, x: F.normalize(x, MEAN, STD),
    lambda F, x: F.rgb_to_grayscale(x, 2),
    lambda F, x: F.resize(x, [20], max_size=10),
    lambda F, x: F.five_crop(x, [100, 100]),
    lambda F, x: F.affine(x, 10, [1], 1, [0, 0]),
    lambda F, x: F.affine(x, 10, [1, 1], 0, [0, 0]),
    lambda F, x: F.rotate(x, 10, InterpolationMode.BICUBIC),
    lambda F, x: F.rotate(x, 10, fill=[1, 2]),
    lambda F, x: F.perspective(x, None, None),
    lambda F, x: F.hflip(x, 1),
]


@both_apis
@pytest.mark.parametrize("call", BAD_CALLS)
def test_bad_arguments_raise_stocks_error(F, call, fast):
    with pytest.raises((TypeError, ValueError, RuntimeError)) as expected:
        call(F, pixels())
    with pytest.raises(expected.type) as actual:
        call(F, pixels().npu())
    assert str(actual.value) == str(expected.value)


def test_masks_gradients_and_other_backends_get_stock_code():
    wanting = pixels(dtype=torch.float32).npu().requires_grad_()
    with profile() as seen:
        F1.adjust_contrast(wanting, 0.5).sum().backward()
        mask = F2.horizontal_flip(tv_tensors.Mask(pixels().npu()))
        torchvision.set_image_backend("PIL")
        flipped = F1.hflip(pixels().npu())
    assert not seen.rows
    assert wanting.grad.shape == wanting.shape
    assert_close(mask, pixels().flip(-1))
    assert_close(flipped, pixels().flip(-1))
