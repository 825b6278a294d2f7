"""One image's file in the cache: its name, a header, a checksum for each band of rows, and the rows."""

from __future__ import annotations

import errno
import os
import platform
import struct
from hashlib import sha256, shake_256
from typing import Any

import numpy as np
import PIL
from PIL import features

from ..engines.host.native import core
from ..records.source import Region

VERSION = 1
PREFIX = b"TVNPUPIX" + struct.pack("<I", VERSION)
HEADER_SIZE = 64
# A link is not followed, and a pipe in an entry's place does not hang its reader.
OPEN_FLAGS = os.O_NOFOLLOW | os.O_NONBLOCK

# Not the package's version. Changing it discards every user's entries, so only a fix of wrong pixels may.
_OUR_DECODER = "0.1.0"
_FIELDS = struct.Struct("<12sIIIQ")  # prefix, width, height, bytes for each pixel, end
_BAND_ROWS, _SUM_SIZE, _HASH_KEY_SIZE = 8, 8, 4096


def decoders() -> tuple[object, ...]:
    """The version of everything that can decide a pixel."""
    libraries = map(features.version, ("jpg", "libjpeg_turbo", "zlib", "webp"))
    return _OUR_DECODER, core.LIBJPEG_TURBO, PIL.__version__, *libraries, platform.machine()


class Keys:
    def __init__(self, secret: bytes) -> None:
        self.secret, self.hash = secret, shake_256(secret).digest(_HASH_KEY_SIZE)
        self.decoders = sha256(secret + repr((VERSION, decoders())).encode()).digest()


class Entry:
    """The file need not exist. Whatever is read from it is checked first."""

    def __init__(
        self, folder: str, keys: Keys, data: bytes, method: str, shape: tuple[int, int, int]
    ) -> None:
        self.keys, self.shape = keys, shape
        height, width, pixel_size = shape
        how = f"{method} {shape} {len(data)}\n".encode()
        self.key = key = sha256(keys.decoders + how + core.digest_blocks(data, keys.hash)).digest()
        self.bands = width, height, pixel_size, keys.hash, int.from_bytes(key[16:24], "little")
        self.rows_at = HEADER_SIZE + -(-height // _BAND_ROWS) * _SUM_SIZE
        self.size = self.rows_at + height * width * pixel_size
        self.name = f"{key[:16].hex()}-{self.size}"
        self.path = f"{folder}/{self.name}"

    def read(self, region: Region | None) -> Any:
        """The region's picture, or else the header. None unless the header and the bands read are sound."""
        try:
            file = os.open(self.path, os.O_RDONLY | OPEN_FLAGS)
        except OSError:
            return None
        try:
            head = os.pread(file, self.rows_at, 0)
            if len(head) < self.rows_at or head[32:HEADER_SIZE] != sha256(self.key + head[:32]).digest():
                return None
            return (
                core.read_bands(self.bands, file, self.rows_at, head[HEADER_SIZE:], region)
                if region
                else head
            )
        except OSError:
            return None
        finally:
            os.close(file)

    def end(self) -> int | None:
        """Where the pixels end in the image's own file. None unless the entry's header is sound."""
        head = self.read(None)
        return _FIELDS.unpack_from(head)[-1] if head else None

    def write(self, file: int, pixels: np.ndarray, end: int) -> None:
        """In place. Two writers of one entry write the same bytes, so neither spoils the other's."""
        fields = _FIELDS.pack(PREFIX, *self.bands[:3], end)
        sums = core.sum_bands(self.bands, (pixels.ctypes.data, pixels.size))
        if os.pwritev(file, (fields, sha256(self.key + fields).digest(), sums, pixels.data), 0) != self.size:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
