"""Runs one of Pillow's methods, unchanged, on a stand-in for the image whose `im` stays deferred."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Callable

from PIL import Image

from .. import report, settings
from ..deferred import image as deferred
from ..deferred.image import SLOT, is_large
from ..deferred.pixels import DeferredPixels
from ..deferred.translation import UNUSUAL
from ..modes import is_compiling
from ..records import Declined
from . import files
from .mechanics import is_from_script


def has_new_palette(image: Any) -> bool:
    """Loading gives it to the C object."""
    return bool(image.palette and image.palette.dirty)


class Recorder(Image.Image):
    """The same image, sharing all its attributes, except that `im` leaves the pixels deferred."""

    __slots__ = ("image",)

    def __init__(self, image: Image.Image) -> None:
        self.image, self.__dict__ = image, image.__dict__

    def load(self) -> Any:
        if type(self.__dict__.get(SLOT)) is not DeferredPixels or has_new_palette(self):
            self.image.load()

    @property
    def im(self) -> Any:
        return deferred.pixels_of(self) or self.image.im

    @im.setter
    def im(self, pixels: Any) -> None:
        self.image.im = pixels

    def reduce(self, *args: Any, **kwargs: Any) -> Any:
        """`resize` calls it for a `reducing_gap`, and goes on with the result's `im`."""
        reduced = Image.Image.reduce(self.image, *args, **kwargs)  # JPEG 2000's own can be a number
        with suppress(Declined):
            reduced = deferred.defer(reduced) if is_large(reduced.size) else reduced
        return Recorder(reduced)


class ThumbnailRecorder(Recorder):
    """`thumbnail` drafts the file, resizes, and takes the result's `im`."""

    __slots__ = ()

    def draft(self, *args: Any) -> Any:
        return self.image.draft(*args)

    def resize(self, *args: Any, **kwargs: Any) -> Any:
        return Recorder(self.image.resize(*args, **kwargs))


def can_record(image: Any) -> bool:
    """A user's subclass has to see the image itself."""
    if type(image.__dict__.get(SLOT)) is DeferredPixels:
        is_pillows = type(image) is Image.Image or type(image) in files.loaders
        return is_pillows and deferred.is_supported and not is_compiling()
    return files.is_unread(image) and not is_compiling()


def is_large_and_ordinary(image: Any) -> bool:
    return (
        not is_compiling()
        and is_large(image.size)
        and not can_record(image)
        and image.mode in deferred.MODES
        and settings.backend() == "npu"
    )


def _has_effects(argument: Any) -> bool:
    """Whether Pillow's use of it cannot be repeated unseen."""
    return isinstance(argument, Iterator) or (callable(argument) and not isinstance(argument, type))


def recording(
    accepts: Callable[..., object] | None = None, recorder: type[Recorder] = Recorder
) -> Callable[[Any], Any]:
    """`accepts` rules out arguments that would show the recorder, or its pixels, to code that is not ours."""

    def make(original: Any) -> Any:
        @functools.wraps(original)
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            if can_record(self) and (accepts is None or accepts(*args, **kwargs)):
                try:
                    return original(recorder(self), *args, **kwargs)
                except TypeError as error:
                    # Another release may call its C code in a way that deferred pixels do not answer.
                    is_seen = is_from_script(error) or any(map(_has_effects, (*args, *kwargs.values())))
                    if is_seen and DeferredPixels.__name__ not in str(error):
                        raise
                with report.declined(original.__name__, UNUSUAL):
                    return original(self, *args, **kwargs)
            return original(self, *args, **kwargs)

        return method

    return make
