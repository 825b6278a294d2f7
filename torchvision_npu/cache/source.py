"""A source that reads an entry in place of a file, and fills that entry when it misses."""

from __future__ import annotations

from ..records.source import Instructions, Reading, Region, Source
from ..sources.jpeg import JpegSource
from .format import Entry
from .store import HIT, MISS, Cache


class CachedSource(Source):
    """Only the host's full-sized decoding asks the cache, so a hit cannot change where a sample is made."""

    is_file = True

    def __init__(
        self, file: Source, cache: Cache, entry: Entry | None = None, is_filling: bool = False
    ) -> None:
        """A JPEG may come without its entry. Any other file's hit has been counted."""
        self._file, self._cache, self._entry, self._is_filling = file, cache, entry, is_filling
        self.size, self.channels, self.nbytes = file.size, file.channels, file.nbytes
        self.jpeg, self.can_shrink = file.jpeg, file.can_shrink

    def in_color(self) -> Source:
        return CachedSource(JpegSource(self.jpeg), self._cache, self._entry)

    def _as_stored(self) -> Source:
        """A gray JPEG's entry is gray, even if it is wanted in colour."""
        return JpegSource(self.jpeg, self.jpeg.channels) if self.jpeg else self._file

    def read(self, region: Region, shrink: int = 1) -> Reading:
        if shrink == 1 and self._entry is None:
            self._entry = self._cache.entry(self.jpeg.data, "core", (*self.size, self.jpeg.channels))
        if shrink > 1 or (entry := self._entry) is None:
            return self._file.read(region, shrink)
        spreading: Instructions = (("channels", self.channels),)
        if not self._is_filling:
            return Reading((entry.reading(region), *spreading), (HIT,) if self.jpeg else (), self._after_miss)
        decoding, operations, _ = self._as_stored().read(self.whole)
        filling = *decoding, self._cache.writing(entry), ("crop", *region), *spreading
        return Reading(filling, (*operations, MISS), self._after_failed_filling)

    def _after_miss(self, status: int) -> Source:
        assert self._entry
        if self._cache.wants(self._entry) and self._cache.reserve(self._entry, self._as_stored()):
            return CachedSource(self._file, self._cache, self._entry, is_filling=True)
        return self._file

    def _after_failed_filling(self, status: int) -> Source:
        assert self._entry
        self._cache.abandon(self._entry, status)
        return self._file
