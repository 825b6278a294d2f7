"""A CPU tensor or an array, [..., C, H, W], with any strides."""

from __future__ import annotations

import numpy as np
import torch

from ..records.source import Reading, Region, Source
from .pixels import require_sides


class TensorSource(Source):
    """It is the user's own memory, so its record has to run at once."""

    def __init__(self, values: torch.Tensor | np.ndarray) -> None:
        if isinstance(values, torch.Tensor):
            self._address, self._item_size = values.data_ptr(), values.element_size()
            strides = [stride * self._item_size for stride in values.stride()]
        else:
            self._address, self._item_size, strides = values.ctypes.data, values.itemsize, [*values.strides]
        *leading, self.channels, height, width = values.shape
        require_sides((self.channels, height, width))
        self._values, self._strides, self.size = values, strides[-3:], (height, width)
        self.leading_axes = tuple(zip(leading, strides))

    def read(self, region: Region, shrink: int = 1) -> Reading:
        (left, top, width, height), (plane, row, pixel) = region, self._strides
        address = self._address + top * row + left * pixel
        return Reading(
            (("array", address, self._item_size, self.channels, height, width, plane, row, pixel),)
        )
