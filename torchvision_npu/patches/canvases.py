"""Plain canvases. One stays a colour until it is used, so that putting a picture on it is a step."""

from __future__ import annotations

import functools
import sys
from typing import Any

from PIL import Image

from .. import report, settings
from ..deferred.image import SLOT, deferred_pixels, derived, has_alpha, is_large, pixels_of, repays_copy
from ..deferred.pixels import DeferredPixels, SolidPixels, ints
from ..records import Declined, steps
from .arguments import require
from .mechanics import Patch, is_compiling

_MODES = ("RGB", "L", "RGBA", "LA")
_HELPERS = ("PIL.ImageOps", "PIL.ImageEnhance")
_LEAST_PIXELS = 256 * 256  # of a script's own canvas, which may only be drawn on


def _stays_a_color(caller: str, mode: Any = None, size: Any = None) -> bool:
    if not (type(size) is tuple and len(size) == 2 and type(mode) is str and mode in _MODES):
        return False
    width, height = size
    if not (type(width) is type(height) is int and 0 < width < 1 << 15 and 0 < height < 1 << 15):
        return False
    return caller in _HELPERS or (width * height >= _LEAST_PIXELS and not caller.startswith("PIL."))


def _new(original: Any) -> Any:
    @functools.wraps(original)
    def new(*args: Any, **kwargs: Any) -> Any:
        if (
            not is_compiling()
            and settings.backend() == "npu"
            and _stays_a_color(str(sys._getframe(1).f_globals.get("__name__")), *args[:2])
        ):
            dot = original(args[0], (1, 1), *args[2:], **kwargs)  # without a colour, it is cleared
            return derived(dot, SolidPixels(args[0], args[1], dot.getpixel((0, 0))))
        return original(*args, **kwargs)

    return new


def _color_of(image: Any) -> SolidPixels | None:
    canvas = vars(image).get(SLOT) if type(image) is Image.Image else None
    return canvas if type(canvas) is SolidPixels and canvas.computed is None and not is_compiling() else None


def _picture(image: Any, is_blended: bool) -> DeferredPixels | None:
    """None if Pillow is quicker: only blending repays the copy of an ordinary image."""
    if not (isinstance(image, Image.Image) and type(image).__module__.startswith("PIL.")):
        return None
    if vars(image).get(SLOT) is None:
        image.load()
    if pixels := pixels_of(image):
        return pixels
    is_worthwhile = is_blended and has_alpha(image) and is_large(image.size) and repays_copy(image)
    return deferred_pixels(image) if is_worthwhile and settings.backend() == "npu" else None


def _placement(im: Any = None, box: Any = None, mask: Any = None) -> tuple[Any, tuple[int, ...], Any]:
    if isinstance(box, Image.Image) and mask is None:
        box, mask = None, box
    require(isinstance(im, Image.Image) and (box is None or type(box) is tuple))
    left, top, *far = ints(box, 4 if len(box) == 4 else 2) if box is not None else (0, 0)
    require(far in ([], [left + im.width, top + im.height]))
    return im, (left, top), mask


def _paste(original: Any) -> Any:
    @functools.wraps(original)
    def paste(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not (canvas := _color_of(self)) or self.readonly:
            return original(self, *args, **kwargs)
        try:
            image, corner, mask = _placement(*args, **kwargs)
        except (Declined, TypeError):
            image = None
        try:
            if image is not None and (pixels := _picture(image, mask is image)):
                require(image.mode == self.mode or "transparency" not in image.info)  # `convert` heeds it
                is_masked = mask is not None
                require(
                    not is_masked or mask is image or pixels.has_as_alpha(pixels_of(mask)), "another mask"
                )
                require(mask is not image or has_alpha(image), "another mask")
                self.im = pixels.pasted_on(canvas, corner, is_masked)
                return None
        except Declined as declined:
            reason = declined.reason
        else:
            return original(self, *args, **kwargs)
        with report.declined("pad" if mask is None else steps.Paste.operation, reason):
            return original(self, *args, **kwargs)

    return paste


@functools.cache
def _composites(mode: str) -> bool:
    """Only later releases take "LA"."""
    dot = Image.core.new(mode, (1, 1))
    try:
        return Image.core.alpha_composite(dot, dot) is not None
    except ValueError:
        return False


def _alpha_composite(original: Any) -> Any:
    @functools.wraps(original)
    def alpha_composite(*args: Any, **kwargs: Any) -> Any:
        if not (
            len(args) == 2 and not kwargs and (canvas := _color_of(args[0])) and _composites(canvas.mode)
        ):
            return original(*args, **kwargs)
        try:
            if (pixels := _picture(args[1], True)) and (pixels.mode, pixels.size) == (
                canvas.mode,
                canvas.size,
            ):
                return derived(args[0], pixels.then((steps.AlphaComposite(canvas.levels),)))
        except Declined as declined:
            reason = declined.reason
        else:
            return original(*args)
        with report.declined(steps.AlphaComposite.operation, reason):
            return original(*args)

    return alpha_composite


_RECORDS = "Records a step, if the background is a plain canvas"

PATCHES = [
    Patch("PIL.Image.new", _new, "Defers a large plain canvas, and those of `ImageOps` and `ImageEnhance`"),
    Patch("PIL.Image.Image.paste", _paste, _RECORDS),
    Patch("PIL.Image.alpha_composite", _alpha_composite, _RECORDS),
]
