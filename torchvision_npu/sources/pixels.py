"""Pixels that are in the core's memory, or in Pillow's."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from PIL import Image

from ..native import DEPTHS, core
from ..records import Declined
from ..records.source import Reading, Region, Source

HAS_ARROW = hasattr(Image, "fromarrow")  # from Pillow 11.2


def require_sides(size: Sequence[int]) -> None:
    if not 0 < min(size) <= max(size) <= core.LONGEST_SIDE:
        raise Declined("the image is empty or too long")


def depth_of(mode: str) -> int:
    """A pixel's bytes in memory."""
    return 1 if mode in ("L", "P") else 4


class PixelSource(Source):
    """Any alpha is in the fourth byte."""

    def __init__(self, picture: core.Picture) -> None:
        width, height = picture.size
        self.picture, self.size, self.channels = picture, (height, width), picture.channels
        self.nbytes = DEPTHS[self.channels] * width * height

    def read(self, region: Region, shrink: int = 1) -> Reading:
        return Reading((("pixels", self.picture), ("crop", *region)))

    @classmethod
    def of(cls, image: Image.Image) -> PixelSource:
        """For a loaded image that nobody will change."""
        return cls.lent_by(image) or cls.copy_of(image, (0, 0, *image.size))

    @classmethod
    def lent_by(cls, image: Image.Image) -> PixelSource | None:
        """From Pillow 11.2, an image that owns one block of unpadded rows lends it."""
        require_sides(image.size)
        with suppress(AttributeError, ValueError):
            if not image.readonly and Image.core.get_alignment() <= depth_of(image.mode):
                return cls(core.borrow(image.im.__arrow_c_array__(), *image.size, depth_of(image.mode)))
        return None

    @classmethod
    def copy_of(cls, image: Image.Image, region: Region) -> PixelSource:
        left, top, width, height = region
        if image.mode in ("RGBA", "LA") and HAS_ARROW:  # one copy, where `tobytes` makes two
            with suppress(AttributeError, MemoryError):  # a block holds under 2 GiB
                block = Image.core.new_block(image.mode, (width, height))
                block.paste(image.im, (-left, -top, image.width - left, image.height - top))
                return cls(core.borrow(block.__arrow_c_array__(), width, height, 4))
        if len(image.mode) == 2:
            gray, alpha = image.split()
            image = Image.merge("RGBA", (gray, gray, gray, alpha))
        if (width, height) != image.size:
            image = image.crop((left, top, left + width, top + height))
        rows = image.tobytes("raw", "RGBX" if image.mode == "RGB" else image.mode)
        return cls(core.Picture(rows, width, height, depth_of(image.mode)))
