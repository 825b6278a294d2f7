"""Memory for batches that is used again once nothing refers to it.

Fresh pages cost the kernel as much as decoding the images that fill them. A block returns only when
the storage over it is freed, so a batch that the user holds, or any view of it, is never overwritten.
"""

from __future__ import annotations

import math
import weakref
from collections import deque
from contextlib import suppress

import numpy as np
import torch

_ALIGNMENT = 64  # as torch's own allocator
# Beyond the newest two, spare blocks are kept up to these limits: enough for a multi-crop batch.
_MOST_SPARES, _MOST_SPARE_BYTES = 16, 256 << 20
# Each operation on a deque is atomic. A lock would deadlock against a finaliser run inside it.
_spare: deque[np.ndarray] = deque(maxlen=_MOST_SPARES)


def _take(size: int) -> np.ndarray:
    with suppress(IndexError):  # another thread took the last one
        for _ in range(len(_spare)):
            block = _spare.pop()
            if size <= len(block) <= 2 * size:
                return block
            _spare.appendleft(block)
    return np.empty(size, np.uint8)


def _give_back(block: np.ndarray) -> None:
    _spare.append(block)
    with suppress(IndexError):
        while len(_spare) > 2 and sum(map(len, _spare.copy())) > _MOST_SPARE_BYTES:
            _spare.popleft()


def empty(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    size = math.prod(shape) * dtype.itemsize
    block = _take(size + _ALIGNMENT)
    start = -block.ctypes.data % _ALIGNMENT
    lease = block[start : start + size]
    weakref.finalize(lease, _give_back, block).atexit = False
    return over(torch.from_numpy(lease).untyped_storage(), shape, dtype)


def over(storage: torch.UntypedStorage, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage).resize_(shape)
