"""Reads just enough of a JPEG file to tell its size, and whether an engine may decode it later."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from ..records import Declined
from ..records.steps import Size
from . import exif

SIGNATURE = b"\xff\xd8\xff"
NOT_JPEG = "not a JPEG file"
END_OF_IMAGE = b"\xff\xd9"
_BASELINE_FRAME = 0xC0
_PROGRESSIVE_FRAME = 0xC2
_FRAMES = _BASELINE_FRAME, 0xC1, _PROGRESSIVE_FRAME
_START_OF_SCAN = 0xDA
_HUFFMAN_TABLES = 0xC4
_TABLES = _HUFFMAN_TABLES, 0xDB
_APP0, _APP1, _APP14 = 0xE0, 0xE1, 0xEE
# Huffman and quantisation tables, the restart interval, comments, and application data.
_SKIPPED = frozenset((0xC4, 0xDB, 0xDD, 0xFE, *range(0xE0, 0xF0)))
_MARKER_IN_SCAN = re.compile(rb"\xff[^\x00\xd0-\xd7]")


@dataclass
class Jpeg:
    """An 8-bit, Huffman-coded JPEG file with 1 or 3 components, progressive or with a single scan."""

    data: bytes
    name: str  # for messages
    size: Size
    frame: bytes  # the frame header's contents
    segments: list[tuple[int, int, int]]  # marker, start and end of everything before the scan
    scan_start: int
    is_progressive: bool

    def find_end(self) -> int | None:
        """For a build without the core, which alone can check a progressive file."""
        marker = not self.is_progressive and _MARKER_IN_SCAN.search(self.data, self.scan_start)
        return marker.end() if marker and marker.group() == END_OF_IMAGE else None

    def cut_at(self, end: int) -> Jpeg:
        """Cameras append data after the picture, even further pictures."""
        return replace(self, data=self.data[:end]) if end < len(self.data) else self

    @property
    def metadata(self) -> bytes:
        """The application segments and comments, from which Pillow makes `info`.

        The other markers stand between them, since an ICC profile counts only before the frame's.
        """
        return b"".join(
            self.data[start - 4 : end if marker >= _APP0 else start - 2]
            for marker, start, end in self.segments
        )

    @property
    def without_tables(self) -> bytes:
        """The header alone, less what Pillow would only take time to read."""
        kept = [self.data[start - 4 : end] for marker, start, end in self.segments if marker not in _TABLES]
        return b"".join([SIGNATURE[:2], *kept])

    def _contents(self, marker: int, signature: bytes = b"") -> list[bytes]:
        return [
            self.data[start + len(signature) : end]
            for found, start, end in self.segments
            if found == marker and self.data.startswith(signature, start)
        ]

    @property
    def channels(self) -> int:
        return self.frame[5]

    @property
    def sampling(self) -> tuple[tuple[int, int], ...]:
        """Each component's (horizontal, vertical) factors."""
        return tuple(divmod(both, 16) for both in self.frame[7::3])

    @property
    def has_440_chroma(self) -> bool:
        """Whether a component is halved vertically only."""
        across, down = map(max, zip(*self.sampling))
        return any(factors == (across, down / 2) for factors in self.sampling)

    @property
    def is_baseline(self) -> bool:
        """Frames cut from a video may leave their Huffman tables to the decoder."""
        return {_BASELINE_FRAME, _HUFFMAN_TABLES} <= {segment[0] for segment in self.segments}

    @property
    def may_be_rgb(self) -> bool:
        """Whether anything says that three components are other than Y, Cb and Cr."""
        if self.channels == 1:
            return False
        if adobe := self._contents(_APP14, b"Adobe"):
            return any(segment[6:7] != b"\x01" for segment in adobe)
        return self.frame[6::3] == b"RGB" and not self._contents(_APP0, b"JFIF")

    @property
    def may_be_turned(self) -> bool:
        """By torchvision or TorchCodec, which look for an orientation in any APP1 segment."""
        return not all(exif.is_upright(it[6:]) for it in self._contents(_APP1) if it[6:8] in (b"II", b"MM"))

    @property
    def is_upright(self) -> bool:
        return all(map(exif.is_upright, self._contents(_APP1, b"Exif\0\0")))


def parse(data: bytes, name: str) -> Jpeg:
    """Declines every other kind of file."""
    if data[:3] != SIGNATURE:
        raise Declined(NOT_JPEG)
    at, frame, length, is_progressive = 2, b"", len(data), False
    segments: list[tuple[int, int, int]] = []
    while at + 4 <= length and data[at] == 0xFF:
        marker, start, size = data[at + 1], at + 4, data[at + 2] << 8 | data[at + 3]
        at += 2 + size if size > 2 else 4
        segments.append((marker, start, at))
        if marker in _SKIPPED:
            continue
        if marker in _FRAMES and not frame:
            frame, is_progressive = data[start:at], marker == _PROGRESSIVE_FRAME
        elif marker == _START_OF_SCAN and len(frame) > 5 and at < length:
            sides = frame[1] << 8 | frame[2], frame[3] << 8 | frame[4]
            if frame[0] != 8 or frame[5] not in (1, 3):
                raise Declined("a JPEG that is not 8-bit gray or three-channel")
            if (data[start] != frame[5] and not is_progressive) or 0 in sides:
                break
            return Jpeg(data, name, sides, frame, segments, at, is_progressive)
        else:
            break
    raise Declined("neither a progressive nor a single-scan baseline JPEG")
