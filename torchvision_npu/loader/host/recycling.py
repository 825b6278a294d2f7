"""Memory for batches that is used again once nothing else can reach it.

Fresh pages cost the kernel as much as decoding the images that fill them. So the storages of the latest
batches are kept, and one is handed out again only if no tensor, view, array or other process has it.
"""

from __future__ import annotations

import math
import os
import sys
import threading
from typing import Any

import torch
from torch.multiprocessing import reductions

# Two batches, and this much more for a multi-crop batch's many tensors.
_MOST_BLOCKS, _MOST_EXTRA_BYTES = 32, 256 << 20
_use_count: Any = getattr(torch._C, "_storage_Use_Count", None)  # CPU builds have it from torch 2.8

is_supported = False  # whether torch has the other internals that this file reads


class _Block:
    def __init__(self, size: int, is_shared: bool) -> None:
        self.storage: Any = _storage(size, is_shared)
        self.size, self.is_shared = size, is_shared
        self._references_when_new, self._state_when_new = self._references(), self._state()

    def _references(self) -> tuple[int, int]:
        return _use_count(self.storage._cdata), sys.getrefcount(self.storage)

    def _state(self) -> tuple[object, ...]:
        """`share_memory_`, `resize_` and `numpy` each change a storage for good."""
        storage = self.storage
        return storage.data_ptr(), storage.is_shared(), getattr(storage, "resizable", bool)()

    @property
    def is_referenced(self) -> bool:
        return self._references() != self._references_when_new

    @property
    def is_as_new(self) -> bool:
        """torch remembers each storage that it has sent to another process."""
        if self._state() != self._state_when_new:
            return False
        return (
            not self.is_shared
            or reductions.fd_id(self.storage._get_shared_fd()) not in reductions.shared_cache
        )


_blocks: list[_Block] = []  # the most recently used last
_lock = threading.RLock()


def forget_shared() -> None:
    """Leaves shared memory to the batches' tensors, to be freed with them."""
    with _lock:
        _blocks[:] = [block for block in _blocks if not block.is_shared]


def _before_fork() -> None:
    """A child shares these pages, and may hold a batch long after this process has dropped it."""
    _lock.acquire()
    forget_shared()


def _in_child() -> None:
    _lock._at_fork_reinit()  # type: ignore[attr-defined]
    _blocks.clear()


os.register_at_fork(before=_before_fork, after_in_parent=_lock.release, after_in_child=_in_child)


def _storage(size: int, is_shared: bool) -> torch.UntypedStorage:
    if is_shared and is_supported:
        return torch.UntypedStorage._new_shared(size)
    storage = torch.UntypedStorage(size, device="cpu")
    return storage.share_memory_() if is_shared else storage


def _over(storage: torch.UntypedStorage, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage).resize_(shape)


def fresh(shape: tuple[int, ...], dtype: torch.dtype, is_shared: bool) -> torch.Tensor:
    return _over(_storage(math.prod(shape) * dtype.itemsize, is_shared), shape, dtype)


def empty(shape: tuple[int, ...], dtype: torch.dtype, is_shared: bool) -> torch.Tensor:
    size = math.prod(shape) * dtype.itemsize
    has_name = is_shared and torch.multiprocessing.get_sharing_strategy() != "file_descriptor"
    if has_name or not (is_supported and _use_count):  # any process could open it by that name
        return fresh(shape, dtype, is_shared)
    with _lock:
        used: list[_Block] = []
        free: list[_Block] = []
        blocks = _blocks.copy()  # a finaliser may call `forget_shared` at any point
        for block in blocks:
            (used if block.is_referenced else free).append(block)
        fitting = [old for old in free if (old.size, old.is_shared) == (size, is_shared) and old.is_as_new]
        block = fitting[0] if fitting else _Block(size, is_shared)
        # If none fits, the batches have changed their size and the free blocks are of no more use.
        kept = [*(old for old in blocks if old is not block and (fitting or old in used)), block]
        most = 2 * max(old.size for old in kept) + _MOST_EXTRA_BYTES
        while len(kept) > _MOST_BLOCKS or sum(old.size for old in kept) > most:
            del kept[0]
        _blocks[:] = kept
        return _over(block.storage, shape, dtype)
