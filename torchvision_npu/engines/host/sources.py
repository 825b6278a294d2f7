"""Where a sample's pixels come from: a JPEG file not yet decoded, or pixels already in memory."""

from __future__ import annotations

import io
import threading
from time import perf_counter
from typing import Any

from PIL import Image

from ... import report
from ...records.jpeg import Jpeg, open_with_pillow
from ...records.source import Source as Source
from .native import core, from_pillow

Region = tuple[int, int, int, int]  # left, top, width, height


class PixelSource:
    jpeg: Jpeg | None = None
    has_many_crops, is_decoded, was_decoded = False, True, False

    def __init__(self, picture: core.Picture) -> None:
        self.picture = picture
        self.size = picture.size[::-1]
        self.nbytes = 4 * self.size[0] * self.size[1]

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

    def __init__(self, jpeg: Jpeg) -> None:
        self.jpeg: Any = jpeg
        self.nbytes = len(jpeg.data)
        self.size = jpeg.size
        self.has_many_crops = False
        self.was_read = False

    @property
    def is_latest(self) -> bool:
        return _latest.source is self

    is_decoded = is_latest

    @property
    def was_decoded(self) -> bool:
        return self.was_read and not self.is_latest

    def read(self, region: Region, shrink: int) -> core.Picture:
        """`region` is in pixels of the image shrunk by `shrink`."""
        again, self.was_read = self.is_latest, True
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

    def _decode(self, region: Region, shrink: int) -> core.Picture:
        started = perf_counter()
        try:
            picture = core.decode_jpeg(self.jpeg.data, region, shrink)
        except core.JpegError:
            with report.declined("decode", "the JPEG's data is damaged"):
                image = open_with_pillow(self.jpeg.data, self.jpeg.name)
            return from_pillow(image.reduce(shrink)).crop(*region)
        report.note("decode", "host", started)
        return picture

    def info(self) -> dict[Any, Any]:
        """Pillow takes as long over a header as the core over a resize, so this waits until someone asks."""
        return Image.open(io.BytesIO(self.jpeg.data)).info
