"""Pillow's own objects carry records. `Image.open` stays as it is.

`load()` on a file leaves `DeferredPixels` in the image, and reading `Image.im` computes them. A method
that can record runs on a `Recorder`, whose `im` does not.
"""

from __future__ import annotations

import functools
import io
import math
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image, ImageEnhance, ImageFile, ImageFilter, ImagePalette  # noqa: F401  (the patches' targets)

from .. import settings
from ..deferred import fetch
from ..deferred import image as deferred
from ..deferred.image import SLOT, derived, has_alpha, holders, is_large, pixels_of, repays_copy
from ..deferred.pixels import HAS_ALPHA, DeferredPixels, replacing
from ..deferred.translation import FILTER_NAMES, UNUSUAL, floats, ints
from ..engines.host import engine, pillow_memory
from ..modes import is_compiling
from ..records import Declined, steps
from . import files, pillow_helpers
from .arguments import require
from .mechanics import Group, Moved, Patch, require_attributes, shortcut
from .pillow_helpers import attempting, fill_of, loaded_pixels
from .recorder import (
    Recorder,
    ThumbnailRecorder,
    can_record,
    has_new_palette,
    is_large_and_ordinary,
    recording,
)

_COEFFICIENTS = {Image.Transform.AFFINE: 6, Image.Transform.PERSPECTIVE: 8}
_CONVERTS_TO = (None, "RGB", "L", "RGBA", "LA", "RGBa", "La")
_RESIZE_OPTIONS = [frozenset(("size", "resample", "box", "reducing_gap")[given:]) for given in range(5)]
_MOST_SKIPPED = 6  # a nearest resize that keeps fewer than one pixel in this many is done before a copy is


def _im(original: Any) -> property:
    """Up to Pillow 10, `im` is a plain attribute."""
    ordinary = type(Image.core.new("L", (1, 1)))

    def get(self: Any) -> Any:
        pixels = self.__dict__.get(SLOT)
        while type(pixels) is DeferredPixels:
            deferred.replace_pixels(self, pixels, pixels.compute())
            pixels = self.__dict__.get(SLOT)
        return original.__get__(self) if original and type(pixels) is not ordinary else pixels

    def set(self: Any, pixels: Any) -> None:
        with replacing:
            self.__dict__[SLOT] = pixels
        if type(pixels) is DeferredPixels:
            holders.add(self)

    return property(get, set)


def _load(original: Any) -> Any:
    @functools.wraps(original)
    def load(self: Any) -> Any:
        if files.is_unread(self) and self.tile and self.fp and not is_compiling():
            files.offer(self)
        if (pixels := pixels_of(self)) and not has_new_palette(self):
            return pixels.pixel_access(self.readonly)
        return original(self)

    return load


def _stand_in_for_resize(
    image: Any, /, size: Any = None, resample: Any = None, box: Any = None, reducing_gap: Any = None
) -> Any:
    """For a large ordinary image: its snapshot, a recorder if Pillow will reduce it first, or itself."""
    if resample is not None and not (isinstance(resample, int) and resample in FILTER_NAMES):
        return image  # Pillow may refuse it before it reads the file
    (width, height), area = ints(size, 2), image.width * image.height
    left, top, right, bottom = (0, 0, *image.size) if box is None else floats(box, 4)
    gap = math.inf if reducing_gap is None else floats((reducing_gap,), 1)[0]
    if gap < 1 or min(width, height) < 1 or 2 * (right - left) * (bottom - top) < area:
        return image
    if image.mode == "P" or resample == 0:
        is_worthwhile = area <= _MOST_SKIPPED * width * height and not has_alpha(image)
    elif has_alpha(image):
        is_worthwhile = True  # in place of Pillow's premultiplied copy
    elif max((right - left) / width, (bottom - top) / height) >= 2 * gap:
        return Recorder(image) if type(image).__module__.startswith("PIL.") else image
    else:
        is_worthwhile = repays_copy(image)
    return deferred.defer(image) if is_worthwhile else image


