"""A baseline or progressive JPEG file, decoded only where it is needed."""

from __future__ import annotations

import io

from PIL import Image

from .. import report, settings
from ..native import DEPTHS
from ..records.source import Reading, Region, Source
from .errors import naming_errors
from .jpeg_header import Jpeg
from .pixels import PixelSource

DAMAGED = "the JPEG's data is damaged"


class JpegSource(Source):
    """After Pillow's `draft` it has a `scale`, or only the brightness of a colour file."""

    is_file = True

    def __init__(self, file: Jpeg, channels: int = 3, scale: int = 1) -> None:
        self._file, self._scale, self.channels, self.nbytes = file, scale, channels, len(file.data)
        self.size = -(-file.size[0] // scale), -(-file.size[1] // scale)
        if scale == 1 and channels >= file.channels:  # a device and the cache know only the full picture
            self.jpeg, self.can_shrink = file, True

    def in_color(self) -> Source:
        return JpegSource(self._file)

    def read(self, region: Region, shrink: int = 1) -> Reading:
        how = DEPTHS[self.channels], self._scale * shrink, region == self.whole
        return Reading((("decode", self._file.data, *how, *region),), ("decode",), self._from_pillow)

    def with_pillow(self) -> Image.Image:
        """Leaves out Pillow's reading of the header, whose warnings were given when the file was opened."""
        mode, data = "RGB" if self.channels == 3 else "L", self._file.data
        try:
            return Image.frombytes(mode, self.size[::-1], data, "jpeg", mode, "", self._scale, 0)
        except ValueError:
            with naming_errors(self._file.name), settings.using("PIL"):  # for its error
                return Image.open(io.BytesIO(data)).convert("RGB").convert(mode)

    def _from_pillow(self, status: int) -> Source:
        with report.declined("decode", DAMAGED):
            return PixelSource.of(self.with_pillow())
