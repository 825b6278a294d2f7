"""Pillow's helpers that would put a deferred image on a new one, or blend the two."""

from __future__ import annotations

import functools
from typing import Any, Callable

import PIL.ImageEnhance
from PIL import Image, ImageOps

from .. import originals, report
from ..deferred.image import derived, of_source, pixels_of
from ..deferred.pixels import COMPUTED, DeferredPixels
from ..deferred.translation import GRAY_AS_RGB, SMOOTH, UNUSUAL, floats, ints
from ..modes import is_compiling
from ..records import Declined, steps
from ..records.source import Source
from ..sources.pixels import PixelSource
from .arguments import require
from .mechanics import is_from_script, shortcut
from .recorder import can_record, is_large_and_ordinary

# By the step that makes an enhancer's `degenerate` of its image.
_ENHANCEMENTS: dict[steps.Step, Callable[[float], steps.Step]] = {
    steps.Contrast(0): steps.Contrast,
    GRAY_AS_RGB: steps.Saturation,
    SMOOTH: steps.Sharpness,
}
# Pillow's helpers call these with the whole picture, and a recorded step does not.
_CALLED = [
    *(f"Image.{name}" for name in ("new", "blend", "Image.paste")),
    *(f"ImageEnhance.{name}.enhance" for name in ("Brightness", "Color", "Contrast", "Sharpness")),
]
is_unwrapped = originals.watching(PIL, dict.fromkeys(_CALLED, "PIL"))


def is_deferrable(value: Any) -> bool:
    return isinstance(value, Image.Image) and can_record(value)


def attempting(
    operation: str, attempt: Callable[..., Any], takes: Callable[[Any], bool] = is_deferrable
) -> Callable[[Any], Any]:
    """For calls that hand the pixels to Pillow's C code, and so cannot run on a recorder."""

    def make(original: Any) -> Any:
        @functools.wraps(original)
        def function(*args: Any, **kwargs: Any) -> Any:
            if is_compiling() or not any(map(takes, args[:2])):
                return original(*args, **kwargs)
            try:
                return attempt(original, *args, **kwargs)
            except TypeError as error:
                if is_from_script(error):
                    raise
                reason = UNUSUAL  # the arguments do not fit, which Pillow will say better
            except Declined as declined:
                reason = declined.reason
            with report.declined(operation, reason):
                return original(*args, **kwargs)

        return function

    return make


def loaded_pixels(image: Image.Image) -> DeferredPixels:
    image.load()
    if (pixels := pixels_of(image)) is None:
        raise Declined(COMPUTED)
    return pixels


