"""A PNG file. The core decodes those with 8 bits a value that are not interlaced."""

from __future__ import annotations

import ctypes
import mmap
import struct
from typing import IO

from PIL import Image

from ..native import core
from ..reasons import Cure, Reason
from ..records import Declined
from .file import FAULTY, FileSource, missing

_HEAD = 33  # the signature and the header's chunk
_COLOR_TYPES = {"L": 0, "RGB": 2, "P": 3, "LA": 4, "RGBA": 6}  # by Pillow's raw modes with 8 bits a value
_UNCOVERED = Reason("a PNG that is interlaced, or has other than 8 bits a value", Cure.CACHE)
_READ_AT_ONCE = 1 << 20


class PngSource(FileSource):
    format = "PNG"

    def __init__(
        self, data: bytes, mode: str, size: tuple[int, int], offset: int, raw_mode: str, *interlace: int
    ) -> None:
        """The arguments are those of Pillow's decoder. `offset` is that of the first IDAT chunk's content."""
        super().__init__(data, mode, size)
        self._offset, self._arguments = offset, (raw_mode, *interlace)
        self.method = f"png {(offset, *self._arguments)}"
        if raw_mode != mode or interlace:
            self.why_pillow = _UNCOVERED
        elif not core.LIBDEFLATE:
            self.why_pillow = missing("libdeflate")
        elif not self._find_end(data):
            self.why_pillow = FAULTY

    def _find_end(self, data: bytes | ctypes.Array[ctypes.c_char]) -> bool:
        """Also tells whether the core sees the picture that Pillow did when it opened the file."""
        start, self.end = core.find_png_stream(data)
        header = struct.pack(">IIBB", *self.size[::-1], 8, _COLOR_TYPES[self.mode])
        return start == self._offset and data[16:26] == header

    def with_core(self) -> core.Picture | None:
        return core.decode_png(self.data)

    def with_pillow(self) -> Image.Image:
        data, parts, at = self.data, [], self._offset - 8
        while data[at + 4 : at + 8] == b"IDAT":
            self.end = at + 8 + struct.unpack_from(">I", data, at)[0]
            parts.append(data[at + 8 : self.end])
            at = self.end + 4
        if not parts or at + 8 > len(data):
            raise Declined(FAULTY)
        # A stream that ends early passes or fails by how the decoder is fed. It leaves this corner unset.
        (height, width), stream = self.size, b"".join(parts)
        corner = max(0, width - 2), max(0, height - 2), width, height
        image = self._decoded(stream, "zip", *self._arguments, fill=91)
        if bytes([91] * len(self.mode)) in (last := image.crop(corner).tobytes()) and (
            last != self._decoded(stream, "zip", *self._arguments).crop(corner).tobytes()
        ):
            raise Declined(FAULTY)
        return image

    def decode_in_place(self, stream: IO[bytes], most: int) -> mmap.mmap:
        """In place of `data`, reads the file into the very memory that then holds its pixels."""
        if self.why_pillow not in ("", FAULTY):  # `data` was only the file's start
            raise Declined(self.why_pillow)
        try:
            stream.seek(0, 2)
            size = min(most, stream.tell())
            stream.seek(0)
            room = mmap.mmap(-1, core.png_room(bytes(stream.read(_HEAD)), size), mmap.MAP_PRIVATE)
            file = (ctypes.c_char * size).from_buffer(room, len(room) - size)
            stream.seek(0)
            room.seek(-size, 2)
            while part := stream.read(min(_READ_AT_ONCE, len(room) - room.tell())):
                room.write(part)
        except (OSError, ValueError, TypeError):
            raise Declined(FAULTY) from None
        memory = ctypes.addressof(file) + size - len(room), len(room)
        if not (self._find_end(file) and core.decode_png_in_place(memory, size)):
            raise Declined(FAULTY)
        return room
