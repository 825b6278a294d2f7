"""A JPEG file after Pillow's `draft`: at 1/2, 1/4 or 1/8 scale, or only its brightness, or both."""

from __future__ import annotations

from PIL import Image

from .. import report
from ..native import DEPTHS
from ..records.source import Instructions, Region, Source
from .jpeg_header import DAMAGED, Jpeg
from .pixels import from_pillow


class DraftedJpegSource(Source):
    """It has no `jpeg` and no entry in the cache, since a device and the cache know only the full picture."""

    is_file, operations = True, ("decode",)

    def __init__(self, jpeg: Jpeg, mode: str, scale: int) -> None:
        self._data, self._mode, self._scale = jpeg.data, mode, scale
        self.size = -(-jpeg.size[0] // scale), -(-jpeg.size[1] // scale)
        self.channels, self.nbytes = len(mode), len(jpeg.data)

    def read(self, region: Region, shrink: int) -> Instructions:
        is_whole = region[:1:-1] == self.size
        return (("decode", self._data, DEPTHS[self.channels], self._scale, is_whole, *region),)

    def with_pillow(self) -> Image.Image:
        return Image.frombytes(
            self._mode, self.size[::-1], self._data, "jpeg", self._mode, "", self._scale, 0
        )

    def recover(self, status: int) -> None:
        with report.declined("decode", DAMAGED):
            self.picture = from_pillow(self.with_pillow())
