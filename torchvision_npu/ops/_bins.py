"""Turns boxes into the pixels and weights that each of their bins reads.

The boxes are copied to the host once. It rounds them exactly as torchvision's CPU kernels do, and groups
those of similar size, so that one large box does not pad all the others.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Callable, NamedTuple

import torch
from torch import Tensor

from ._chunks import chunks


class Axis(NamedTuple):
    """How K boxes are divided along y or along x."""

    geometry: Tensor  # [K, any], on the host
    lengths: Tensor  # [K], on the host: the samples or pixels in a box's longest bin
    # From some boxes' geometry and a length to pixels and weights, both [boxes, bins, taps].
    expand: Callable[[Tensor, int], tuple[Tensor, Tensor]]


def sampled(
    start: Tensor, extent: Tensor, bins: int, size: int, sampling_ratio: int, empty_is_nan: bool = False
) -> Axis:
    """Bins that average evenly spaced bilinear samples."""
    adaptive = sampling_ratio <= 0
    pitch = extent / bins
    counts = pitch.ceil().nan_to_num(0, 0, 0) if adaptive else torch.full_like(pitch, sampling_ratio)
    gains = 1 / (counts if empty_is_nan else counts.clamp(min=1))

    def expand(geometry: Tensor, length: int) -> tuple[Tensor, Tensor]:
        start, pitch, count, gain = geometry.t()[:, :, None, None]
        edge = start + torch.arange(bins, device=geometry.device)[:, None] * pitch
        sample = torch.arange(length, device=geometry.device).to(geometry.dtype)
        if adaptive:  # skip the samples that come before the map
            sample = sample + (((-1 - edge) * count / pitch).nan_to_num().floor() - 1).clamp(min=0)
        position = edge + (torch.minimum(sample, count - 1) + 0.5) * pitch / count
        live = (sample < count) & (position >= -1) & (position <= size)
        position = position.nan_to_num().clamp(0, size - 1)
        low = position.floor()
        share = position - low
        pixels = torch.cat([low, (low + 1).clamp(max=size - 1)], -1).long()
        weights = torch.cat([(1 - share) * live, share * live], -1) * gain
        return (
            _merged(pixels, weights, min(length + 2, size)) if adaptive and length > 2 else (pixels, weights)
        )

    # Adaptive samples are over half a pixel apart, which bounds how many of them fall on the map.
    lengths = counts.clamp(1, 2 * size + 6) if adaptive else counts
    return Axis(torch.stack([start, pitch, counts, gains], 1), lengths, expand)


def _merged(pixels: Tensor, weights: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """Adds up the weights of samples that share pixels, which saves three reads in four."""
    first, last = pixels[..., :1], pixels[..., -1:]
    slots = (pixels - first).clamp(0, length - 1)
    merged = weights.new_zeros(*weights.shape[:2], length).scatter_add_(2, slots, weights)
    return torch.minimum(first + torch.arange(length, device=pixels.device), last), merged


def snapped(start: Tensor, end: Tensor, bins: int, size: int, limit: int, inclusive: bool) -> Axis:
    """Bins that average whole pixels, up to `limit`. The weights of an empty bin are 0."""
    start, end = _rounded(start), _rounded(end)
    edges = (
        torch.arange(bins + 1, device="cpu") * ((end - start + int(inclusive)).clamp(min=1) / bins)[:, None]
    )
    firsts = (edges[:, :-1].floor() + start[:, None]).clamp(0, limit)
    counts = (edges[:, 1:].ceil() + start[:, None]).clamp(0, limit) - firsts

    def expand(geometry: Tensor, length: int) -> tuple[Tensor, Tensor]:
        first, count = geometry[:, :bins, None], geometry[:, bins:, None]
        step = torch.arange(min(length, size), device=geometry.device).to(geometry.dtype)
        pixels = (first + torch.minimum(step, count - 1)).clamp(0, size - 1).long()
        return pixels, (step < count) / count.clamp(min=1)

    return Axis(torch.cat([firsts, counts], 1), counts.amax(1).clamp(min=1), expand)


def _rounded(value: Tensor) -> Tensor:
    """Halves go away from zero, as in C."""
    value = value.nan_to_num().clamp(-(2**31), 2**31)
    whole = value.trunc()
    return whole + value.sign() * ((value - whole).abs() >= 0.5)


class Taps(NamedTuple):
    """What some boxes read from a table with the rows [image, plane, y, x]."""

    boxes: Tensor  # [k]: their places among all boxes
    lines: Tensor  # [k, bins down, 1 or bins across, taps down]: the rows at x = 0
    line_weights: Tensor  # [k, bins down, taps down]
    columns: Tensor  # [k, bins across, taps across]
    column_weights: Tensor

    def pieces(self, channels: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Rows and weights, both [k, bins down, bins across, taps]. Only a very large box needs several."""
        _, down, _, taps_down = self.lines.shape
        for part in chunks(taps_down, down * self.columns.numel() * (channels + 3), self.boxes.device):
            rows = self.lines[..., part, None] + self.columns[:, None, :, None]
            weights = self.line_weights[:, :, None, part, None] * self.column_weights[:, None, :, None]
            yield rows.flatten(3), weights.flatten(3)


def taps(images: Tensor, y: Axis, x: Axis, table_shape: torch.Size, device: torch.device) -> Iterator[Taps]:
    """With more than one plane, each bin reads its own."""
    _, planes, height, width, channels = table_shape
    keys, order = (_bucket(y.lengths) << 32 | _bucket(x.lengths)).sort(stable=True)
    keys, counts = keys.unique_consecutive(return_counts=True)
    uploaded = torch.stack([order, images[order]], 1), y.geometry[order], x.geometry[order]
    groups = (tensor.to(device).split(counts.tolist()) for tensor in uploaded)
    for key, places, y_geometry, x_geometry in zip(keys.tolist(), *groups):
        lines, line_weights = y.expand(y_geometry, key >> 32)
        columns, column_weights = x.expand(x_geometry, key & 0xFFFFFFFF)
        plane = torch.arange(planes, device=device).view(lines.shape[1] if planes > 1 else 1, -1, 1)
        for part in chunks(len(places), lines[0].numel() * columns[0].numel() * (channels + 3), device):
            maps = places[part, 1, None, None, None] * planes + plane
            rows = (maps * height + lines[part, :, None]) * width
            yield Taps(places[part, 0], rows, line_weights[part], columns[part], column_weights[part])


def _bucket(lengths: Tensor) -> Tensor:
    """Rounds up to 1, 2, 3, 4, 6, 8, 12, 16..."""
    unit = (lengths.log2().floor() - 1).clamp(min=0).exp2()
    return ((lengths / unit).ceil() * unit).long()
