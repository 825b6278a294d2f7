"""Where a record's pixels come from. `sources/` has one file for each kind."""

from __future__ import annotations

from typing import Any

from .steps import Size

Region = tuple[int, int, int, int]  # left, top, width, height
Instruction = tuple[Any, ...]  # a name from the core's `program.c`, and its arguments
Instructions = tuple[Instruction, ...]


class Source:
    """It is sure to give its pixels. They never change, and the user holds no way to change them."""

    size: Size
    channels: int  # 3, or 1 for gray levels and palette indices
    nbytes: int  # the memory that it keeps alive
    is_file = False  # its pixels have yet to be decoded, or read from the cache
    jpeg: Any = None  # the file, if a device can be offered it
    can_shrink = False  # it can be read at 1/2, 1/4 and 1/8 scale
    picture: Any = None  # all its pixels, while they are in memory
    operations: tuple[str, ...] = ()  # what its latest `read` does, for the profile

    has_many_crops = False  # a hint from the image: decoding all of it once will be cheaper
    would_decode_again = False  # it has been read, and other files since

    def read(self, region: Region, shrink: int) -> Instructions:
        """Instructions that leave a region, given in pixels of the image shrunk by `shrink`."""
        raise NotImplementedError

    def recover(self, status: int) -> None:
        """Those instructions have failed. Changes what `read` gives, or sets `picture`."""
        raise NotImplementedError
