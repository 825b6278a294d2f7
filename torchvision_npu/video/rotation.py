"""Turns and mirrors frames as the container asks, one at a time and in their own memory."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch

from ..engines import stock
from ..engines.host.threads import available
from ..native import MISSING, core


class Orientation(NamedTuple):
    """The flips come first."""

    flips_rows: bool = False
    flips_columns: bool = False
    transposes: bool = False


def orientation_of(frame: Any) -> Orientation:
    """From FFmpeg's display matrix, which shows (x, y) at (ax + cy, bx + dy). To the nearest quarter turn."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return Orientation()
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    return Orientation(c < 0, b < 0, True) if abs(b) > abs(a) else Orientation(d < 0, a < 0)


def _with_core(frames: torch.Tensor, way: Orientation) -> None:
    """A frame is read, flipped by its strides, before anything is stored over it."""
    _, height, width, _ = frames.shape
    size, down, across = frames[0].nbytes, 3 * width * (-1) ** way.flips_rows, 3 * (-1) ** way.flips_columns
    first = max(0, -down * (height - 1)) + max(0, -across * (width - 1))
    programs = tuple(
        (
            ("array", start + first, height, width, 3, down, across, 1),
            *[("transpose",)] * way.transposes,
            ("store_interleaved", start, size),
        )
        for start in range(frames.data_ptr(), frames.data_ptr() + frames.nbytes, size)
    )
    core.run(programs, available())


def turned(frames: torch.Tensor, way: Orientation, planar: bool = False) -> torch.Tensor:
    """Takes contiguous [T, H, W, 3], or if `planar` [T, 3, H, W]."""
    if not any(way):
        return frames
    rows, shape = 1 + planar, list(frames.shape)
    if way.transposes:
        shape[rows], shape[rows + 1] = shape[rows + 1], shape[rows]
    result = frames.view(shape)
    if frames.is_cpu and frames.numel() and not (planar or MISSING):
        _with_core(frames, way)
        return result
    flipped = [rows - 1] * way.flips_rows + [rows] * way.flips_columns
    for frame, place in zip(frames, result):
        copy = stock.quick_to_flip(frame).flip(flipped) if flipped else frame.clone()
        place.copy_(copy.transpose(rows - 1, rows) if way.transposes else copy)
    return result
