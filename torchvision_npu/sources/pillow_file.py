"""A file that only Pillow decodes, and that is known to decode."""

from __future__ import annotations

from typing import Callable

from PIL import Image

from ..records.source import Instructions, Region, Source
from ..records.steps import Size
from .pixels import from_pillow


class PillowSource(Source):
    def __init__(self, decode: Callable[[], Image.Image], size: Size, channels: int, nbytes: int) -> None:
        self._decode, self.size, self.channels, self.nbytes = decode, size, channels, nbytes

    def read(self, region: Region, shrink: int) -> Instructions:
        return (("pixels", from_pillow(self._decode(), region)),)
