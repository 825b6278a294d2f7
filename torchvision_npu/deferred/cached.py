"""Gives opened files their pixels from the cache, if the user has asked for one."""

from __future__ import annotations

import functools
import io
import os
from time import perf_counter
from typing import IO, Any, Callable

from PIL import Image

from .. import report, settings
from ..cache import HIT, MISS, Cache, CachedSource
from ..engines.host import engine
from ..engines.host.run import AS_PICTURE, run
from ..native import core
from ..reasons import Cure, Reason
from ..records import Declined
from ..records.source import Source
from ..sources.jpeg import JpegSource
from ..sources.jpeg_header import NOT_JPEG, Jpeg, naming_errors
from ..sources.pillow_file import PillowSource
from ..sources.pixels import from_pillow
from . import fetch
from . import image as deferred
from .image import of_source
from .pixels import LatePixels

MODES = "RGB", "RGBA", "L", "P"
UNCACHED = Reason(NOT_JPEG, Cure.CACHE)  # for a format that the cache holds
NOT_CACHED = "it is not in the cache"


def current() -> Cache | None:
    """The environment is read once for each batch."""
    batch = fetch.current()
    if batch.is_idle or batch.cache is ...:
        parent = os.environ.get(settings.CACHE)
        batch.cache = _cache(parent, os.environ.get(settings.CACHE_GB)) if parent else None
    return batch.cache


@functools.cache
def _cache(*variables: str | None) -> Cache | None:
    """Without the core there is none, and the user has been told what that costs."""
    parent = settings.cache_folder()
    return Cache(parent, settings.cache_bound(), fetch.warn) if parent and engine.has_core else None


def jpeg_source(file: Jpeg, channels: int = 3) -> Source:
    cache = current()
    return (
        CachedSource(JpegSource(file, file.channels), cache, None, channels)
        if cache
        else JpegSource(file, channels)
    )


def open_as_rgb(file: bytes | IO[bytes], name: str, reason: str) -> Image.Image:
    """For a file that the host engine has declined. Pillow's `load` asks the cache."""
    deferred.begin_use()
    with naming_errors(name), settings.using("npu"):
        image = Image.open(io.BytesIO(file) if isinstance(file, bytes) else file)
        if image.format in ("PNG", "WEBP") or (image.format == "JPEG" and image.info.get("progressive")):
            return image.convert("RGB")
        with report.declined("decode", reason), settings.using("PIL"):
            return image.convert("RGB")


def _read_whole(source: Source, mode: str) -> Any:
    (picture,) = run([(source, (), AS_PICTURE, ())])
    return Image.frombytes(mode, picture.size, picture.tobytes()).im


class CachedPixels(LatePixels):
    """For RGBA, which takes no steps. Converted to RGB, as datasets do, it is read only where cropped."""

    def __init__(self, source: Source) -> None:
        super().__init__("RGBA", source.size[::-1])
        self._source: Source | None = source

    def _compute(self) -> Any:
        source = self._source
        if source is None:
            return self.computed  # by another thread, just now
        pixels = vars(self).setdefault("computed", _read_whole(source, self.mode))
        self._source = None
        return pixels

    def convert(self, mode: str, *dither: Any) -> Any:
        if mode == "RGB" and (source := self._source) and self.computed is None:
            return of_source(source)
        return self.compute().convert(mode, *dither)


def pixels_for(
    image: Image.Image, data: bytes, method: str, decode: Callable[[], tuple[Image.Image, int]]
) -> tuple[Any, int]:
    """A value for the `im` of an unread file, and the offset at which its pixels end. Declines if not cached.

    `decode` gives both from `data` alone, at any time, or declines. `method` names all else that it uses.
    """
    started, cache, mode = perf_counter(), current(), image.mode
    if not 0 < min(image.size) <= max(image.size) <= core.LONGEST_SIDE:
        raise Declined("the image is empty or too long")
    shape = image.height, image.width, len(mode)
    entry = cache and cache.entry(data, f"{method} {mode}", shape)
    if not (cache and entry):
        raise Declined(NOT_CACHED)

    def decode_now() -> Image.Image:
        with settings.using("PIL"), report.declined("decode", NOT_CACHED):
            decoded, entry.end = decode()
        return decoded

    if entry.read_end():
        report.note(HIT, "host", started)
        source = CachedSource(PillowSource(decode_now, shape[:2], min(shape[2], 3), len(data)), cache, entry)
        if mode == "P":  # Pillow is about to give the pixels their palette
            return _read_whole(source, mode), entry.end
        return CachedPixels(source) if mode == "RGBA" else of_source(source, mode), entry.end
    if not cache.wants(entry):
        raise Declined(NOT_CACHED)
    try:
        picture = from_pillow(decoded := decode_now())
    except Declined as declined:
        report.note(MISS, "host", reason=declined.reason)
        raise Declined(NOT_CACHED) from None
    if cache.reserve(entry, lambda: picture):
        (outcome,), seconds = core.run(((("pixels", picture), cache.writing(entry)),))
        if isinstance(outcome, int):
            cache.abandon(entry, outcome)
        else:
            report.note_all([(MISS, "host", "", 1, seconds["write_entry"])])
    return decoded.im, entry.end
