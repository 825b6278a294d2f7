"""Compares each kernel with the installed Pillow, once, and withdraws any that differs.

Pillow's arithmetic changes between releases, and with how it was compiled. A kernel that no longer
matches must cost speed, never fidelity.
"""

from __future__ import annotations

import io
import random
from collections.abc import Iterator
from functools import cache

from PIL import Image, ImageEnhance, ImageOps

from ... import report
from ...records import steps
from ...records.steps import Step
from .kernels import render
from .native import FILTERS, core, from_pillow, to_pillow
from .sources import PixelSource

DECODE = "decode"


def _cases(image: Image.Image) -> Iterator[tuple[Step, Image.Image]]:
    for name, number in FILTERS.items():
        for size in (29, 35), (45, 17), (61, 53):
            yield steps.Resize(size[1], size[0], name), image.resize(size, number)
    matrix = (0.9, 0.21, -3.3, -0.17, 1.1, 2.7, 0.002, -0.001)
    for name in "nearest", "bilinear", "bicubic":
        for method, part in (Image.Transform.AFFINE, matrix[:6]), (Image.Transform.PERSPECTIVE, matrix):
            yield (
                steps.Warp(30, 30, part, name, (0, 0, 0)),
                image.transform((30, 30), method, part, FILTERS[name]),
            )
    for factor in 0.6, 1.3:
        yield steps.Brightness(factor), ImageEnhance.Brightness(image).enhance(factor)
        yield steps.Contrast(factor), ImageEnhance.Contrast(image).enhance(factor)
        yield steps.Saturation(factor), ImageEnhance.Color(image).enhance(factor)
        yield steps.Sharpness(factor), ImageEnhance.Sharpness(image).enhance(factor)
    yield steps.Hue(0), image.convert("HSV").convert("RGB")
    yield steps.Grayscale(3), image.convert("L").convert("RGB")
    yield steps.Autocontrast(), ImageOps.autocontrast(image)
    yield steps.Equalize(), ImageOps.equalize(image)


def _decodes_alike(image: Image.Image, subsampling: int) -> bool:
    file = io.BytesIO()
    image.save(file, "JPEG", subsampling=subsampling)
    try:
        region = to_pillow(core.decode_jpeg(file.getvalue(), (19, 18, 20, 15), 1))
    except core.JpegError:
        return False
    return region.tobytes() == Image.open(file).crop((19, 18, 39, 33)).tobytes()


@cache
def withdrawn() -> frozenset[str]:
    """The operations that Pillow must do."""
    noise = bytes(20 + value * 4 // 5 for value in random.Random(0).randbytes(48 * 40 * 3))
    image = Image.frombytes("RGB", (48, 40), noise)
    source = PixelSource(from_pillow(image))
    with report.muted():
        differing = {
            step.operation
            for step, expected in _cases(image)
            if to_pillow(render(source, (step,))).tobytes() != expected.tobytes()
        }
    if not all(_decodes_alike(image, subsampling) for subsampling in (0, 1, 2)):
        differing.add(DECODE)
    return frozenset(differing)
