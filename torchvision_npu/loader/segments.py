"""The memory in which a worker sends a batch that the script will never see.

A segment is an anonymous file, so it does not count against /dev/shm, where a container may have only 64 MB.
Fresh pages cost as much as filling them, so the worker uses one again once the receiver has cleared its first
byte. The receiver keeps it mapped, and is sent its descriptor only once.
"""

from __future__ import annotations

import ctypes
import os
import tempfile
import weakref
from multiprocessing.reduction import DupFd
from typing import IO, Any

import numpy as np
import torch

_HEADER, _SLOTS, _MFD_CLOEXEC = 64, 8, 1
_memfd_create = getattr(ctypes.CDLL(None), "memfd_create", None)  # conda's Pythons lack the one in `os`

_own: list[_Segment] = []  # in a worker, by slot
_mapped: dict[tuple[int, int, int], np.ndarray] = {}  # in the training process, by receiver, worker and slot
_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(before=_count_fork, after_in_child=_own.clear)
os.register_at_fork(after_in_child=_mapped.clear)


def _anonymous_file() -> IO[bytes]:
    descriptor = _memfd_create(b"torchvision_npu", _MFD_CLOEXEC) if _memfd_create else -1
    return open(descriptor, "r+b") if descriptor >= 0 else tempfile.TemporaryFile()


def _map(file: IO[bytes]) -> np.ndarray:
    """The mapping keeps no descriptor open."""
    path = f"/proc/self/fd/{file.fileno()}"
    return torch.from_file(path, True, os.path.getsize(path), dtype=torch.uint8, device="cpu").numpy()


class _Segment:
    def __init__(self, length: int) -> None:
        self.file, self.was_sent = _anonymous_file(), False
        weakref.finalize(self, self.file.close)
        self.file.truncate(_HEADER + length + length // 2)  # pages that are never touched cost nothing
        self.memory = _map(self.file)


class Lease:
    """A worker fills `bytes`. It unpickles as a tensor of them."""

    def __init__(self, length: int, receiver: int) -> None:
        free = [slot for slot, segment in enumerate(_own) if not segment.memory[0]]
        fitting = [slot for slot in free if len(_own[slot].memory) >= _HEADER + length]
        slot = (fitting or free or [min(len(_own), _SLOTS - 1)])[0]
        if not fitting:
            _own[slot : slot + 1] = [_Segment(length)]
        self._segment, self._key = _own[slot], (receiver, os.getpid(), slot)
        self._segment.memory[0] = 1
        self.bytes = torch.from_numpy(self._segment.memory[_HEADER : _HEADER + length])

    def __reduce__(self) -> tuple[Any, ...]:
        segment = self._segment
        handle, segment.was_sent = None if segment.was_sent else DupFd(segment.file.fileno()), True
        return _received, (self._key, handle, len(self.bytes))


def _received(key: tuple[int, int, int], handle: Any, length: int) -> torch.Tensor:
    if handle:
        with open(handle.detach(), "rb", buffering=0) as file:
            _mapped[key] = _map(file)
    part = _mapped[key][_HEADER : _HEADER + length]  # every view of the tensor keeps this array alive
    weakref.finalize(part, _release, _mapped[key], _forks).atexit = False
    return torch.from_numpy(part)


def _release(memory: np.ndarray, forks: int) -> None:
    if forks == _forks:  # or a child may still read it
        memory[0] = 0


def forget(receiver: int) -> None:
    for key in [key for key in list(_mapped) if key[0] == receiver]:
        del _mapped[key]
