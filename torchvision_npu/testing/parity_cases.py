"""The calls that `torchvision-npu check` makes, and the picture that it makes them on."""

from __future__ import annotations

import io
from typing import Any, Callable, NamedTuple

import numpy as np
from PIL import Image
from torchvision.transforms import InterpolationMode

from ..engines.dvpp import table

BILINEAR, BICUBIC, NEAREST = InterpolationMode.BILINEAR, InterpolationMode.BICUBIC, InterpolationMode.NEAREST


class Case(NamedTuple):
    name: str  # starts with the functional's
    call: Callable[[Any, Any], Any]  # from a module of functionals, v1's or v2's, and an image
    operator: str  # the DVPP operator that runs it on uint8 RGB
    only_fast: bool = False  # under `match` torch runs it; under `fast` it has no bound
    takes_float: bool = True

    @property
    def _row(self) -> table.DvppKernel:
        functional = self.name.split()[0].rstrip(",")
        return next(row for row in table.ROWS.values() if functional in row.functionals.split(", "))

    @property
    def bound(self) -> float:
        return self._row.bound

    @property
    def float_bound(self) -> float:
        return self._row.float_bound


def picture(width: int = 160, height: int = 120, seed: int = 0) -> Image.Image:
    """Gradients, hard edges and some noise. It has no symmetry, and leaves room for `autocontrast`."""
    random = np.random.default_rng(seed)
    y, x = np.mgrid[:height, :width]
    waves = np.stack([np.sin(x / 11 + seed), np.cos(y / 7), np.sin((x + 2 * y) / 23)], axis=-1)
    blocks = random.uniform(-45, 45, (height // 13 + 1, width // 17 + 1, 3))[y // 13, x // 17]
    pixels = 125 + 60 * waves + blocks + random.uniform(-8, 8, waves.shape)
    return Image.fromarray(pixels.astype(np.uint8))


def jpeg_file(image: Image.Image, format: str = "JPEG", **options: Any) -> bytes:
    file = io.BytesIO()
    image.save(file, format, **{"quality": 90, **options})
    return file.getvalue()


def exif(orientation: int) -> Image.Exif:
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


_CORNERS, _MOVED = [[0, 0], [60, 0], [60, 50], [0, 50]], [[3, 2], [58, 4], [61, 47], [1, 52]]

CASES = (
    Case("crop", lambda F, x: F.crop(x, 3, 5, 21, 33), "Crop"),
    Case("center_crop", lambda F, x: F.center_crop(x, [20, 31]), "Crop"),
    Case("pad", lambda F, x: F.pad(x, [1, 2, 3, 4], fill=1), "Pad"),
    Case("pad edge", lambda F, x: F.pad(x, [5, 2], padding_mode="edge"), "Pad"),
    Case("pad reflect", lambda F, x: F.pad(x, [5, 2], padding_mode="reflect"), "Pad", True),
    Case("pad symmetric", lambda F, x: F.pad(x, [5, 2], padding_mode="symmetric"), "Pad", True),
    Case("hflip", lambda F, x: F.hflip(x), "HorizontalFlip"),
    Case("vflip", lambda F, x: F.vflip(x), "VerticalFlip"),
    Case("resize up", lambda F, x: F.resize(x, [150, 211], antialias=True), "Resize"),
    Case("resize down", lambda F, x: F.resize(x, [20, 27], antialias=True), "Resize", True),
    Case("resize down, no antialias", lambda F, x: F.resize(x, [20, 27], antialias=False), "Resize"),
    Case("resize nearest", lambda F, x: F.resize(x, [149, 211], NEAREST), "Resize"),
    Case(
        "resize bicubic, no antialias",
        lambda F, x: F.resize(x, [150, 211], BICUBIC, None, False),
        "Resize",
    ),
    Case("resized_crop", lambda F, x: F.resized_crop(x, 3, 5, 21, 33, [64, 80], antialias=True), "Resize"),
    Case("adjust_brightness", lambda F, x: F.adjust_brightness(x, 1.3), "AdjustBrightness"),
    Case("adjust_contrast", lambda F, x: F.adjust_contrast(x, 0.6), "AdjustContrast"),
    Case("adjust_contrast above 1", lambda F, x: F.adjust_contrast(x, 1.7), "AdjustContrast", True),
    Case("adjust_saturation", lambda F, x: F.adjust_saturation(x, 0.4), "AdjustSaturation"),
    Case("adjust_saturation above 1", lambda F, x: F.adjust_saturation(x, 1.6), "AdjustSaturation", True),
    Case("adjust_hue", lambda F, x: F.adjust_hue(x, -0.2), "AdjustHue"),
    Case("adjust_sharpness", lambda F, x: F.adjust_sharpness(x, 1.5), "AdjustSharpness", True),
    Case("gaussian_blur", lambda F, x: F.gaussian_blur(x, [5, 3], [1.6, 0.7]), "GaussianBlur"),
    Case("rgb_to_grayscale", lambda F, x: F.rgb_to_grayscale(x, 1), "RgbToGrayscale"),
    Case("rgb_to_grayscale, 3 channels", lambda F, x: F.rgb_to_grayscale(x, 3), "RgbToGrayscale"),
    Case("posterize", lambda F, x: F.posterize(x, 3), "Posterize", takes_float=False),
    Case("solarize", lambda F, x: F.solarize(x, 127.5), "Solarize", takes_float=False),
    Case("invert", lambda F, x: F.invert(x), "Invert"),
    Case("autocontrast", lambda F, x: F.autocontrast(x), "AutoContrast"),
    Case("equalize", lambda F, x: F.equalize(x), "Equalize", True, takes_float=False),
    Case("affine", lambda F, x: F.affine(x, 17, [4, -3], 1.2, [5, 2], BILINEAR), "WarpAffine", True),
    Case("rotate", lambda F, x: F.rotate(x, 25, BILINEAR, center=[20, 15]), "WarpAffine", True),
    Case("rotate, expanding", lambda F, x: F.rotate(x, 25, BILINEAR, expand=True), "Rotate", True),
    Case("perspective", lambda F, x: F.perspective(x, _CORNERS, _MOVED), "WarpPerspective", True),
)
