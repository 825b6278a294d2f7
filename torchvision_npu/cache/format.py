"""One image's file in the cache: its name, a header, a checksum for each band of rows, and the rows."""

from __future__ import annotations

import os
import platform
import struct
from hashlib import sha256, shake_256

import PIL
from PIL import features

from ..native import core
from ..records.source import Instruction, Region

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
        self.rows_at = HEADER_SIZE + -(-height // _BAND_ROWS) * _SUM_SIZE
        self.size = self.rows_at + height * width * pixel_size
        self.name = f"{key[:16].hex()}-{self.size}"
        self.path = f"{folder}/{self.name}"
        self.end = 0  # where the pixels end in the image's own file

    def _header(self) -> bytes:
        height, width, pixel_size = self.shape
        fields = _FIELDS.pack(PREFIX, width, height, pixel_size, self.end)
        return fields + sha256(self.key + fields).digest()

    def _arguments(self) -> Instruction:
        (height, width, pixel_size), salt = self.shape, int.from_bytes(self.key[16:24], "little", signed=True)
        return os.fsencode(self.path), self._header(), self.keys.hash, salt, width, height, pixel_size

    def reading(self, region: Region) -> Instruction:
        return "read_entry", *self._arguments(), *region

    def writing(self, modified: int) -> Instruction:
        return "write_entry", *self._arguments(), modified

    def read_end(self) -> bool:
        """Takes `end` from the entry's header, if that is sound."""
        try:
            with open(os.open(self.path, os.O_RDONLY | OPEN_FLAGS), "rb", buffering=0) as file:
                head = os.pread(file.fileno(), self.rows_at, 0)
        except OSError:
            return False
        self.end = _FIELDS.unpack_from(head)[-1] if len(head) == self.rows_at else 0
        return len(head) == self.rows_at and head[:HEADER_SIZE] == self._header()
