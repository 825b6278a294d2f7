"""Pillow's own objects carry records. `Image.open` stays as it is.

`load()` on a JPEG file leaves `DeferredPixels` in the image, and reading `Image.im` computes them. A method
that can record runs, unchanged, on a `_Recorder`, whose `im` does not.
"""

from __future__ import annotations

import functools
import io
import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Callable

import numpy as np
from PIL import Image, ImageFilter, ImagePalette

from .. import report, settings
from ..deferred import fetch, loading
from ..deferred import image as deferred
from ..deferred.image import SLOT, derived, has_alpha, holders, is_large, pixels_of, repays_copy
from ..deferred.pixels import FILTER_NAMES, HAS_ALPHA, UNUSUAL, DeferredPixels, SolidPixels, floats, ints
from ..engines.host import engine
from ..engines.host.pillow_memory import ALLOCATOR
from ..records import Declined, steps
from ..sources.pixels import PixelSource, from_array
from . import canvases, files
from .arguments import require
from .mechanics import Group, Moved, Patch, is_compiling, is_from_script, require_attributes

_LATE = (DeferredPixels, SolidPixels)
_COEFFICIENTS = {Image.Transform.AFFINE: 6, Image.Transform.PERSPECTIVE: 8}
_CONVERTS_TO = (None, "RGB", "L", "RGBA", "LA", "RGBa", "La")
_RESIZE_OPTIONS = [frozenset(("size", "resample", "box", "reducing_gap")[given:]) for given in range(5)]
_MOST_SKIPPED = 6  # a nearest resize that keeps fewer than one pixel in this many is done before a copy is

_jpeg_class: type | None = None  # its module is imported with the patches


def _im(original: Any) -> property:
    """Up to Pillow 10, `im` is a plain attribute."""
    ordinary = type(Image.core.new("L", (1, 1)))

    def get(self: Any) -> Any:
        state = self.__dict__
        pixels = state.get(SLOT)
        if type(pixels) is ordinary:
            return pixels
        if type(pixels) in _LATE:
            pixels = state[SLOT] = pixels.compute()
        return original.__get__(self) if original else pixels

    def set(self: Any, pixels: Any) -> None:
        self.__dict__[SLOT] = pixels
        if type(pixels) in _LATE:
            holders.add(self)

    return property(get, set)


def _has_new_palette(image: Any) -> bool:
    """Loading gives it to the C object."""
    return bool(image.palette and image.palette.dirty)


def _load(original: Any) -> Any:
    @functools.wraps(original)
    def load(self: Any) -> Any:
        pixels = self.__dict__.get(SLOT)
        if type(pixels) in _LATE and pixels.computed is None and not _has_new_palette(self):
            return pixels.pixel_access(self.readonly)
        return original(self)

    return load


def _is_unread_jpeg(image: Any) -> bool:
    return (
        type(image) is _jpeg_class
        and image.__dict__.get(SLOT) is None
        and settings.backend() == "npu"
        and deferred.is_supported
    )


def _load_jpeg(original: Any) -> Any:
    def load(self: Any, *args: Any, **kwargs: Any) -> Any:
        stock_load = original.__get__(self) if original else super(_jpeg_class, self).load  # type: ignore[arg-type]
        if args or kwargs or is_compiling() or not (_is_unread_jpeg(self) and self.tile and self.fp):
            return stock_load(*args, **kwargs)
        self.map = None
        try:
            self.im = loading.read_opened(self)
        except Declined as declined:
            reason = declined.reason
        else:
            self.tile, self.readonly = [], 0
            self.__exit__(None, None, None)  # closes the file if Pillow opened it
            return stock_load()
        with report.declined("decode", reason):
            return stock_load()

    assert _jpeg_class
    return functools.update_wrapper(load, _jpeg_class.load)  # type: ignore[attr-defined]


class _Recorder(Image.Image):
    """The same image, sharing all its attributes, except that `im` leaves the pixels deferred."""

    __slots__ = ("image",)

    def __init__(self, image: Image.Image) -> None:
        self.image, self.__dict__ = image, image.__dict__

    def load(self) -> Any:
        if type(self.__dict__.get(SLOT)) not in _LATE or _has_new_palette(self):
            self.image.load()

    @property
    def im(self) -> Any:
        pixels: Any = self.__dict__.get(SLOT)
        return pixels if type(pixels) in _LATE and pixels.computed is None else self.image.im

    @im.setter
    def im(self, pixels: Any) -> None:
        self.image.im = pixels

    def reduce(self, *args: Any, **kwargs: Any) -> Any:
        """`resize` calls it for a `reducing_gap`, and goes on with the result's `im`."""
        reduced = Image.Image.reduce(self.image, *args, **kwargs)  # JPEG 2000's own can be a number
        with suppress(Declined):
            reduced = deferred.defer(reduced) if is_large(reduced.size) else reduced
        return _Recorder(reduced)


