"""Weighted reads and writes of a table that holds one pixel per row, so that channels move together."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor


def gather(table: Tensor, rows: Tensor, unwanted: Tensor | None = None) -> Tensor:
    """[..., T] rows give [..., T, C] values. Unwanted ones are 0: a weight of 0 would not stop a NaN."""
    values = table.index_select(0, rows.reshape(-1)).view(*rows.shape, table.shape[1])
    return values if unwanted is None else values.masked_fill_(unwanted.unsqueeze(-1), 0)


def blend(values: Tensor, weights: Tensor) -> Tensor:
    """Sums [..., T, C] values with [..., T] weights."""
    return torch.matmul(weights.unsqueeze(-2), values).squeeze(-2)


def spread(table: Tensor, rows: Tensor, weights: Tensor, grad: Tensor) -> None:
    """Adds to `table` the gradient of `blend(gather(table, rows), weights)`."""
    shares = weights.unsqueeze(-1) * grad.contiguous().unsqueeze(-2)
    table.index_add_(0, rows.reshape(-1), shares.reshape(-1, table.shape[1]))


class Corners(NamedTuple):
    """The four pixels around each point of a zero-padded map."""

    rows: Tensor  # [..., 4]
    along_y: Tensor  # [..., 2]: the shares of the upper and the lower pixels
    along_x: Tensor
    slope_y: Tensor  # the derivative of `along_y`
    slope_x: Tensor

    def values(self, table: Tensor) -> Tensor:
        return gather(table, self.rows, _outer(self.slope_y, self.slope_x) == 0)  # no slope, outside the map

    def weights(self) -> Tensor:
        return _outer(self.along_y, self.along_x)

    def derivatives(self) -> Tensor:
        """[..., 2, 4]: those of the weights by y and by x."""
        return torch.stack([_outer(self.slope_y, self.along_x), _outer(self.along_y, self.slope_x)], -2)


def corners(y: Tensor, x: Tensor, height: Tensor | int, width: Tensor | int, first_row: Tensor) -> Corners:
    top_bottom, along_y, slope_y = _neighbours(y, height)
    left_right, along_x, slope_x = _neighbours(x, width)
    lines = first_row[..., None] + top_bottom * (width if isinstance(width, int) else width[..., None])
    rows = (lines[..., None] + left_right[..., None, :]).flatten(-2)
    return Corners(rows, along_y, along_x, slope_y, slope_x)


def _neighbours(position: Tensor, size: Tensor | int) -> tuple[Tensor, Tensor, Tensor]:
    low = position.floor()
    share = position - low
    pixels = torch.stack([low, low + 1], -1)
    last = size - 1 if isinstance(size, int) else (size - 1)[..., None].to(position.dtype)
    nearest = pixels.nan_to_num().clamp(min=0).clamp(max=last)
    inside = nearest == pixels
    weights = torch.where(inside, torch.stack([1 - share, share], -1), 0.0)
    slopes = torch.where(inside, 2 * (pixels - low[..., None]) - 1, 0.0)
    return nearest.long(), weights, slopes


def _outer(y: Tensor, x: Tensor) -> Tensor:
    return (y[..., None] * x[..., None, :]).flatten(-2)
