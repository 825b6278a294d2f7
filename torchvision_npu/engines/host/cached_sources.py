"""Sources that read their rows from the cache. Each keeps its file's bytes, in case the entry fails it."""

from __future__ import annotations

from time import perf_counter
from typing import Any, Callable

import numpy as np

from ... import report
from ...cache import HIT, MISS, Cache, Entry, Writer
from ...records import Declined
from ...records.jpeg import DAMAGED, Jpeg
from ...records.source import Region
from . import pillow_memory
from .native import core
from .sources import JpegSource

Decode = Callable[[], tuple[np.ndarray, int]]  # gives an entry's pixels, and where they end in the file


def fill(
    cache: Cache, entry: Entry, decode: Decode, writer: Writer | None = None
) -> tuple[np.ndarray, int] | None:
    """After a miss. Calls `decode`, which may decline, only if the cache wants its result."""
    if not cache.wants(entry):
        return None
    try:
        decoded = decode()
    except Declined as declined:
        report.note(MISS, "host", reason=str(declined))
        return None
    if writer:
        writer.submit(entry.key, decoded[0], lambda: cache.put(entry, *decoded))
    else:
        cache.put(entry, *decoded)
    return decoded


def _picture(pixels: np.ndarray, region: Region) -> core.Picture:
    left, top, width, height = region
    part = pixels[top : top + height, left : left + width]
    if part.shape[2] == 4:
        return core.Picture(part.tobytes(), width, height)
    return core.load(part.ctypes.data, part.shape, part.strides)


class CachedJpegSource(JpegSource):
    """Only the host's full-sized decoding asks the cache, so a hit cannot change where a sample is made."""

    def __init__(self, jpeg: Jpeg, channels: int, cache: Cache, writer: Callable[[], Writer | None]) -> None:
        super().__init__(jpeg, channels)
        self._cache, self._writer = cache, writer

    def in_color(self) -> JpegSource:
        return CachedJpegSource(self.jpeg, 3, self._cache, self._writer)

    def _decode(self, region: Region, shrink: int) -> core.Picture:
        picture = self._through_cache(region) if shrink == 1 else None
        return picture or super()._decode(region, shrink)

    def decode_for_pillow(self, mode: str) -> Any:
        picture = self._through_cache((0, 0, *self.size[::-1]))
        if not picture:
            return super().decode_for_pillow(mode)
        pixels, rows = pillow_memory.allocate(mode, picture.size)
        picture.store_pixels(rows)
        return pixels

    def _through_cache(self, region: Region) -> core.Picture | None:
        started = perf_counter()
        entry = self._cache.entry(self.jpeg.data, "core", (*self.size, self.jpeg.channels))
        if entry is None:
            return None
        if picture := entry.read(region):
            report.note(HIT, "host", started)
        elif (writer := self._writer()) and writer.latest and writer.latest[0] == entry.key:
            report.note(HIT, "host")
            picture = _picture(writer.latest[1], region)
        elif decoded := fill(self._cache, entry, lambda: self._decode_all(entry.shape), writer):
            picture = _picture(decoded[0], region)
        if picture and picture.channels != self.channels:
            return picture.with_channels(self.channels)
        return picture

    def _decode_all(self, shape: tuple[int, int, int]) -> tuple[np.ndarray, int]:
        started, pixels = perf_counter(), np.empty(shape, np.uint8)
        try:
            core.decode_into(self.jpeg.data, shape[2], (pixels.ctypes.data, pixels.size))
        except core.JpegError:
            raise Declined(DAMAGED) from None
        report.note("decode", "host", started)
        return pixels, 0


class EntrySource:
    """A file that only Pillow decodes, whose entry shows that it does so without fault."""

    jpeg = None
    has_many_crops = was_decoded = False

    def __init__(self, cache: Cache, entry: Entry, decode: Decode, nbytes: int) -> None:
        self._cache, self._entry, self._decode = cache, entry, decode
        self._decoded: np.ndarray | None = None  # once the entry has failed
        self.size, self.nbytes = entry.shape[:2], nbytes
        self.channels = min(entry.shape[2], 3)

    @property
    def is_decoded(self) -> bool:
        return self._decoded is not None

    def read(self, region: Region, shrink: int) -> core.Picture:
        """Alpha, if there is any, is in the spare byte."""
        if self._decoded is None:
            started = perf_counter()
            if picture := self._entry.read(region):
                report.note(HIT, "host", started, calls=0)
                return picture
            self._decoded = (fill(self._cache, self._entry, self._decode) or self._decode())[0]
            self.nbytes += self._decoded.size
        return _picture(self._decoded, region)
