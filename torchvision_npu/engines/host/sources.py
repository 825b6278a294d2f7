"""The host engine's sources: a JPEG file not yet decoded, and pixels already in memory."""

from __future__ import annotations

import threading
from time import perf_counter
from typing import Any

from PIL import Image

from ... import report
from ...records.jpeg import DAMAGED, Jpeg, decode_with_pillow
from ...records.source import Region
from . import pillow_memory
from .native import DEPTHS, core, from_pillow


class PixelSource:
    jpeg = None
    has_many_crops, is_decoded, was_decoded = False, True, False

    def __init__(self, picture: core.Picture) -> None:
        self.picture = picture
        self.size = picture.size[::-1]
        self.channels = picture.channels
        self.nbytes = DEPTHS[self.channels] * self.size[0] * self.size[1]

    def read(self, region: Region, shrink: int) -> core.Picture:
        return self.picture.crop(*region)


class _Latest(threading.local):
    """Only a thread's latest file keeps its decoded pixels, so that images held in a list stay small."""

    source: JpegSource | None = None
    decoded: dict[int, core.Picture]  # the whole image, by shrink
    # A multi-crop transform finishes one crop before it asks for the next. The file before foretells that.
    was_read_again = False


_latest = _Latest()


class JpegSource:
    """Decodes only the region asked for, unless several crops are expected: then all of it, once."""

    def __init__(self, jpeg: Jpeg, channels: int = 3) -> None:
        self.jpeg, self.channels = jpeg, channels
        self.size = jpeg.size
        self.nbytes = len(jpeg.data)
        self.has_many_crops = False
        self.was_read = False

    def in_color(self) -> JpegSource:
        return JpegSource(self.jpeg)

    @property
    def is_decoded(self) -> bool:
        return _latest.source is self and bool(_latest.decoded)

    @property
    def was_decoded(self) -> bool:
        return self.was_read and _latest.source is not self

    @property
    def needs_one_read(self) -> bool:
        return not (self.was_read or self.has_many_crops)

    def read(self, region: Region, shrink: int) -> core.Picture:
        again, self.was_read = _latest.source is self, True
        wants_all = self.has_many_crops or again or _latest.was_read_again
        _latest.was_read_again = again
        if not again:
            _latest.source, _latest.decoded = self, {}
        whole = _latest.decoded.get(shrink)
        if whole is None:
            if not wants_all:
                return self._decode(region, shrink)
            height, width = (-(-side // shrink) for side in self.size)
            whole = _latest.decoded[shrink] = self._decode((0, 0, width, height), shrink)
        return whole.crop(*region)

    def _with_pillow(self) -> Image.Image:
        with report.declined("decode", DAMAGED):
            return decode_with_pillow(self.jpeg, self.channels)

    def _decode(self, region: Region, shrink: int) -> core.Picture:
        started = perf_counter()
        try:
            picture = core.decode_jpeg(self.jpeg.data, region, shrink, DEPTHS[self.channels])
        except core.JpegError:
            return from_pillow(self._with_pillow().reduce(shrink)).crop(*region)
        report.note("decode", "host", started)
        return picture

    def decode_for_pillow(self, mode: str) -> Any:
        """The whole image as a value for `Image.im`, with no copy in between."""
        started = perf_counter()
        pixels, rows = pillow_memory.allocate(mode, self.size[::-1])
        try:
            core.decode_into(self.jpeg.data, DEPTHS[self.channels], rows)
        except core.JpegError:
            pixels = self._with_pillow().im
        else:
            report.note("decode", "host", started)
        return pixels
