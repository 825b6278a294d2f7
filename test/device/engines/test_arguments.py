"""Every step's arguments at and past their ends: stock's result or error, and no call that CANN refuses."""

from functools import partial

import pytest
import torch
from device.loaders import (
    BICUBIC,
    BILINEAR,
    HALVES,
    compare,
    epochs,
    on_dvpp,
    write_folder,
)
from device.npu import (
    pixels,
    reasons,
    simulator,
)
from PIL import Image, ImageFilter, ImageOps
from torchvision import transforms as T
from torchvision.datasets import ImageFolder
from torchvision.transforms import functional as F1
from torchvision.transforms.v2 import functional as F2

from torchvision_npu.engines import stock
from torchvision_npu.engines.dvpp.table import FLOAT_ROUNDING
from torchvision_npu.testing.parity_cases import jpeg_file, picture

pytestmark = [
    pytest.mark.usefixtures("dvpp"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
]


NAN, INF = float("nan"), float("inf")
HEIGHT, WIDTH = SIZE = 40, 48
FACTORS = -1, 0, 1e-46, 1e-20, 1, 1 + 1e-9, 2, 300.0, 1e39, INF, NAN
RAMP = list(range(256))


def each(name, *arguments):
    """Calls of one functional. A tuple is several arguments."""
    spread = (values if isinstance(values, tuple) else (values,) for values in arguments)
    return [pytest.param(name, values, id=f"{name}{values}"[:60]) for values in spread]


CALLS = [
    *each("solarize", -INF, -1, -0.5, 0, 0.5, 254.5, 255, 255.5, 256, 1e9, INF, NAN),
    *each("posterize", -1, 0, 1, 8, 9),
    *each("adjust_brightness", *FACTORS),
    *each("adjust_contrast", *FACTORS),
    *each("adjust_saturation", *FACTORS),
    *each("adjust_sharpness", *FACTORS),
    *each("adjust_hue", -0.51, -0.5, 0, 0.5, 0.51, NAN),
    *each(
        "gaussian_blur", 0, 1, [1, 5], 79, 81, (3, 0.0), (3, 1e-46), (3, 1e-3), (5, 1e9), (5, 1e39), (3, NAN)
    ),
    *each("crop", (0, 0, *SIZE), (39, 47, 1, 1), (36, 42, 4, 6), (37, 43, 4, 6), (-1, 0, 9, 9), (0, 0, 0, 9)),
    *each("center_crop", [1, 1], [41, 49]),
    *each("pad", 0, -1, [2047, 0], [2048, 0], (1, 255), (1, 256), (1, -1), (1, 0.5), (1, (0, 255, 300))),
    *each(
        "pad", *[([0, rows], 0, mode) for rows in (39, 40, 41) for mode in ("edge", "reflect", "symmetric")]
    ),
    *each("resize", *[(size, BILINEAR, None, True) for size in ([0, 9], [1, 2], [4, 6], [*SIZE], [4, 4097])]),
    *each("resize", ([2, 2], BICUBIC, None, True), ([1, 200], BICUBIC, None, True)),
    *each("rotate", 0, 90, 360, 1e9, NAN, (90, BILINEAR, True)),
    *each("affine", (0, [1e9, 0], 1, 0), (0, [0, 0], 1e-9, 0), (0, [0, 0], 0, 0), (0, [0, 0], 1, 90)),
    *each("rgb_to_grayscale", 0, 1, 2, 3),
]
ON_FLOATS = [
    *each(
        "normalize", (0.0, 1.0), ([0.5], [-2.0]), (HALVES, [1, 0, 1]), (HALVES, [1e-46] * 3), ([0, 0], [1, 1])
    ),
    *each(
        "erase",
        *[
            (*box, torch.tensor(0.5))
            for box in [(0, 0, *SIZE), (3, 3, 0, 0), (30, 40, 20, 20), (-5, 0, 9, 9)]
        ],
    ),
    *each("erase", (1, 1, 2, 2, torch.tensor(300.0)), (1, 1, 2, 2, torch.ones(3, 3, 3))),
]


@pytest.fixture(scope="module")
def one_file(tmp_path_factory):
    """It reaches both ends of every channel."""
    image = picture(WIDTH, HEIGHT).point(lambda value: 3 * value - 250)
    return write_folder(tmp_path_factory.mktemp("ends"), [jpeg_file(image)])


def result_or_error(run):
    try:
        return run()
    except Exception as error:
        return type(error)


def assert_alike(actual, expected, bound):
    if isinstance(expected, type) or isinstance(actual, type):
        assert actual is expected
    else:
        scale = 1 / 255 if expected.is_floating_point() else 1
        torch.testing.assert_close(
            actual.cpu().double(), expected.double(), rtol=0, atol=bound * scale, equal_nan=True
        )
    assert not simulator or not simulator.counters().rejections


def batch_of(root, backend, transform):
    return result_or_error(lambda: epochs(backend, lambda: ImageFolder(root, transform))[0][0][0])


def bound_of(name):
    return 0 if name in ("solarize", "posterize", "crop", "center_crop", "pad", "erase") else 2


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("name", "arguments"), CALLS + ON_FLOATS)
def test_in_a_loader(one_file, name, arguments, monkeypatch):
    for F in F1, F2:

        def transform(image, F=F):
            if name in ("normalize", "erase"):
                return getattr(F, name)(F1.to_tensor(image), *arguments)
            return F1.pil_to_tensor(getattr(F, name)(image, *arguments))

        expected = batch_of(one_file, "PIL", transform)
        monkeypatch.setenv("TORCHVISION_NPU_PRECISION", "match")
        assert_alike(batch_of(one_file, "npu", transform), expected, 0)
        monkeypatch.setenv("TORCHVISION_NPU_PRECISION", "fast")
        assert_alike(batch_of(one_file, "npu", transform), expected, 255 if bound_of(name) else 0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("name", "arguments"), CALLS + ON_FLOATS)
