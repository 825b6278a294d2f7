"""A loader's one pool of memory, for samples, batches and what workers send.

Fresh pages cost the kernel as much as decoding the images that fill them. So a block is handed out again once
nothing can reach it, in this process or any other. Forgetting a block is always safe: its memory then lives
for as long as whatever still uses it.
"""

from __future__ import annotations

import ctypes
import math
import mmap
import os
import resource
import threading
import time
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Callable

import torch

from . import blocks
from .blocks import Block, PrivateBlock, SharedBlock

LARGE = 1 << 19  # bytes; up to this, the allocator's own reuse does as well
_HUGE = 4 << 20
_IDLE_SECONDS = 8.0
_MOST_BLOCKS = 512

_madvise = ctypes.CDLL(None).madvise
_pools: weakref.WeakSet[Pool] = weakref.WeakSet()


class Pool:
    """Threads may share one. A forked or spawned process gets it empty."""

    def __init__(self, batches_in_flight: int = 0) -> None:
        self._batches_in_flight = batches_in_flight
        self.on_idle: Callable[[], None] | None = None
        self._start_empty()
        _pools.add(self)

    def _start_empty(self) -> None:
        self.has_seen_large = False
        self._lock = threading.RLock()
        self._blocks: list[Block] = []  # the most recently used last
        self._batch = 0  # counts them
        self._sizes: dict[int, int] = {}  # of the private blocks asked for, each with its latest batch
        self._active_at, self._is_watched = 0.0, False

    def __reduce__(self) -> tuple[Any, ...]:
        return Pool, (self._batches_in_flight,)

    def start_batch(self) -> None:
        """Forgets the blocks that recent batches have done without."""
        with self._lock:
            self._batch += 1
            oldest = self._batch - self._batches_in_flight - 8
            self._blocks = [it for it in self._blocks if it.batch >= oldest and not it.is_spoilt()]
            self._sizes = {size: batch for size, batch in self._sizes.items() if batch >= self._batch - 1}
            for block in self._blocks:
                block.look_again()
            if self.has_seen_large:
                self.note_large()

    def note_large(self) -> None:
        with self._lock:
            self.has_seen_large, self._active_at = True, time.monotonic()
            if not self._is_watched:
                self._is_watched = True
                with suppress(RuntimeError):  # no thread starts once the script's main thread has ended
                    threading.Thread(target=_watch, args=(weakref.ref(self),), daemon=True).start()

    def _empty_if_idle(self) -> bool:
        with self._lock:
            if time.monotonic() - self._active_at < _IDLE_SECONDS:
                return False
            self._blocks, self._is_watched = [], False
        if self.on_idle:
            self.on_idle()
        return True

    def _take(self, kind: type[Block], size: int) -> torch.UntypedStorage:
        own = [block for block in self._blocks if type(block) is kind]
        fitting = sorted(
            (block for block in reversed(own) if block.fits(size)), key=lambda it: abs(it.size - size)
        )
        block = next((it for it in fitting if it.is_free()), None) or next(
            (it for it in fitting if it.look_again() and it.is_free()), None
        )
        if block:
            self._blocks.remove(block)
        else:
            self._make_room(own)
            block = kind(size)
        self._blocks.append(block)
        block.batch = self._batch
        return block.lend(size)

    def _make_room(self, own: list[Block]) -> None:
        """Before a new block, keeps no more free ones than the last batch used, and few enough files open."""
        free = [block for block in own if block.is_free()]
        excess = sum(it.size for it in free) - sum(it.size for it in own if it.batch == self._batch - 1)
        for block in free:
            if excess > 0 and block.batch < self._batch:
                excess -= block.size
                self._blocks.remove(block)
        most = min(_MOST_BLOCKS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4)
        del self._blocks[: max(0, len(self._blocks) + 1 - most)]

    def private(self, size: int) -> torch.UntypedStorage | None:
        """An ordinary storage, which has to be of that very size. None for a size that may not come again."""
        with self._lock:
            self.note_large()
            has_come_before, self._sizes[size] = size in self._sizes, self._batch
            if not blocks.can_count():
                return None
            own = [block for block in self._blocks if type(block) is PrivateBlock]
            if size >= _HUGE and not any(block.fits(size) for block in own):  # a result whose size varies
                alike = (it for it in own if size < 4 * it.size < 16 * size and it.batch < self._batch)
                for block in [it for it in alike if it.is_free()]:
                    self._blocks.remove(block)
            return self._take(PrivateBlock, size) if has_come_before else None

    def shared(self, size: int) -> torch.UntypedStorage | None:
        """A storage that another process can map. None if the system refuses one."""
        with self._lock, suppress(OSError, RuntimeError):
            self.note_large()
            if blocks.can_share():
                return self._take(SharedBlock, size)
        return None

    def known_as_shared(self, size: int) -> torch.UntypedStorage | None:
        """For where stock's storage would be shared already. A change of size costs a new mapping."""
        with self._lock, suppress(OSError, RuntimeError):
            if (storage := self.shared(size)) is not None:
                return self.block_of(storage).lend_as_shared(size)
        return None

    def block_of(self, storage: torch.UntypedStorage) -> Any:
        with self._lock:
            block = next((block for block in reversed(self._blocks) if block.has_lent(storage)), None)
            if block:
                block.batch = self._batch  # a worker may keep a result, and send it with every batch
            return block

    def __enter__(self) -> None:
        """Serves this thread's results."""
        _thread.pools.append(self)

    def __exit__(self, *error: object) -> None:
        _thread.pools.pop()


def _watch(reference: weakref.ref[Pool]) -> None:
    while True:
        time.sleep(1)
        pool = reference()
        if pool is None or pool._empty_if_idle():
            return
        del pool  # it goes with its loader


class _Thread(threading.local):
    def __init__(self) -> None:
        self.pools: list[Pool] = []


_thread = _Thread()


def tensor_over(
    storage: Any, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape, strides)


def contiguous_strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _ask_for_huge_pages(address: int, size: int) -> None:
    """As NumPy does. Every byte is about to be written, and each fault then brings 512 times as many."""
    skipped = -address % mmap.PAGESIZE
    _madvise(ctypes.c_void_p(address + skipped), ctypes.c_size_t(size - skipped), mmap.MADV_HUGEPAGE)


def empty(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """A dense CPU tensor like any other. Inside a loader, a large one is from its pool."""
    size = math.prod(shape) * dtype.itemsize
    storage = _thread.pools[-1].private(size) if size > LARGE and _thread.pools else None
    if storage is None:
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    else:
        tensor = tensor_over(storage, shape, strides, dtype)
    if size >= _HUGE:
        _ask_for_huge_pages(tensor.data_ptr(), size)
    return tensor


def _before_fork() -> None:
    """A child would share these pages, and may hold a tensor long after this process has dropped it."""
    for pool in list(_pools):
        with pool._lock:
            pool._blocks = [block for block in pool._blocks if type(block) is PrivateBlock]


def _in_child() -> None:
    for pool in list(_pools):
        pool._start_empty()


os.register_at_fork(before=_before_fork, after_in_child=_in_child)
