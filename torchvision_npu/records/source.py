"""Where a record's pixels come from."""

from __future__ import annotations

from typing import Any, Protocol

from .jpeg import Jpeg
from .steps import Size

Region = tuple[int, int, int, int]  # left, top, width, height


class Source(Protocol):
    """Its pixels never change, and the user holds no reference through which to change them."""

    size: Size
    channels: int  # of the pictures that `read` gives: 3, or 1 for gray levels and palette indices
    nbytes: int  # the memory that it keeps alive
    has_many_crops: bool  # a hint from the image: decoding all of it once will be cheaper

    @property
    def jpeg(self) -> Jpeg | None:
        """The file, for an engine that has a decoder of its own."""

    @property
    def is_decoded(self) -> bool:
        """Whether its pixels are in memory now. Steps that waited would keep them there."""

    @property
    def was_decoded(self) -> bool:
        """Whether it was decoded earlier, and a read would have to do that again."""

    def read(self, region: Region, shrink: int) -> Any:
        """The host engine's picture of a region, given in pixels of the image shrunk by `shrink`."""
