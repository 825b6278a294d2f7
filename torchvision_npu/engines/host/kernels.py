"""Runs image steps on the C core."""

from __future__ import annotations

import math
from array import array
from functools import lru_cache
from time import perf_counter
from typing import Any, Callable

from PIL import Image, ImageOps

from ... import report
from ...records import steps
from ...records.steps import Step, Steps
from .geometry import Geometry
from .native import FILTERS, core
from .sources import PixelSource, Source

_PAD_MODES = ("constant", "edge", "reflect", "symmetric")
# Dropping the taps that weigh less than this together moves no value by more than a tenth of a level.
_NEGLIGIBLE_WEIGHT = 1e-4


@lru_cache(maxsize=512)
def _pillow_tables(function: Callable[..., Image.Image], *arguments: float) -> bytes:
    return function(Image.frombytes("L", (256, 1), bytes(range(256))), *arguments).tobytes() * 3


def _gaussian_weights(size: int, sigma: float) -> bytes:
    """From the centre outwards."""
    weights = [math.exp(-0.5 * min(offset / sigma, 40) ** 2) for offset in range(size // 2 + 1)]
    dropped = 0.0
    while dropped + weights[-1] < _NEGLIGIBLE_WEIGHT:
        dropped += weights.pop()
    total = 2 * sum(weights) - 1
    return array("f", [weight / total for weight in weights]).tobytes()


def _warp(picture: core.Picture, step: steps.Warp) -> core.Picture:
    matrix, perspective = (*step.matrix, 0, 0)[:8], len(step.matrix) == 8
    return picture.warp(step.width, step.height, matrix, perspective, FILTERS[step.interpolation], step.fill)


# Steps that are one table lookup. The first kind needs no pixels to make its tables.
_FIXED_TABLES: dict[type[Step], Callable[[Any], bytes]] = {
    steps.Brightness: lambda step: core.blend_tables(0, step.factor),
    steps.Posterize: lambda step: _pillow_tables(ImageOps.posterize, step.bits),
    steps.Solarize: lambda step: _pillow_tables(ImageOps.solarize, step.threshold),
    steps.Invert: lambda step: _pillow_tables(ImageOps.invert),
}
_MEASURED_TABLES: dict[type[Step], Callable[[core.Picture, Any], bytes]] = {
    steps.Contrast: lambda picture, step: core.blend_tables(int(picture.mean_luma() + 0.5), step.factor),
    steps.Autocontrast: lambda picture, step: picture.stretch_tables(),
    steps.Equalize: lambda picture, step: picture.equalize_tables(),
}
_KERNELS: dict[type[Step], Callable[[core.Picture, Any], core.Picture]] = {
    steps.Saturation: lambda picture, step: picture.saturate(step.factor),
    steps.Grayscale: lambda picture, step: picture.saturate(0),
    steps.Hue: lambda picture, step: picture.turn_hue(int(step.factor * 255) % 256),
    steps.Sharpness: lambda picture, step: picture.sharpen(step.factor),
    steps.GaussianBlur: lambda picture, step: picture.blur(
        *map(_gaussian_weights, step.kernel_size, step.sigma)
    ),
    steps.Pad: lambda picture, step: picture.pad(
        (step.left, step.top, step.right, step.bottom), _PAD_MODES.index(step.mode), step.fill
    ),
    steps.Warp: _warp,
}


def _chain(first: bytes | None, second: bytes) -> bytes:
    if first is None:
        return second
    return b"".join(first[at : at + 256].translate(second[at : at + 256]) for at in (0, 256, 512))


def render(source: Source, image_steps: Steps) -> core.Picture:
    """Geometry and table lookups are held back until a step needs pixels, so that runs of them fuse."""
    geometry = Geometry(source)
    tables: bytes | None = None  # to be applied after the geometry

    def flush() -> core.Picture:
        picture = geometry.render()
        return picture if tables is None else picture.map_values(tables)

    for step in image_steps:
        kind = type(step)
        if (tables is None or kind is not steps.Resize) and geometry.absorb(step):
            continue
        if kind in _FIXED_TABLES:
            tables = _chain(tables, _FIXED_TABLES[kind](step))
            report.note(step.operation, "host")
            continue
        picture, tables = flush(), None
        started = perf_counter()
        if kind in _MEASURED_TABLES:
            tables = _MEASURED_TABLES[kind](picture, step)
        elif kind in _KERNELS:
            picture = _KERNELS[kind](picture, step)
        geometry = Geometry(PixelSource(picture))
        if not geometry.absorb(step):
            report.note(step.operation, "host", started)
    return flush()


def detached(source: Source, image_steps: Steps) -> PixelSource:
    """The result in memory of its own, which a crop alone would not have."""
    picture = render(source, image_steps)
    if all(step.selects_pixels for step in image_steps):
        picture = core.Picture(picture.tobytes(), *picture.size)
    return PixelSource(picture)
