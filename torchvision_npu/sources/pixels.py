"""Pixels that are in memory."""

from __future__ import annotations

from contextlib import suppress

import numpy as np
from PIL import Image

from ..native import DEPTHS, core
from ..records import Declined
from ..records.source import Instruction, Instructions, Region, Source


class PixelSource(Source):
    def __init__(self, picture: core.Picture) -> None:
        width, height = picture.size
        self.picture, self.size, self.channels = picture, (height, width), picture.channels
        self.nbytes = DEPTHS[self.channels] * width * height


def picture_from(instructions: Instructions) -> core.Picture | None:
    """None if their read fails."""
    (outcome,), _ = core.run(((*instructions, ("picture",)),))
    return outcome[0] if isinstance(outcome, list) else None


def _made(size: tuple[int, ...], *instructions: Instruction) -> core.Picture:
    if not (0 < size[0] <= core.LONGEST_SIDE and 0 < size[1] <= core.LONGEST_SIDE):
        raise Declined("the image is empty or too long")
    return picture_from(instructions)  # type: ignore[return-value]


def from_array(array: np.ndarray) -> core.Picture:
    """A copy of uint8 [H, W, 3], with any strides."""
    return _made(array.shape, ("array", array.ctypes.data, *array.shape, *array.strides))


def from_pillow(image: Image.Image, region: Region | None = None) -> core.Picture:
    """A copy of a loaded image, or of a region in it. Any alpha is in the fourth byte."""
    size, depth = image.size, 1 if image.mode in ("L", "P") else 4
    left, top, width, height = region = region or (0, 0, *size)
    try:
        # From Pillow 11.2, an image that owns one block of unpadded rows lends it, which spares two copies.
        is_dense = not image.readonly and Image.core.get_alignment() <= depth and width and height
        lent = core.borrow(image.im.__arrow_c_array__(), *size, depth) if is_dense else None
    except (AttributeError, ValueError):
        lent = None
    if lent:
        return _made(size, ("pixels", lent), ("crop", *region))
    if not 0 < min(size) <= max(size) <= core.LONGEST_SIDE:
        raise Declined("the image is empty or too long")
    if len(image.mode) % 2 == 0 and hasattr(Image, "fromarrow"):  # one copy, where `tobytes` makes two
        with suppress(AttributeError):
            block = Image.core.new_block(image.mode, (width, height))
            block.paste(image.im, (-left, -top, size[0] - left, size[1] - top))
            return core.borrow(block.__arrow_c_array__(), width, height, depth)
    if len(image.mode) == 2:
        gray, alpha = image.split()
        image = Image.merge("RGBA", (gray, gray, gray, alpha))
    part = image.crop((left, top, left + width, top + height)) if (width, height) != size else image
    return core.Picture(
        part.tobytes("raw", "RGBX" if image.mode == "RGB" else image.mode), width, height, depth
    )