class _ThumbnailRecorder(_Recorder):
    """`thumbnail` drafts the file, resizes, and takes the result's `im`."""

    __slots__ = ()

    def draft(self, *args: Any) -> Any:
        return self.image.draft(*args)

    def resize(self, *args: Any, **kwargs: Any) -> Any:
        return _Recorder(self.image.resize(*args, **kwargs))


def _can_record(image: Any) -> bool:
    """A user's subclass has to see the image itself."""
    if type(image.__dict__.get(SLOT)) in _LATE:
        kind = type(image)
        return (kind is Image.Image or kind is _jpeg_class or kind in files.classes) and not is_compiling()
    return (_is_unread_jpeg(image) or files.is_unread(image)) and not is_compiling()


def _has_effects(argument: Any) -> bool:
    """Whether Pillow's use of it cannot be repeated unseen."""
    return isinstance(argument, Iterator) or (callable(argument) and not isinstance(argument, type))


def _recording(
    accepts: Callable[..., object] | None = None, recorder: type[_Recorder] = _Recorder
) -> Callable[[Any], Any]:
    """`accepts` rules out arguments that would show the recorder, or its pixels, to code that is not ours."""

    def make(original: Any) -> Any:
        @functools.wraps(original)
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            if _can_record(self) and (accepts is None or accepts(*args, **kwargs)):
                try:
                    return original(recorder(self), *args, **kwargs)
                except TypeError as error:
                    # Another release may call its C code in a way that deferred pixels do not answer.
                    is_seen = is_from_script(error) or any(map(_has_effects, (*args, *kwargs.values())))
                    if is_seen and not any(kind.__name__ in str(error) for kind in _LATE):
                        raise
                with report.declined(original.__name__, UNUSUAL):
                    return original(self, *args, **kwargs)
            return original(self, *args, **kwargs)

        return method

    return make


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
        return _Recorder(image) if type(image).__module__.startswith("PIL.") else image
    else:
        is_worthwhile = repays_copy(image)
    return deferred.defer(image) if is_worthwhile else image


def _is_large_and_ordinary(image: Any) -> bool:
    return (
        not is_compiling()
        and is_large(image.size)
        and not _can_record(image)
        and image.mode in deferred.MODES
        and settings.backend() == "npu"
    )


