"""Turns and mirrors frames as the container asks, one at a time and in their own memory."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from av.sidedata.sidedata import SideDataContainer

from ..engines import stock
from ..engines.host.run import run_alone
from ..engines.host.threads import available, spread
from ..native import MISSING
from ..records import steps
from ..records.destination import Destination
from ..records.program import Program
from ..sources.tensor import TensorSource


class Orientation(NamedTuple):
    """The flips come first."""

    flips_rows: bool = False
    flips_columns: bool = False
    transposes: bool = False


def orientation_of(frame: Any) -> Orientation:
    """From FFmpeg's display matrix, which shows (x, y) at (ax + cy, bx + dy). To the nearest quarter turn."""
    # Up to PyAV 18.1.0, `frame.side_data` ties the frame into a cycle, and raises at a kind that it has no
    # name for, such as EXIF. FFmpeg attaches the matrix before those.
    side_data: Any = SideDataContainer.__new__(SideDataContainer)
    with suppress(ValueError):
        side_data.__init__(frame)
    matrix = side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return Orientation()
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    return Orientation(c < 0, b < 0, True) if abs(b) > abs(a) else Orientation(d < 0, a < 0)


def _with_core(frames: torch.Tensor, way: Orientation, result: torch.Tensor) -> None:
    """The core loads a frame before it stores anything over it."""
    every = steps.VerticalFlip(), steps.HorizontalFlip(), steps.Transpose()
    wanted = tuple(step for step, is_wanted in zip(every, way) if is_wanted)

    def turn(index: int) -> None:
        source = TensorSource.of(frames[index].permute(2, 0, 1))
        run_alone(Program(source, wanted), Destination.of(result[index].permute(2, 0, 1)))

    spread(turn, range(len(frames)), available())


def turned(frames: torch.Tensor, way: Orientation, planar: bool = False) -> torch.Tensor:
    """Takes contiguous [T, H, W, 3], or if `planar` [T, 3, H, W]."""
    if not any(way):
        return frames
    rows, shape = 1 + planar, list(frames.shape)
    if way.transposes:
        shape[rows], shape[rows + 1] = shape[rows + 1], shape[rows]
    result = frames.view(shape)
    if frames.is_cpu and frames.numel() and not (planar or MISSING):
        _with_core(frames, way, result)
        return result
    flipped = [rows - 1] * way.flips_rows + [rows] * way.flips_columns
    for frame, place in zip(frames, result):
        copy = stock.quick_to_flip(frame).flip(flipped) if flipped else frame.clone()
        place.copy_(copy.transpose(rows - 1, rows) if way.transposes else copy)
    return result
