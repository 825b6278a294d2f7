"""Pillow core images whose memory the C core can fill directly."""

from __future__ import annotations

from typing import Any

import numpy as np
from PIL import Image

from ...native import core

Memory = tuple[int, int]  # address, size in bytes
PIXEL_SIZES = {"RGB": 4, "L": 1, "P": 1}
_HAS_ARROW = hasattr(Image, "fromarrow")  # from Pillow 11.2
ALLOCATOR = "PIL.Image.core.new_block" if _HAS_ARROW else "PIL.Image.core.map_buffer"


def allocate(mode: str, size: tuple[int, int]) -> tuple[Any, Memory]:
    """A writable value for `Image.im`, and its dense rows, which live as long as it does."""
    if _HAS_ARROW:
        # A mapped buffer would spare clearing the block, but some releases crash on exporting one to Arrow.
        image = Image.core.new_block(mode, size)
        return image, core.lent_memory(image.__arrow_c_array__())
    rows = np.empty(size[0] * size[1] * PIXEL_SIZES[mode], np.uint8)
    return Image.core.map_buffer(rows, size, "raw", 0, (mode, 0, 1)), (rows.ctypes.data, rows.size)