def _resize(original: Any) -> Any:
    recording = _recording()(original)

    @functools.wraps(original)
    def resize(self: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_large_and_ordinary(self) and len(args) < 5 and _RESIZE_OPTIONS[len(args)].issuperset(kwargs):
            with suppress(Declined):
                self = _stand_in_for_resize(self, *args, **kwargs)
        return recording(self, *args, **kwargs)

    return resize


def _reduce(original: Any) -> Any:
    """Without alpha to premultiply, Pillow reduces an ordinary image as soon as it could be copied."""
    recording = _recording()(original)

    @functools.wraps(original)
    def reduce(self: Any, *args: Any, **kwargs: Any) -> Any:
        if has_alpha(self) and len(args) == 1 and not kwargs and _is_large_and_ordinary(self):
            with suppress(Declined):
                self = deferred.defer(self)
        return recording(self, *args, **kwargs)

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
                engine.require_core()
                return derived(Image.Image(), deferred.of_source(PixelSource(from_array(obj))))
        return original(obj, *args, **kwargs)

    return fromarray


def _is_plain_conversion(*args: Any, mode: Any = None, **options: Any) -> bool:
    return len(args) < 2 and not options and (args[0] if args else mode) in _CONVERTS_TO


def _is_table(*args: Any, lut: Any = None, **options: Any) -> bool:
    return not isinstance(args[0] if args else lut, Image.ImagePointHandler)


def _is_known_filter(*args: Any, filter: Any = None, **options: Any) -> bool:
    filter = args[0] if args else filter
    return filter is ImageFilter.SMOOTH or type(filter) in (ImageFilter.GaussianBlur, ImageFilter.SMOOTH)


def _attempting(operation: str, attempt: Callable[..., Any]) -> Callable[[Any], Any]:
    """For calls that hand the pixels to Pillow's C code, and so cannot run on a recorder."""

    def make(original: Any) -> Any:
        @functools.wraps(original)
        def method(*args: Any, **kwargs: Any) -> Any:
            if is_compiling() or not any(map(_is_deferrable, args[:2])):
                return original(*args, **kwargs)
            try:
                return attempt(*args, **kwargs)
            except TypeError as error:
                if is_from_script(error):
                    raise
                reason = UNUSUAL  # the arguments do not fit, which Pillow will say better
            except Declined as declined:
                reason = declined.reason
            with report.declined(operation, reason):
                return original(*args, **kwargs)

        return method

    return make


def _is_deferrable(value: Any) -> bool:
    return isinstance(value, Image.Image) and _can_record(value)


def _loaded_pixels(image: Image.Image) -> DeferredPixels:
    image.load()
    pixels = pixels_of(image)
    if pixels is None:
        raise Declined("other code has needed the pixels")
    return pixels


def _levels(color: Any, mode: str) -> tuple[int, int, int]:
    levels = (0, 0, 0) if color is None else color
    if mode != "RGB" and color is not None:
        level = color[0] if type(color) is tuple and len(color) == 1 and mode == "L" else color
        require(type(level) is int and 0 <= level < 256)
        return level, level, level
    if not (
        type(levels) is tuple and len(levels) == 3 and all(type(v) is int and 0 <= v < 256 for v in levels)
    ):
        try:
            return Image.new("RGB", (1, 1), color).getpixel((0, 0))  # type: ignore[return-value]
        except (ValueError, OverflowError, SystemError):
            raise Declined(UNUSUAL) from None
    return levels


def _transform(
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
    require(not files.is_unread(self), "Pillow copies the file's info before loading adds to it")
    require(isinstance(size, tuple))  # older releases refuse a list
    require(min(width, height) > 0 and isinstance(method, int) and method in _COEFFICIENTS)
    require(isinstance(resample, int) and resample in (0, 2, 3))
    matrix = floats(data, _COEFFICIENTS[method])
    step = steps.Warp(height, width, matrix, FILTER_NAMES[resample], _levels(fillcolor, self.mode))
    return derived(self, _loaded_pixels(self).then((step,)))


def _blend(im1: Any, im2: Any, alpha: Any) -> Image.Image:
    if type(im1) is not Image.Image or not _is_deferrable(im2):
        raise Declined("a blend of two pictures")
    return derived(im1, _loaded_pixels(im2).blended_with(vars(im1).get(SLOT), alpha))


def _tobytes(original: Any) -> Any:
    """NumPy makes its array from this."""

    @functools.wraps(original)
    def tobytes(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not args and not kwargs and _can_record(self):
            self.load()
            if (pixels := pixels_of(self)) and (pixels.mode, pixels.size) == (self.mode, self.size):
                return pixels.packed_bytes() or original(self)
        return original(self, *args, **kwargs)

    return tobytes


def _jpeg_plugin() -> None:
    global _jpeg_class
    from PIL import JpegImagePlugin

    _jpeg_class = JpegImagePlugin.JpegImageFile


def _start() -> None:
    file = io.BytesIO()
    with settings.using("PIL"):
        Image.new("RGB", (8, 8)).save(file, "JPEG")
        opened = Image.open(file)
        require_attributes(opened, SLOT, "_new", "tile", "decoderconfig", "decodermaxblock", "applist", "fp")
    require_attributes(ImagePalette.ImagePalette(), "dirty")
    deferred.is_supported = True


def _stop() -> None:
    deferred.is_supported = False
    deferred.compute_all()


class _PillowGroup(Group):
    def apply(self) -> None:
        _jpeg_plugin()
        if SLOT not in vars(Image.Image()):
            raise Moved(f"PIL.Image.Image.{SLOT}")
        super().apply()


_IMAGE, _RECORDS = "PIL.Image.Image", "Records a step on a deferred image"
_READS = "Runs a deferred image's record, and leaves it ready for more steps"

DEFERRAL = _PillowGroup(
    [
        Patch(f"{_IMAGE}.im", _im, "Computes a deferred image's pixels", is_addition=True),
        Patch(f"{_IMAGE}.load", _load, "Leaves a deferred image deferred"),
        Patch(
            "PIL.JpegImagePlugin.JpegImageFile.load",
            _load_jpeg,
            "Reads and checks a JPEG file, and defers its decoding",
            is_addition=True,
        ),
        *(
            Patch(f"{_IMAGE}.{name}", _recording(), _RECORDS)
            for name in ("copy", "crop", "transpose", "split", "getchannel")
        ),
        Patch(f"{_IMAGE}.resize", _resize, f"{_RECORDS}, or on a copy of a large ordinary one"),
        Patch(f"{_IMAGE}.reduce", _reduce, f"{_RECORDS}, or on a copy of a large one with alpha"),
        Patch(f"{_IMAGE}.thumbnail", _recording(recorder=_ThumbnailRecorder), _RECORDS),
        Patch("PIL.Image.fromarray", _fromarray, "Copies a large RGB array into a deferred image"),
        Patch(f"{_IMAGE}.convert", _recording(_is_plain_conversion), _RECORDS),
        Patch(f"{_IMAGE}.point", _recording(_is_table), _RECORDS),
        Patch(f"{_IMAGE}.filter", _recording(_is_known_filter), _RECORDS),
        Patch(f"{_IMAGE}.transform", _attempting("warp", _transform), _RECORDS),
        Patch("PIL.Image.blend", _attempting("blend", _blend), _RECORDS),
        *canvases.PATCHES,
        Patch(f"{_IMAGE}.histogram", _recording(), _READS),
        Patch(f"{_IMAGE}.tobytes", _tobytes, _READS),
    ],
    needs=("PIL.Image.core.new", "PIL.Image.core.fill", "PIL.ImageFilter.SMOOTH.filterargs", ALLOCATOR),
    start=_start,
    stop=_stop,
)
