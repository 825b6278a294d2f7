"""Pillow's resize, and torch's of uint8, bit for bit from matrix products.

A pass sums pixels times 22-bit weights, adds 2 ** 21, drops 22 bits and clips. Here each weight is split into
three signed bytes. So every factor is exact even where the device rounds it to HF32, TF32 or bfloat16, and
every sum is an integer of at most 2 ** 24, which float32 adds exactly in any order. Each byte's product
carries into the next, as in long multiplication.

Pictures of any sizes share one stack, padded with zeros. The first pass always runs along a stack's rows, so
a picture whose vertical pass comes first goes in transposed.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from ...engines import Declined
from ...engines.host.weights import AxisWeights, weights_of
from ...records.geometry import is_vertical_first
from ...records.steps import PILLOW, Crop, Resize, ResizeBox

CHANNELS = 3
HALF = 2.0**21
_SHIFTS = 256, 256, 64  # after the low, the middle and the high byte
_MOST_TAPS = 448  # times 255 times 128, plus HALF, stays within 2 ** 24
_BYTES_PER_WEIGHT = 7  # its place, and its three bytes


class StackShape(NamedTuple):
    """Of pictures before and after their resize."""

    pictures: int = 0
    rows: int = 0
    columns: int = 0
    new_rows: int = 0
    new_columns: int = 0

    def joined(self, other: StackShape) -> StackShape:
        return StackShape(self.pictures + other.pictures, *map(max, self[1:], other[1:]))

    @property
    def first_weights(self) -> int:
        return self.pictures * self.new_columns * self.columns

    @property
    def weights(self) -> int:
        return self.first_weights + self.pictures * self.new_rows * self.rows

    @property
    def values(self) -> int:
        return self.pictures * self.rows * CHANNELS * self.columns

    @property
    def nbytes(self) -> int:
        """On the device, while it is resized."""
        sums = self.pictures * CHANNELS * (self.rows + self.new_rows) * self.new_columns
        return 4 * (self.values + len(_SHIFTS) * self.weights + sums)

    @property
    def flops(self) -> int:
        products = self.pictures * self.rows * CHANNELS * self.new_columns * (self.columns + self.new_rows)
        return 2 * len(_SHIFTS) * products


class Slot(NamedTuple):
    """One picture's place in a stack."""

    position: int
    region: tuple[slice, slice]  # of the picture
    is_transposed: bool
    shape: StackShape  # its own


class ExactResize(NamedTuple):
    """With the crops on either side of it."""

    first: AxisWeights
    second: AxisWeights
    region: tuple[slice, slice]
    is_transposed: bool

    @classmethod
    def of(cls, box: Crop, step: Resize | ResizeBox, kept: Crop) -> ExactResize:
        size = box.height, box.width
        down, across = weights_of(step, size, kept)
        if max(down.taps, across.taps) > _MOST_TAPS:
            raise Declined(f"a resize that blends over {_MOST_TAPS} pixels is not exact on a device")
        top, left = box.top + down.start, box.left + across.start
        region = slice(top, top + down.inputs), slice(left, left + across.inputs)
        if step.arithmetic == PILLOW and is_vertical_first(size, step.size_after(size)):
            return cls(down, across, region, True)
        return cls(across, down, region, False)

    @property
    def shape(self) -> StackShape:
        return StackShape(1, self.second.inputs, self.first.inputs, self.second.outputs, self.first.outputs)

    @property
    def nbytes(self) -> int:
        """In a payload."""
        return _BYTES_PER_WEIGHT * (len(self.first.entries) + len(self.second.entries))

    def slot(self, position: int) -> Slot:
        return Slot(position, self.region, self.is_transposed, self.shape)