def fill_of(sample: Image.Image) -> tuple[steps.Color, int]:
    """Its first pixel's three levels, and its alpha or spare byte."""
    levels = sample.tobytes("raw", "RGBX" if sample.mode == "RGB" else sample.mode)
    levels = levels[: len(levels) // (sample.width * sample.height)]
    red, green, blue = levels[:3] if len(levels) == 4 else levels[:1] * 3
    return (red, green, blue), levels[-1]


def _dot_like(image: Image.Image) -> Image.Image:
    """Pillow puts a border around it, which shows the colour and the `info` that the image's would have."""
    require(is_unwrapped(), originals.WRAPPED)
    require(image.mode in ("RGB", "L", "RGBA", "LA") and not image.palette, "the image has a palette")
    return derived(image, Image.core.new(image.mode, (1, 1)))


def _framed(image: Image.Image, sides: tuple[int, ...], sample: Image.Image) -> Image.Image:
    left, top, right, bottom = sides
    step = steps.Pad(left, top, right, bottom, "constant", *fill_of(sample))
    return derived(sample, loaded_pixels(image).then((step,)))


def _expand(original: Any, image: Any, border: Any = 0, fill: Any = 0) -> Image.Image:
    require(not isinstance(border, tuple) or len(border) in (2, 4))
    sides = ints(ImageOps._border(border), 4)
    require(min(sides) >= 0, "negative padding")
    return _framed(image, sides, original(_dot_like(image), 1, fill))


def _may_be_deferred_by_resize(value: Any) -> bool:
    return is_deferrable(value) or (type(value) is Image.Image and is_large_and_ordinary(value))


def _pad(
    original: Any, image: Any, size: Any, method: Any = 3, color: Any = None, centering: Any = (0.5, 0.5)
) -> Image.Image:
    require(type(size) is tuple and image.mode != "P")
    room, shares = ints(size, 2), [min(max(share, 0), 1) for share in floats(centering, 2)]
    resized = ImageOps.contain(image, size, method)
    if resized.size == size:
        return resized
    if not pixels_of(resized):
        return original(resized, size, method, color, centering)
    across, down = room[0] - resized.width, room[1] - resized.height
    left, top = round(across * shares[0]), round(down * shares[1])
    sample = original(_dot_like(resized), (3, 1), color=color)
    return _framed(resized, (left, top, across - left, down - top), sample)


@functools.cache
def _black(mode: str) -> Source:
    return PixelSource.of(Image.new(mode, (1, 1)))


def _is_plain(image: Image.Image) -> bool:
    return image.mode in ("RGB", "L") and "transparency" not in image.info and is_unwrapped()


def _start_brightness(original: Any, self: Any, image: Any) -> None:
    """Like stock's, it leaves a file unread."""
    if not _is_plain(image):
        return original(self, image)
    black = of_source(_black(image.mode), image.mode).then(
        (steps.Resize(image.height, image.width, "nearest"),)
    )
    self.image, self.degenerate = image, derived(Image.Image(), black)


def _start_contrast(original: Any, self: Any, image: Any) -> None:
    if not _is_plain(image):
        return original(self, image)
    gray = loaded_pixels(image).then((steps.Contrast(0),))
    self.image, self.degenerate = image, derived(Image.Image(), gray)


def _blend(original: Any, im1: Any, im2: Any, alpha: Any) -> Image.Image:
    (factor,) = floats((alpha,), 1)
    base = pixels_of(im1) if type(im1) is Image.Image and is_deferrable(im2) and factor >= 0 else None
    if base and (base.mode, base.size) == (im2.mode, im2.size):
        pixels, degenerate = loaded_pixels(im2), base.record()
        if _is_plain(im1) and degenerate.source is _black(base.mode) and len(degenerate.steps) == 1:
            return derived(im1, pixels.then((steps.Brightness(factor),)))
        for step, enhancement in _ENHANCEMENTS.items():
            if degenerate == pixels.record().then((step,)):
                return derived(im1, pixels.then((enhancement(factor),)))
    raise Declined("a blend of two pictures")


def _alpha_composite(original: Any, im1: Any, im2: Any) -> Image.Image:
    """It only reads the background, so no thread's edit of that can be lost."""
    is_ordinary = type(im1) is Image.Image and not pixels_of(im1) and is_deferrable(im2)
    fits = is_ordinary and (im1.size, im1.mode, im2.mode) == (im2.size, "RGBA", "RGBA")
    if fits and (colors := im1.getcolors(1)):
        return derived(im1, loaded_pixels(im2).then((steps.AlphaComposite(colors[0][1]),)))
    return original(im1, im2)


_RECORDS = "Records a step on a deferred image"
_ON_COLOR = "Records a step, if the background is of one colour"
_DEFERS = "Defers the plain image that it blends a deferred one with"

PATCHES = [
    shortcut("PIL.Image.alpha_composite", attempting("alpha_composite", _alpha_composite), _ON_COLOR),
    shortcut("PIL.ImageOps.expand", attempting("pad", _expand), _RECORDS, needs=("PIL.ImageOps._border",)),
    shortcut("PIL.ImageOps.pad", attempting("pad", _pad, _may_be_deferred_by_resize), _RECORDS),
    shortcut("PIL.ImageEnhance.Brightness.__init__", attempting("blend", _start_brightness), _DEFERS),
    shortcut("PIL.ImageEnhance.Contrast.__init__", attempting("blend", _start_contrast), _DEFERS),
    shortcut(
        "PIL.Image.blend", attempting("blend", _blend), "Records an enhancer's step on a deferred image"
    ),
]
