"""Turns frames as the container asks, one at a time and in their own memory."""

from __future__ import annotations

import torch

from ..engines import stock
from ..engines.host.threads import available
from ..native import MISSING, core


def _with_core(frames: torch.Tensor, turns: int) -> None:
    """A frame is read, flipped by its strides, before anything is stored over it."""
    _, height, width, _ = frames.shape
    size, down, across = frames[0].nbytes, 3 * width * (-1 if turns > 1 else 1), 3 * (-1 if turns < 3 else 1)
    first = max(0, -down * (height - 1)) + max(0, -across * (width - 1))
    programs = tuple(
        (
            ("array", start + first, height, width, 3, down, across, 1),
            *[("transpose",)] * (turns % 2),
            ("store_interleaved", start, size),
        )
        for start in range(frames.data_ptr(), frames.data_ptr() + frames.nbytes, size)
    )
    core.run(programs, available())


def turned(frames: torch.Tensor, turns: int, planar: bool = False) -> torch.Tensor:
    """Takes contiguous [T, H, W, 3], or if `planar` [T, 3, H, W], and quarter turns anticlockwise."""
    if not turns:
        return frames
    rows, shape = 1 + planar, list(frames.shape)
    if turns % 2:
        shape[rows], shape[rows + 1] = shape[rows + 1], shape[rows]
    result = frames.view(shape)
    if frames.is_cpu and frames.numel() and not (planar or MISSING):
        _with_core(frames, turns)
        return result
    flipped = {1: [rows], 2: [rows - 1, rows], 3: [rows - 1]}[turns]
    for frame, place in zip(frames, result):
        copy = stock.quick_to_flip(frame).flip(flipped)
        place.copy_(copy.transpose(rows - 1, rows) if turns % 2 else copy)
    return result