def test_on_a_tensor(name, arguments, monkeypatch):
    for F in F1, F2:
        for dtype in torch.uint8, torch.float32:
            image, call = pixels(size=SIZE, dtype=dtype), getattr(F, name)
            on_device = [
                each.npu() if isinstance(each, torch.Tensor) else each for each in (image, *arguments)
            ]
            expected = result_or_error(partial(stock.call, call, image, *arguments))
            monkeypatch.setenv("TORCHVISION_NPU_PRECISION", "match")
            assert_alike(
                result_or_error(partial(call, *on_device)), expected, bound_of(name) + FLOAT_ROUNDING
            )
            monkeypatch.setenv("TORCHVISION_NPU_PRECISION", "fast")
            actual = result_or_error(partial(call, *on_device))
            assert actual is expected if isinstance(expected, type) else actual.shape == expected.shape
            assert not simulator or not simulator.counters().rejections


@pytest.mark.parametrize("threshold", [-1, 0, 255, 256])
def test_solarize_is_on_the_device_at_every_threshold(one_file, threshold):
    transform = T.Compose([T.RandomSolarize(threshold, 1), T.PILToTensor()])
    assert on_dvpp(compare(lambda: ImageFolder(one_file, transform))) == 1


@pytest.mark.parametrize(
    "call",
    [
        *(lambda image, turn=turn: image.transpose(turn) for turn in Image.Transpose),
        lambda image: image.point(RAMP[::-1] + RAMP + [255] * 256),
        lambda image: ImageOps.solarize(image.transpose(Image.Transpose.ROTATE_90), 256),
        lambda image: ImageOps.expand(image, 3, (0, 255, 7)),
    ],
)
def test_pillows_own_calls_are_exact_on_the_device(one_file, call):
    assert on_dvpp(compare(lambda: ImageFolder(one_file, T.Compose([call, T.PILToTensor()])))) == 1
    assert not simulator or not simulator.counters().ai_cpu


def test_a_resize_to_one_column(one_file):
    compare(lambda: ImageFolder(one_file, T.Compose([T.Resize((3, 1)), T.PILToTensor()])))


def test_a_step_that_no_device_has_a_row_for_stays_on_the_host(one_file, fast):
    transform = T.Compose([lambda image: image.filter(ImageFilter.GaussianBlur(2)), T.PILToTensor()])
    seen = compare(lambda: ImageFolder(one_file, transform))
    assert seen.calls("decode", "host") == 1 and "only the host has" in reasons(seen)
