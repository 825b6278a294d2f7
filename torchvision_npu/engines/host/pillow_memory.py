"""Pillow's C objects as destinations, and as sources."""

from __future__ import annotations

import ctypes
import mmap
from typing import Any

import numpy as np
import torch
from PIL import Image

from ...native import core
from ...records.destination import Destination
from ...records.program import Program
from ...records.steps import Crop
from ...sources.pixels import HAS_ARROW, PixelSource, depth_of
from ...sources.tensor import TensorSource
from .run import run_alone

_MOVED_AT_ONCE = 1 << 22
_LARGEST_BLOCK = 2**31 - 1  # in bytes; Pillow keeps a larger image in several
NEEDS = "PIL.Image.core.map_buffer", *["PIL.Image.core.new_block"] * HAS_ARROW


def _mapped(rows: Any, mode: str, size: tuple[int, int]) -> Any:
    return Image.core.map_buffer(rows, size, "raw", 0, (mode, 0, 1))


class PillowMemory:
    """A writable value for `Image.im`, without a palette, once its destination has been filled."""

    def __init__(self, mode: str, size: tuple[int, int]) -> None:
        (width, height), depth = size, depth_of(mode)
        self._mode, self._size = mode, size
        if width * height * depth > _LARGEST_BLOCK:
            self._memory: Any = mmap.mmap(-1, width * height * depth, mmap.MAP_PRIVATE)
            address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        elif HAS_ARROW:
            # A mapped buffer would spare clearing the block, but some releases crash on exporting one.
            self._memory = Image.core.new_block(mode, size)
            address, _ = core.lent_memory(self._memory.__arrow_c_array__())
        else:
            rows = np.empty(width * height * depth, np.uint8)
            self._memory, address = _mapped(rows, mode, size), rows.ctypes.data
        self.destination = Destination(
            address, torch.uint8, (depth, height, width), (1, width * depth, depth)
        )

    def filled(self) -> Any:
        is_ours = isinstance(self._memory, mmap.mmap)
        return moved_from(self._memory, self._mode, self._size) if is_ours else self._memory


def moved_from(rows: mmap.mmap, mode: str, size: tuple[int, int]) -> Any:
    """A value for `Image.im`. Each page of `rows` is given back once it is copied."""
    (width, height), image = size, Image.core.new(mode, size)
    row = width * depth_of(mode)
    band = max(1, _MOVED_AT_ONCE // row)
    for top in range(0, height, band):
        bottom = min(top + band, height)
        image.paste(
            _mapped(rows[top * row : bottom * row], mode, (width, bottom - top)), (0, top, width, bottom)
        )
        rows.madvise(mmap.MADV_DONTNEED, 0, bottom * row // mmap.PAGESIZE * mmap.PAGESIZE)
    return image


def snapshot(image: Image.Image, box: Crop | None) -> PixelSource:
    """A copy of a loaded image, or of a box in it."""
    if lent := PixelSource.lent_by(image):
        return PixelSource(run_alone(Program(lent, (box,) if box else ())))
    return PixelSource.copy_of(
        image, (box.left, box.top, box.width, box.height) if box else (0, 0, *image.size)
    )


def copy_of_array(array: np.ndarray) -> PixelSource:
    """Of uint8 [H, W, 3]."""
    (height, width, _), (row, pixel, plane) = array.shape, array.strides
    source = TensorSource(array.ctypes.data, torch.uint8, (3, height, width), (plane, row, pixel))
    return PixelSource(run_alone(Program(source)))
