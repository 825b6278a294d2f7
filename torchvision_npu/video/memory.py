"""Allocates results, and refuses those that cannot fit."""

from __future__ import annotations

import numpy as np
import torch

from ..machine import free_memory


def _refusal(name: str, count: int, height: int, width: int, obstacle: str) -> MemoryError:
    return MemoryError(
        f"{name}: {count} frames of {width}x{height} take {count * height * width * 3 / 2**20:,.0f} MiB, "
        f"{obstacle}. Read a part, with read_video(filename, start_pts, end_pts, pts_unit='sec') or "
        "torchvision_npu.read_frames(filename, indices)."
    )


def require_room(name: str, what: str, size: int) -> None:
    if size > (room := free_memory()):
        raise MemoryError(f"{name}: {what} would not fit in the {room / 2**20:,.0f} MiB that are available")


def empty(height: int = 1, width: int = 1) -> torch.Tensor:
    """No frames, by default in the shape that torchvision gave them."""
    return torch.empty((0, height, width, 3), dtype=torch.uint8, device="cpu")


def on_host(name: str, count: int, height: int, width: int) -> np.ndarray:
    """[T, H, W, 3]. NumPy asks for huge pages, which fill far sooner than torch's small ones."""
    room = free_memory()
    if count * height * width * 3 > room:
        raise _refusal(name, count, height, width, f"and only {room / 2**20:,.0f} MiB are available")
    try:
        return np.empty((count, height, width, 3), np.uint8)
    except MemoryError:
        raise _refusal(name, count, height, width, "more than this process may allocate") from None


def on_device(name: str, count: int, height: int, width: int, device: str, planar: bool) -> torch.Tensor:
    """[T, 3, H, W] if `planar`, else [T, H, W, 3]."""
    shape = (count, 3, height, width) if planar else (count, height, width, 3)
    try:
        return torch.empty(shape, dtype=torch.uint8, device=device)
    except RuntimeError as error:
        if "out of memory" not in str(error):
            raise
        raise _refusal(name, count, height, width, "more than the device has free") from error
