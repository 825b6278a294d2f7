"""Where a record's pixels come from. `sources/` has one file for each kind."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

from .steps import Size

Region = tuple[int, int, int, int]  # left, top, width, height
Instruction = tuple[Any, ...]  # a name from the core's `program.c`, and its arguments
Instructions = tuple[Instruction, ...]


class Reading(NamedTuple):
    """How the core gets a region of a source."""

    instructions: Instructions
    operations: tuple[str, ...] = ()  # for the profile
    fallback: Callable[[int], Source] | None = None  # the same pixels another way, after a failure's status


class Source:
    """It is sure to give its pixels. They never change, and the user holds no way to change them."""

    size: Size
    channels: int  # 3, or 1 for gray levels and palette indices; a tensor may have any number
    nbytes: int  # the memory that it keeps alive
    leading_axes: tuple[tuple[int, int], ...] = ()  # of a tensor: each one's length, and its stride in bytes
    is_file = False  # its pixels have yet to be decoded, or read from the cache
    jpeg: Any = None  # the file, if a device can be offered it
    can_shrink = False  # it can be read at 1/2, 1/4 and 1/8 scale
    picture: Any = None  # all its pixels, while they are in memory

    # What `deferred/policy.py` knows of a file, and has decided.
    was_read = has_many_crops = False
    keeps_picture = False  # the next reading takes all of it, and sets `picture`

    @property
    def whole(self) -> Region:
        return 0, 0, self.size[1], self.size[0]

    def read(self, region: Region, shrink: int = 1) -> Reading:
        """The region is in pixels of the image shrunk by `shrink`."""
        raise NotImplementedError
