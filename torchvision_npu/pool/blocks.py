"""Blocks of memory, and how each tells that nothing can reach it.

In this process that is the count of references to its storage. For another process, a shared block is opened
anew and locked. The kernel holds that lock for as long as any descriptor or mapping made from that opening
exists, wherever it has been sent or inherited, and drops it when a process dies.
"""

from __future__ import annotations

import ctypes
import fcntl
import os
import sys
import weakref
from functools import cache
from typing import Any

import torch
from torch.multiprocessing import reductions

_MFD_CLOEXEC = 1
_memfd_create = getattr(ctypes.CDLL(None), "memfd_create", None)  # conda's Pythons lack the one in `os`
_COUNT_OFFSET = ctypes.sizeof(ctypes.c_void_p)  # in c10's `intrusive_ptr_target`, after the virtual table

is_supported = False  # whether torch has the internals that this file reads


class Counted:
    """Holds a storage. Its count is read in place: CPU builds of torch before 2.8 have no call for it."""

    def __init__(self, storage: Any) -> None:
        self.storage = storage

    def _references(self) -> tuple[int, int, int]:
        """Another thread may swap the one kind of reference for the other meanwhile."""
        count = ctypes.c_uint32.from_address(self.storage._cdata + _COUNT_OFFSET)
        return count.value, sys.getrefcount(self.storage), count.value

    def is_referenced(self) -> bool:
        """By anything but this."""
        return self._references() != _references_when_alone()


@cache
def _references_when_alone() -> tuple[int, int, int]:
    counted = Counted(torch.UntypedStorage(1, device="cpu"))
    return counted._references()


@cache
def _counts_follow_tensors() -> bool:
    counted = Counted(torch.UntypedStorage(8, device="cpu"))
    for use in lambda it: it, lambda it: it[:4], torch.empty(0, dtype=torch.uint8, device="cpu").new:
        user = use(counted.storage)
        was_referenced = counted.is_referenced()
        del user
        if not was_referenced or counted.is_referenced():
            return False
    return True


def can_count() -> bool:
    return is_supported and _counts_follow_tensors()


class Block(Counted):
    batch = 0  # the latest that it was lent for
    size: int  # the bytes that have been used

    def __init__(self, size: int) -> None:
        raise NotImplementedError

    def fits(self, size: int) -> bool:
        raise NotImplementedError

    def is_free(self) -> bool:
        raise NotImplementedError

    def is_spoilt(self) -> bool:
        """Whether it can never be lent again."""
        return False

    def look_again(self) -> bool:
        """Asks the system whether other processes have let go of it. True if that is news."""
        return False

    def lend(self, size: int) -> torch.UntypedStorage:
        raise NotImplementedError

    def has_lent(self, storage: Any) -> bool:
        raise NotImplementedError


class PrivateBlock(Block):
    """torch's own memory, so that a tensor over it can be resized."""

    is_being_sent = False  # its tensors are gone, and its values are still to be copied

    def __init__(self, size: int) -> None:
        self.storage, self.size = torch.UntypedStorage(size, device="cpu"), size
        self._state_when_new = self._state()

    def _state(self) -> tuple[object, ...]:
        """`share_memory_`, `resize_` and `numpy` each change a storage for good."""
        storage = self.storage
        return (
            storage.data_ptr(),
            storage.nbytes(),
            storage.is_shared(),
            getattr(storage, "resizable", bool)(),
        )

    def fits(self, size: int) -> bool:
        return size == self.size

    def is_free(self) -> bool:
        return not (self.is_referenced() or self.is_being_sent or self.is_spoilt())

    def is_spoilt(self) -> bool:
        return self._state() != self._state_when_new

    def lend(self, size: int) -> torch.UntypedStorage:
        return self.storage

    def has_lent(self, storage: Any) -> bool:
        return storage._cdata == self.storage._cdata


def mapped(descriptor: int, size: int) -> torch.UntypedStorage:
    """As torch maps its shared memory. The storage has a copy of the descriptor."""
    return torch.UntypedStorage._new_shared_fd_cpu(descriptor, size)  # type: ignore[attr-defined]


class SharedBlock(Block):
    """An anonymous file, which does not count against /dev/shm. A container may have only 64 MB there."""

    _lent = 0
    _is_away = False
    _mapping: Counted | None = None
    _mapped_at = 0

    def __init__(self, size: int) -> None:
        self._file = _memfd_create(b"torchvision_npu", _MFD_CLOEXEC) if _memfd_create else -1
        if self._file < 0:
            raise OSError("no anonymous file")
        weakref.finalize(self, os.close, self._file).atexit = False
        self.size, self._capacity = size, 2 * size  # pages that are never touched cost nothing
        os.ftruncate(self._file, self._capacity)
        self.storage = torch.UntypedStorage.from_file(self._path, True, self._capacity)

    @property
    def _path(self) -> str:
        return f"/proc/self/fd/{self._file}"

    def fits(self, size: int) -> bool:
        return self.size <= 2 * size and size <= self._capacity

    def is_free(self) -> bool:
        """torch notes a file that it has sent by itself, and so without our lock."""
        if self._is_away or self.is_referenced() or (self._mapping and self._mapping.is_referenced()):
            return False
        return not (self._mapping and reductions.fd_id(self._file) in reductions.shared_cache)

    def look_again(self) -> bool:
        if not self._is_away:
            return False
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return False
        fcntl.flock(self._file, fcntl.LOCK_UN)
        self._is_away = False
        return True

    def lend(self, size: int) -> torch.UntypedStorage:
        """A slice of a storage is a storage of its own, which keeps the whole alive."""
        part = self.storage[:size]
        self.size, self._lent = max(self.size, size), part._cdata
        return part

    def lend_as_shared(self, size: int) -> torch.UntypedStorage:
        """torch takes this one for shared memory of its own, and so never moves its values."""
        kept = self._mapping
        if not kept or (kept.storage.nbytes(), kept.storage.data_ptr()) != (size, self._mapped_at):
            kept = self._mapping = Counted(mapped(self._file, size))
            self._mapped_at = kept.storage.data_ptr()
        self._lent = kept.storage._cdata
        return kept.storage

    def has_lent(self, storage: Any) -> bool:
        return storage._cdata == self._lent and storage.data_ptr() in (
            self.storage.data_ptr(),
            self._mapped_at,
        )

    def locked_descriptor(self) -> int:
        """For the caller to close."""
        descriptor = os.open(self._path, os.O_RDWR)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        self._is_away = True
        return descriptor


@cache
def _locks_follow_descriptors() -> bool:
    """A sandbox's kernel may do otherwise."""
    block = SharedBlock(8)
    descriptor = block.locked_descriptor()
    copy = os.dup(descriptor)
    os.close(descriptor)
    was_free = block.look_again()
    os.close(copy)
    return not was_free and block.look_again()


def can_share() -> bool:
    return can_count() and _locks_follow_descriptors()
