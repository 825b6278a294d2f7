"""A file that only decoding can check. It becomes a record's source once it is known to decode."""

from __future__ import annotations

from typing import Any

from PIL import Image

from .. import report, settings
from ..native import DEPTHS, core
from ..reasons import Cure, Reason
from ..records import Declined
from ..records.source import Reading, Region, Source
from .pixels import PixelSource

PIXEL_SIZES = {"RGB": 3, "RGBA": 4, "LA": 4, "L": 1, "P": 1}  # of each mode, in the cache
FAULTY = "the file is damaged, cut short or laid out unusually"


def missing(library: str) -> Reason:
    return Reason(f"the C core was built without {library}", Cure.INSTALL_DECODER)


class FileSource(Source):
    """Any alpha is in the fourth byte. A subclass has both decoders, or says in `why_pillow` why not."""

    is_file = True
    format: str
    method: str  # for the cache: all that decides the pixels, besides the file and the mode
    end = 0  # where the pixels end in the file, as far as a decoder has found out
    why_pillow = ""

    def __init__(self, data: bytes, mode: str, size: tuple[int, int]) -> None:
        self.data, self.mode, self.size, self.nbytes = data, mode, size[::-1], len(data)
        self.channels = min(PIXEL_SIZES[mode], 3)

    def with_core(self) -> core.Picture | None:
        """All of it, checked throughout."""
        raise NotImplementedError

    def with_pillow(self) -> Image.Image:
        """Declines unless it decodes in a way that `LOAD_TRUNCATED_IMAGES` has no part in."""
        raise NotImplementedError

    def _decoded(self, data: bytes, *decoder: Any, fill: int = 0) -> Image.Image:
        image = Image.new(
            self.mode, self.size[::-1], (fill,) * len(self.mode) if len(self.mode) > 1 else fill
        )
        try:
            image.frombytes(data, *decoder)
        except (OSError, ValueError):
            raise Declined(FAULTY) from None
        return image

    def from_pillow(self) -> PixelSource:
        with settings.using("PIL"), report.declined("decode", self.why_pillow or FAULTY):
            return PixelSource.of(self.with_pillow())

    def read(self, region: Region, shrink: int = 1) -> Reading:
        if self.why_pillow:
            return self.from_pillow().read(region)
        decoding = "decode", self.data, DEPTHS[self.channels], 1, False, *region
        return Reading((decoding,), ("decode",), lambda status: self.from_pillow())
