"""Pillow core images whose memory the C core can fill directly."""

from __future__ import annotations

import ctypes
import mmap
from typing import Any

import numpy as np
from PIL import Image

from ...native import core

Memory = tuple[int, int]  # address, size in bytes
_MOVED_AT_ONCE = 1 << 22
_HAS_ARROW = hasattr(Image, "fromarrow")  # from Pillow 11.2
ALLOCATOR = "PIL.Image.core.new_block" if _HAS_ARROW else "PIL.Image.core.map_buffer"


def allocate(mode: str, size: tuple[int, int]) -> tuple[Any, Memory]:
    """A writable value for `Image.im`, and its dense rows, which live as long as it does."""
    if _HAS_ARROW:
        # A mapped buffer would spare clearing the block, but some releases crash on exporting one to Arrow.
        image = Image.core.new_block(mode, size)
        return image, core.lent_memory(image.__arrow_c_array__())
    rows = np.empty(size[0] * size[1] * (4 if mode[1:] else 1), np.uint8)
    return Image.core.map_buffer(rows, size, "raw", 0, (mode, 0, 1)), (rows.ctypes.data, rows.size)


def moved_from(rows: mmap.mmap, mode: str, size: tuple[int, int]) -> Any:
    """A value for `Image.im`. Each page of `rows` is given back once it is copied."""
    image, (address, count) = allocate(mode, size)
    for at in range(0, count, _MOVED_AT_ONCE):
        ctypes.memmove(address + at, rows[at : at + _MOVED_AT_ONCE], min(_MOVED_AT_ONCE, count - at))
        rows.madvise(mmap.MADV_DONTNEED, at, _MOVED_AT_ONCE)
    return image
