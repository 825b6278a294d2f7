"""One image's file in the cache: a header, a checksum for each band of rows, and the rows."""

from __future__ import annotations

import errno
import hashlib
import os
import struct

import numpy as np

from ....records.source import Region
from ..native import core

VERSION = 1
MAGIC = b"TVNPUPIX"
PREFIX = MAGIC + struct.pack("<I", VERSION)
HASH_KEY_SIZE = 4096
# A link is not followed, and a pipe in an entry's place does not hang its reader.
OPEN_FLAGS = os.O_NOFOLLOW | os.O_NONBLOCK

_FIELDS = struct.Struct("<12sIIIQ")  # prefix, width, height, bytes for each pixel, end
_HEADER_SIZE = _FIELDS.size + hashlib.sha256().digest_size
_BAND_ROWS, _SUM_SIZE = 8, 8


class Entry:
    """The file need not exist. Whatever is read from it is checked first."""

    def __init__(self, folder: str, key: bytes, hash_key: bytes, shape: tuple[int, int, int]) -> None:
        self.key, self.hash_key, self.shape = key, hash_key, shape
        height, width, pixel_size = shape
        self._bands = width, height, pixel_size, hash_key, int.from_bytes(key[16:24], "little")
        self._rows_at = _HEADER_SIZE + -(-height // _BAND_ROWS) * _SUM_SIZE
        self.size = self._rows_at + height * width * pixel_size
        self.name = f"{key[:16].hex()}-{self.size}"
        self.path = f"{folder}/{self.name}"

    def _header(self, end: int) -> bytes:
        fields = _FIELDS.pack(PREFIX, *self._bands[:3], end)
        return fields + hashlib.sha256(self.key + fields).digest()

    def _fetch(self, region: Region | None) -> tuple[int | None, core.Picture | None]:
        try:
            file = os.open(self.path, os.O_RDONLY | OPEN_FLAGS)
        except OSError:
            return None, None
        try:
            head = os.pread(file, self._rows_at, 0)
            if len(head) == self._rows_at and head.startswith(
                self._header(end := _FIELDS.unpack_from(head)[-1])
            ):
                return end, region and core.read_bands(
                    self._bands, file, self._rows_at, head[_HEADER_SIZE:], region
                )
        except OSError:
            pass
        finally:
            os.close(file)
        return None, None

    def end(self) -> int | None:
        """Where the pixels end in the image's own file. None unless the entry's header is sound."""
        return self._fetch(None)[0]

    def read(self, region: Region) -> core.Picture | None:
        """None unless the header and every band that the region touches are sound."""
        return self._fetch(region)[1]

    def write(self, file: int, pixels: np.ndarray, end: int) -> None:
        """In place. Two writers of one entry write the same bytes, so neither spoils the other's."""
        parts = self._header(end), core.sum_bands(self._bands, (pixels.ctypes.data, pixels.size)), pixels.data
        if os.pwritev(file, parts, 0) != self.size:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
