"""Where a record's result goes: Pillow's image, a sample, or a place in a batch."""

from __future__ import annotations

from typing import NamedTuple

import torch


class Destination(NamedTuple):
    """Whoever makes one keeps its memory alive."""

    address: int
    dtype: torch.dtype
    shape: tuple[int, ...]  # [..., C, H, W]
    strides: tuple[int, ...]  # in items

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Destination:
        return cls(tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())

    def at(self, index: int) -> Destination:
        """One place along the first axis."""
        address = self.address + index * self.strides[0] * self.dtype.itemsize
        return Destination(address, self.dtype, self.shape[1:], self.strides[1:])
