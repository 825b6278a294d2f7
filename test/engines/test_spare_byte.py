"""An RGB pixel's fourth byte is Pillow's own, since a colour key and `getcolors` read it."""

import io
import itertools
import random

import pytest
from PIL import Image, ImageEnhance, ImageFilter, ImageOps
from support import compare, encode, noise
from torchvision.transforms import functional as F

from torchvision_npu.deferred.image import pixels_of

MATRIX = 0.9, 0.21, -3.3, -0.17, 1.1, 2.7, 0.002, -0.001


def warp(method, resample, color):
    data = MATRIX[: 6 if method == Image.Transform.AFFINE else 8]
    return lambda image: image.transform(image.size, method, data, resample, fillcolor=color)


CALLS = {
    "copy": lambda image: image.copy(),
    "turn": lambda image: image.transpose(Image.Transpose.ROTATE_90),
    "nearest": lambda image: image.resize((150, 144), Image.Resampling.NEAREST),
    "resize": lambda image: image.resize((image.width + 6, 144)),
    "resize of a box": lambda image: image.resize((150, 144), box=(1.5, 2, 30, 31)),
    "resize that only crops": lambda image: image.resize(
        (image.width - 2, image.height - 3), box=(1, 2, image.width - 1, image.height - 1)
    ),
    "reduce": lambda image: image.reduce(2, (0, 0, 32, 32)).resize((150, 144), Image.Resampling.NEAREST),
    "reduce with smaller blocks": lambda image: image.reduce(2, (0, 0, 33, 33)).resize(
        (150, 144), Image.Resampling.NEAREST
    ),
    "from gray with alpha": lambda image: ImageOps.expand(image.convert("LA"), 2).convert("RGB"),
    "point": ImageOps.invert,
    "autocontrast": F.autocontrast,
    "equalize": F.equalize,
    **{
        f"{name} {factor}": lambda image, name=name, factor=factor: getattr(ImageEnhance, name)(
            image
        ).enhance(factor)
        for name in ("Brightness", "Contrast", "Color", "Sharpness")
        for factor in (0.5, 1.4)
    },
    "hue": lambda image: F.adjust_hue(image, 0.1),
    "gray": lambda image: image.convert("L").convert("RGB"),
    "through alpha": lambda image: image.convert("RGBA").convert("RGB"),
    "through gray with alpha": lambda image: image.convert("LA").convert("RGB"),
    "blur": lambda image: F.gaussian_blur(image, 3),
    "box blur": lambda image: image.filter(ImageFilter.GaussianBlur(1)),
    "pad": lambda image: F.pad(image, 2, 255),
    "edge": lambda image: F.pad(image, 2, padding_mode="edge"),
    "border": lambda image: ImageOps.expand(image, 2),
    "white border": lambda image: ImageOps.expand(image, 2, "white"),
    **{
        f"warp {each}": warp(*each)
        for each in itertools.product(
            (Image.Transform.AFFINE, Image.Transform.PERSPECTIVE), (0, 2), (None, "white")
        )
    },
}
FILES = [encode(noise(150, 140), format) for format in ("JPEG", "PNG", "WEBP")]


def after(names, data):
    image = Image.open(io.BytesIO(data)).convert("RGB")
    for name in names:
        image = CALLS[name](image)
    return image


@pytest.mark.parametrize(
    ("first", "has_blur"),
    [
        *((first, False) for first in CALLS if first != "blur"),
        *(pytest.param(first, True, marks=pytest.mark.host_blur) for first in CALLS),
    ],
)
def test_it_is_pillows_after_any_steps(first, has_blur):
    rng = random.Random(first)
    programs = [[first], *([first, second] for second in CALLS), *([*rng.sample(list(CALLS), 3), first],) * 2]
    cases, deferred = [(names, rng.choice(FILES), rng.random() < 0.3) for names in programs], []
    cases = [case for case in cases if ("blur" in case[0]) == has_blur]

    def job():
        results = []
        for names, data, is_measured in cases:
            image = after(names, data)
            deferred.append(bool(pixels_of(image)))
            if is_measured:  # which runs the steps into the core's memory, and not Pillow's
                image.histogram()
            results.append(f"{names} {hash(image.tobytes('raw', 'RGBX'))}")
        return results

    compare(job, ["decode"])
    assert all(deferred[len(cases) :])


@pytest.mark.parametrize("mode", ["LA", "La", "RGBA"])
def test_a_colour_key_set_afterwards(mode):
    if mode == "La" and Image.__version__.startswith("10.0"):
        pytest.skip("this Pillow does not convert RGB to La")

    def job():
        image = ImageOps.expand(after(["resize"], encode(Image.new("RGB", (150, 140), "white"))), 3, "white")
        image.info["transparency"] = 255, 255, 255
        return sorted(image.copy().getcolors()), image.convert(mode).tobytes("raw", mode)

    compare(job, ["resize", "pad"])