def _resize(original: Any) -> Any:
    recorded = recording()(original)

    @functools.wraps(original)
    def resize(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_large_and_ordinary(self) and len(args) < 5 and _RESIZE_OPTIONS[len(args)].issuperset(kwargs):
            with suppress(Declined):
                self = _stand_in_for_resize(self, *args, **kwargs)
        return recorded(self, *args, **kwargs)

    return resize


def _reduce(original: Any) -> Any:
    """Without alpha to premultiply, Pillow reduces an ordinary image as soon as it could be copied."""
    recorded = recording()(original)

    @functools.wraps(original)
    def reduce(self: Any, *args: Any, **kwargs: Any) -> Any:
        if has_alpha(self) and len(args) == 1 and not kwargs and is_large_and_ordinary(self):
            with suppress(Declined):
                self = deferred.defer(self)
        return recorded(self, *args, **kwargs)

    return reduce


def _fromarray(original: Any) -> Any:
    """Pillow copies an RGB array too. It shares the memory of a gray one, which is left to it."""

    @functools.wraps(original)
    def fromarray(obj: Any, *args: Any, **kwargs: Any) -> Any:
        is_rgb = not is_compiling() and type(obj) is np.ndarray and obj.shape[2:] == (3,)
        is_worthwhile = is_rgb and (fetch.current().records_small_images or is_large(obj.shape))
        if is_worthwhile and obj.dtype == np.uint8 and settings.backend() == "npu":
            with suppress(Declined):
                require((args, kwargs) in (((), {}), ((None,), {}), ((), {"mode": None})))
                return derived(Image.Image(), deferred.of_source(pillow_memory.copy_of_array(obj)))
        return original(obj, *args, **kwargs)

    return fromarray


def _is_plain_conversion(*args: Any, mode: Any = None, **options: Any) -> bool:
    return len(args) < 2 and not options and (args[0] if args else mode) in _CONVERTS_TO


def _is_table(*args: Any, lut: Any = None, **options: Any) -> bool:
    return not isinstance(args[0] if args else lut, Image.ImagePointHandler)


def _is_known_filter(*args: Any, filter: Any = None, **options: Any) -> bool:
    filter = args[0] if args else filter
    return filter is ImageFilter.SMOOTH or type(filter) in (ImageFilter.GaussianBlur, ImageFilter.SMOOTH)


def _transform(
    original: Any,
    self: Any,
    size: Any,
    method: Any,
    data: Any = None,
    resample: Any = 0,
    fill: int = 1,
    fillcolor: Any = None,
) -> Image.Image:
    width, height = ints(size, 2)
    require(self.mode in ("RGB", "L", "P"), HAS_ALPHA)
    require(not files.may_gain_info(self), "Pillow copies the file's info before loading adds to it")
    require(isinstance(size, tuple))  # older releases refuse a list
    require(min(width, height) > 0 and isinstance(method, int) and method in _COEFFICIENTS)
    require(isinstance(resample, int) and resample in (0, 2, 3))
    matrix = floats(data, _COEFFICIENTS[method])
    require(self.mode != "P" or fillcolor is None or type(fillcolor) is int)  # an index, and no colour
    try:
        dot = Image.new("RGB" if self.mode == "RGB" else "L", (1, 1), 0 if fillcolor is None else fillcolor)
    except (ValueError, OverflowError, SystemError):
        raise Declined(UNUSUAL) from None
    step = steps.Warp(height, width, matrix, FILTER_NAMES[resample], *fill_of(dot))
    return derived(self, loaded_pixels(self).then((step,)))


def _tobytes(original: Any) -> Any:
    """NumPy makes its array from this."""

    @functools.wraps(original)
    def tobytes(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not args and not kwargs and can_record(self):
            self.load()
            if (pixels := pixels_of(self)) and (pixels.mode, pixels.size) == (self.mode, self.size):
                return pixels.packed_bytes() or original(self)
        return original(self, *args, **kwargs)

    return tobytes


def _start() -> None:
    from PIL.JpegImagePlugin import JpegImageFile

    file = io.BytesIO()
    with settings.using("PIL"):
        Image.new("RGB", (8, 8)).save(file, "JPEG")
        opened = JpegImageFile(io.BytesIO(file.getvalue()))
    names = "_new", "tile", "decoderconfig", "decodermaxblock", "applist", "fp", "_exclusive_fp"
    require_attributes(opened, SLOT, *names)
    require_attributes(ImagePalette.ImagePalette(), "dirty")
    files.loaders[JpegImageFile] = files.load_jpeg
    deferred.is_supported = True


def _stop() -> None:
    deferred.is_supported = False
    while holders:  # another thread may be in the middle of a step
        deferred.compute_all()


class _PillowGroup(Group):
    def apply(self) -> None:
        if SLOT not in vars(Image.Image()):
            raise Moved(f"PIL.Image.Image.{SLOT}")
        if engine.has_core:
            super().apply()


_IMAGE, _RECORDS = "PIL.Image.Image", "Records a step on a deferred image"
_READS = "Runs a deferred image's record, and leaves it ready for more steps"

DEFERRAL = _PillowGroup(
    [
        Patch(f"{_IMAGE}.im", _im, "Computes a deferred image's pixels", is_addition=True),
        Patch(f"{_IMAGE}.load", _load, "Reads and checks a JPEG or PNG file, and defers its pixels"),
        Patch("PIL.ImageFile.ImageFile.load", files.noting_declined, "Times a file that is left to Pillow"),
        *(
            Patch(f"{_IMAGE}.{name}", recording(), _RECORDS)
            for name in ("copy", "crop", "transpose", "split", "getchannel")
        ),
        Patch(f"{_IMAGE}.resize", _resize, f"{_RECORDS}, or on a copy of a large ordinary one"),
        Patch(f"{_IMAGE}.reduce", _reduce, f"{_RECORDS}, or on a copy of a large one with alpha"),
        Patch(f"{_IMAGE}.thumbnail", recording(recorder=ThumbnailRecorder), _RECORDS),
        shortcut("PIL.Image.fromarray", _fromarray, "Copies a large RGB array into a deferred image"),
        Patch(f"{_IMAGE}.convert", recording(_is_plain_conversion), _RECORDS),
        Patch(f"{_IMAGE}.point", recording(_is_table), _RECORDS),
        Patch(f"{_IMAGE}.filter", recording(_is_known_filter), _RECORDS),
        shortcut(f"{_IMAGE}.transform", attempting("warp", _transform), _RECORDS),
        *pillow_helpers.PATCHES,
        Patch(f"{_IMAGE}.histogram", recording(), _READS),
        shortcut(f"{_IMAGE}.tobytes", _tobytes, _READS),
    ],
    needs=("PIL.Image.core.new", "PIL.ImageFilter.SMOOTH.filterargs", *pillow_memory.NEEDS),
    start=_start,
    stop=_stop,
)
