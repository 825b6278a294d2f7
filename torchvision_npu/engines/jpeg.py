"""Reads just enough of a JPEG file to tell its size, and whether an engine may decode it later."""

from __future__ import annotations

import io
import re
from dataclasses import dataclass

from PIL import Image, UnidentifiedImageError

from ..steps import Size
from . import Declined

_SEQUENTIAL_FRAMES = (0xC0, 0xC1)
_PROGRESSIVE_FRAME = 0xC2
_START_OF_SCAN = 0xDA
_APP1 = 0xE1
# Huffman and quantisation tables, the restart interval, comments, and application data.
_SKIPPED = frozenset((0xC4, 0xDB, 0xDD, 0xFE, *range(0xE0, 0xF0)))
_MARKER_IN_SCAN = re.compile(rb"\xff[^\x00\xd0-\xd7]")


@dataclass
class Jpeg:
    """An 8-bit, single-scan, Huffman-coded JPEG file with 1 or 3 components."""

    data: bytes
    name: str  # for messages
    size: Size
    sampling: tuple[tuple[int, int], ...]  # each component's (horizontal, vertical) factors
    has_exif: bool
    scan_start: int

    def require_whole(self) -> None:
        marker = _MARKER_IN_SCAN.search(self.data, self.scan_start)
        if not marker or marker.group() != b"\xff\xd9":
            raise Declined("the JPEG's data is cut short or interrupted")


def parse(data: bytes, name: str) -> Jpeg:
    """Declines every other kind of file."""
    if not data.startswith(b"\xff\xd8\xff"):
        raise Declined("not a JPEG file")
    at, frame, has_exif = 2, b"", False
    while at + 4 <= len(data) and data[at] == 0xFF:
        marker, start = data[at + 1], at + 4
        at += 2 + max(data[at + 2] << 8 | data[at + 3], 2)
        if marker in _SKIPPED:
            has_exif |= marker == _APP1 and data.startswith(b"Exif", start)
        elif marker in _SEQUENTIAL_FRAMES and not frame:
            frame = data[start:at]
        elif marker == _START_OF_SCAN and len(frame) > 5 and at < len(data):
            size = frame[1] << 8 | frame[2], frame[3] << 8 | frame[4]
            if frame[0] != 8 or frame[5] not in (1, 3):
                raise Declined("a JPEG that is not 8-bit gray or three-channel")
            if data[start] != frame[5] or not all(size):
                break
            return Jpeg(data, name, size, tuple(divmod(both, 16) for both in frame[7::3]), has_exif, at)
        elif marker == _PROGRESSIVE_FRAME:
            raise Declined("a progressive JPEG")
        else:
            break
    raise Declined("not a single-scan baseline JPEG")


def open_with_pillow(data: bytes, name: str) -> Image.Image:
    """Decodes any image file to RGB. Errors keep Pillow's types, and name the file."""
    try:
        return Image.open(io.BytesIO(data)).convert("RGB")
    except UnidentifiedImageError:
        raise UnidentifiedImageError(f"cannot identify image file {name!r}") from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        if len(error.args) == 1:
            error.args = (f"{error.args[0]}: {name!r}",)
        raise
