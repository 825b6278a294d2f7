"""A CPU tensor or an array, [..., C, H, W], with any strides."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ..records.source import Reading, Region, Source
from .pixels import require_sides


class TensorSource(Source):
    """It is the user's own memory, so its record has to run at once."""

    def __init__(
        self, address: int, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]
    ) -> None:
        """The strides are in items."""
        require_sides(shape[-3:])
        self._address, self._item_size = address, dtype.itemsize
        self._strides = [stride * dtype.itemsize for stride in strides]
        self.channels, self.size = shape[-3], (shape[-2], shape[-1])
        self.leading_axes = tuple(zip(shape[:-3], self._strides))

    @classmethod
    def of(cls, tensor: torch.Tensor) -> TensorSource:
        return cls(tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())

    def read(self, region: Region, shrink: int = 1) -> Reading:
        (left, top, width, height), (plane, row, pixel) = region, self._strides[-3:]
        address, shape = self._address + top * row + left * pixel, (self.channels, height, width)
        return Reading((("array", address, self._item_size, *shape, plane, row, pixel),))
