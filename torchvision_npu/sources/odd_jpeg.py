"""A progressive JPEG that the core has declined. The cache can still hold Pillow's pixels for it."""

from __future__ import annotations

import re

from PIL import Image

from ..records import Declined
from .file import FAULTY, FileSource

_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")


class OddJpegSource(FileSource):
    format, method = "JPEG", "jpeg"

    def __init__(self, data: bytes, mode: str, size: tuple[int, int], why_pillow: str) -> None:
        super().__init__(data, mode, size)
        self.why_pillow = why_pillow

    def with_pillow(self) -> Image.Image:
        data, at = self.data, 2
        while marker := _MARKER.search(data, at):
            at = marker.end()
            if data[at - 1] == 0xD9:
                self.end = at
                return self._decoded(data[:at], "jpeg", self.mode, "")
            at += int.from_bytes(data[at : at + 2], "big")
        raise Declined(FAULTY)
