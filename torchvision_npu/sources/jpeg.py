"""A baseline or progressive JPEG file, decoded only where it is needed."""

from __future__ import annotations

from .. import report
from ..native import DEPTHS
from ..records.source import Instructions, Region, Source
from .jpeg_header import DAMAGED, Jpeg, decode_with_pillow
from .pixels import from_pillow


class JpegSource(Source):
    is_file, can_shrink, operations = True, True, ("decode",)

    def __init__(self, jpeg: Jpeg, channels: int = 3) -> None:
        self.jpeg, self.channels, self.size, self.nbytes = jpeg, channels, jpeg.size, len(jpeg.data)

    def in_color(self) -> Source:
        return JpegSource(self.jpeg)

    def read(self, region: Region, shrink: int) -> Instructions:
        is_whole = region[:1:-1] == self.size
        return (("decode", self.jpeg.data, DEPTHS[self.channels], shrink, is_whole, *region),)

    def recover(self, status: int) -> None:
        with report.declined("decode", DAMAGED):
            self.picture, self.can_shrink = from_pillow(decode_with_pillow(self.jpeg, self.channels)), False
