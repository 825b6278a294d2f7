"""A source that reads an entry in place of a file, and fills that entry when it misses."""

from __future__ import annotations

import copy

from ..native import core
from ..records.source import Instructions, Region, Source
from ..sources.pixels import picture_from
from .format import Entry
from .store import HIT, MISS, Cache

_FROM_ENTRY, _FILLING, _FROM_FILE = range(3)


class CachedSource(Source):
    """Only the host's full-sized decoding asks the cache, so a hit cannot change where a sample is made."""

    is_file = True
    _latest = _next = _FROM_ENTRY

    def __init__(self, file: Source, cache: Cache, entry: Entry | None = None, channels: int = 0) -> None:
        """A JPEG may come without its entry. Any other file's hit has been counted."""
        self._file, self._cache, self._entry, self._counts_hits = file, cache, entry, bool(file.jpeg)
        self.size, self.nbytes, self.jpeg, self.can_shrink = (
            file.size,
            file.nbytes,
            file.jpeg,
            file.can_shrink,
        )
        self.channels = channels or file.channels

    def in_color(self) -> Source:
        return CachedSource(copy.copy(self._file), self._cache, self._entry, 3)

    def _whole(self) -> Instructions:
        return self._file.read((0, 0, *self.size[::-1]), 1)

    def read(self, region: Region, shrink: int) -> Instructions:
        file = self._file
        if shrink == 1 and self._entry is None:
            self._entry = self._cache.entry(self.jpeg.data, "core", (*self.size, file.channels))
        entry = self._entry if shrink == 1 else None
        self._latest, self._next = self._next if entry else _FROM_FILE, _FROM_ENTRY
        if entry and self._latest == _FROM_ENTRY:
            self.operations, instructions = (HIT,) * self._counts_hits, (entry.reading(region),)
        elif entry and self._latest == _FILLING:
            instructions = *self._whole(), self._cache.writing(entry), ("crop", *region)  # type: ignore[assignment]
            self.operations = *file.operations, MISS
        else:
            instructions, self.operations = file.read(region, shrink), file.operations  # type: ignore[assignment]
        return (
            instructions if self.channels == file.channels else (*instructions, ("channels", self.channels))
        )

    def recover(self, status: int) -> None:
        entry, self._next = self._entry, _FROM_FILE
        if entry and self._latest == _FROM_ENTRY:
            if self._cache.wants(entry) and self._cache.reserve(entry, lambda: picture_from(self._whole())):
                self._next = _FILLING
        elif entry and self._latest == _FILLING:
            self._cache.abandon(entry, status)
        else:
            self._file.recover(status)
            picture: core.Picture = self._file.picture
            self.picture, self._file.picture = (
                picture_from((("pixels", picture), ("channels", self.channels))),
                None,
            )
            self.can_shrink = False
