"""Gives opened files their pixels from the cache, if the user has asked for one."""

from __future__ import annotations

import functools
import io
import os
from time import perf_counter
from typing import IO, Any, Callable

import numpy as np
from PIL import Image
from torch.utils.data import get_worker_info

from .. import report, settings
from ..cache import HIT, Cache, Writer
from ..engines import host
from ..engines.host.cached_sources import CachedJpegSource, EntrySource, fill
from ..engines.host.native import core
from ..engines.host.sources import JpegSource
from ..records import Declined
from ..records.jpeg import Jpeg, naming_errors
from . import fetch
from . import image as deferred
from .image import of_source
from .pixels import LatePixels

MODES = "RGB", "RGBA", "L", "P"
NOT_CACHED = "it is not in the cache"


def current() -> Cache | None:
    parent = os.environ.get(settings.CACHE)
    return _cache(parent, os.environ.get(settings.CACHE_GB)) if parent else None


@functools.cache
def _cache(*variables: str | None) -> Cache | None:
    """Without the core there is none, and the user has been told what that costs."""
    parent = settings.cache_folder()
    return Cache(parent, settings.cache_bound(), fetch.warn) if parent and host.engine.has_core else None


def _writer() -> Writer | None:
    """For a loader without workers. Workers use the spare cores themselves."""
    batch = fetch.current()
    if not (batch.cache_writer or batch.is_idle or get_worker_info()) and len(os.sched_getaffinity(0)) > 1:
        batch.cache_writer = Writer()
    return batch.cache_writer if batch.cache_writer and batch.cache_writer.is_usable else None


def jpeg_source(file: Jpeg, channels: int = 3) -> JpegSource:
    cache = current()
    return CachedJpegSource(file, channels, cache, _writer) if cache else JpegSource(file, channels)


def open_as_rgb(file: bytes | IO[bytes], name: str, reason: str) -> Image.Image:
    """For a file that the host engine has declined. Pillow's `load` asks the cache."""
    deferred.begin_use()
    with naming_errors(name), settings.using("npu"):
        image = Image.open(io.BytesIO(file) if isinstance(file, bytes) else file)
        if image.format in ("PNG", "WEBP") or (image.format == "JPEG" and image.info.get("progressive")):
            return image.convert("RGB")
        with report.declined("decode", reason), settings.using("PIL"):
            return image.convert("RGB")


def _read_whole(source: EntrySource, mode: str) -> Any:
    size = source.size[::-1]
    return Image.frombytes(mode, size, source.read((0, 0, *size), 1).tobytes()).im


class CachedPixels(LatePixels):
    """For RGBA, which takes no steps. Converted to RGB, as datasets do, it is read only where cropped."""

    def __init__(self, source: EntrySource) -> None:
        super().__init__("RGBA", source.size[::-1])
        self._source: EntrySource | None = source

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
    fresh: list[Image.Image] = []

    def decode_rows(keep: Callable[[Image.Image], None] = lambda _: None) -> tuple[np.ndarray, int]:
        with settings.using("PIL"), report.declined("decode", NOT_CACHED):
            decoded, end = decode()
        keep(decoded)
        return np.frombuffer(decoded.tobytes(), np.uint8).reshape(shape), end

    if (end := entry.end()) is not None:
        report.note(HIT, "host", started)
        source = EntrySource(cache, entry, decode_rows, len(data))
        if mode == "P":  # Pillow is about to give the pixels their palette
            return _read_whole(source, mode), end
        return CachedPixels(source) if mode == "RGBA" else of_source(source, mode), end
    if decoded := fill(cache, entry, lambda: decode_rows(fresh.append)):
        return fresh[0].im, decoded[1]
    raise Declined(NOT_CACHED)
