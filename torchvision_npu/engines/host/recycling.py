"""Memory for batches that is used again once nothing refers to it.

Fresh pages cost the kernel as much as decoding the images that fill them. A block returns only when
the storage over it is freed, so a batch that the user holds, or any view of it, is never overwritten.
"""

from __future__ import annotations

import math
import weakref
from collections import deque

import numpy as np
import torch

_ALIGNMENT = 64  # as torch's own allocator
# Enough for a multi-crop batch to find all its blocks again. The oldest spare is dropped.
_spare: deque[np.ndarray] = deque(maxlen=12)


def _take(size: int) -> np.ndarray:
    """Each operation on the deque is atomic, which a lock could not be made against a finaliser."""
    for _ in range(len(_spare)):
        try:
            block = _spare.popleft()
        except IndexError:
            break
        if size <= len(block) <= 2 * size:
            return block
        _spare.append(block)
    if _spare:  # a change of shape would otherwise keep the old blocks for ever
        _spare.clear()
    return np.empty(size, np.uint8)


def empty(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    size = math.prod(shape) * dtype.itemsize
    block = _take(size + _ALIGNMENT)
    start = -block.ctypes.data % _ALIGNMENT
    lease = block[start : start + size]
    weakref.finalize(lease, _spare.append, block).atexit = False
    storage = torch.from_numpy(lease).untyped_storage()
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape)