class Weights(NamedTuple):
    """Those of a stack's matrices that are not zero."""

    places: torch.Tensor  # int32 [K]
    pieces: torch.Tensor  # int8 [3, K]
    half: torch.Tensor  # HALF, as [1, 1, 1]

    @classmethod
    def of(cls, resizes: Sequence[ExactResize], shape: StackShape) -> Weights:
        passes = (
            ([each.first for each in resizes], 0, shape.new_columns, shape.columns),
            ([each.second for each in resizes], shape.first_weights, shape.new_rows, shape.rows),
        )
        places, weights = [], []
        for axes, offset, outputs, inputs in passes:
            output, input, weight = np.concatenate([axis.entries for axis in axes]).T
            picture = np.repeat(np.arange(len(axes)), [len(axis.entries) for axis in axes])
            places.append(offset + (picture * outputs + output) * inputs + input)
            weights.append(weight)
        rest, pieces = np.concatenate(weights), []
        for _ in _SHIFTS:
            pieces.append(rest.astype(np.int8))
            rest = (rest - pieces[-1]) >> 8
        arrays = (
            np.concatenate(places).astype(np.int32),
            np.stack(pieces),
            np.full((1, 1, 1), HALF, np.float32),
        )
        return cls(*map(torch.from_numpy, arrays))


def overshoots(resizes: Sequence[ExactResize]) -> bool:
    """Whether a sum can leave [0, 255]."""
    return any(
        axis.entries[:, 2].min(initial=0) < 0 for each in resizes for axis in (each.first, each.second)
    )


class Stack:
    """On the device: one launch for each picture, and under twenty for all of them."""

    def __init__(self, shape: StackShape, device: torch.device) -> None:
        self.shape = shape
        zeros = torch.zeros(shape.values + len(_SHIFTS) * shape.weights, dtype=torch.float32, device=device)
        self._pictures = zeros[: shape.values].view(shape.pictures, shape.rows, CHANNELS, shape.columns)
        self._matrices = zeros[shape.values :].view(len(_SHIFTS), -1)

    def put(self, image: torch.Tensor, slot: Slot) -> None:
        """Takes uint8 [1, C, H, W]."""
        region = image[0, :, slot.region[0], slot.region[1]]
        order = (2, 0, 1) if slot.is_transposed else (1, 0, 2)
        self._pictures[slot.position, : slot.shape.rows, :, : slot.shape.columns].copy_(region.permute(order))

    def resized(self, weights: Weights, clips: bool) -> torch.Tensor:
        """Gives uint8, for `taken_from`."""
        count, rows, columns, new_rows, new_columns = self.shape
        places = weights.places.long().expand(len(_SHIFTS), -1)
        matrices, split = self._matrices.scatter_(1, places, weights.pieces.float()), self.shape.first_weights

        def one_pass(factors: list[tuple[torch.Tensor, torch.Tensor]]) -> torch.Tensor:
            sums = weights.half
            for (left, right), shift in zip(factors, _SHIFTS):
                multiply = sums.baddbmm if sums is weights.half else sums.baddbmm_
                sums = multiply(left, right, beta=1 / shift, alpha=1 / shift).floor_()
            return sums.clamp_(0, 255) if clips else sums

        lines = self._pictures.view(count, -1, columns)
        across = [matrix[:split].view(count, new_columns, columns).transpose(1, 2) for matrix in matrices]
        between = one_pass([(lines, matrix) for matrix in across]).view(count, rows, -1)
        sums = one_pass([(matrix[split:].view(count, new_rows, rows), between) for matrix in matrices])
        out = torch.empty((count, CHANNELS, new_rows, new_columns), dtype=torch.uint8, device=sums.device)
        return out.copy_(sums.view(count, new_rows, CHANNELS, new_columns).transpose(1, 2))


def taken_from(resized: torch.Tensor, slot: Slot) -> torch.Tensor:
    """A view, [1, C, H, W]."""
    image = resized[slot.position : slot.position + 1, :, : slot.shape.new_rows, : slot.shape.new_columns]
    return image.transpose(2, 3) if slot.is_transposed else image
