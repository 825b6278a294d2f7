"""The memory in which a worker sends a packed batch.

It holds whole files, so it can be far larger than stock's batch. It is therefore an anonymous file, which
does not count against /dev/shm, where a container may have only 64 MB.
"""

from __future__ import annotations

import os
import tempfile
from multiprocessing.reduction import DupFd
from typing import IO, Any

import torch


def _anonymous_file() -> IO[bytes]:
    if hasattr(os, "memfd_create"):  # conda's Pythons are built without it
        return open(os.memfd_create("torchvision_npu"), "r+b")
    return tempfile.TemporaryFile()


def _mapped(descriptor: int, length: int) -> torch.Tensor:
    """The mapping keeps no descriptor open."""
    return torch.from_file(f"/proc/self/fd/{descriptor}", True, length, dtype=torch.uint8, device="cpu")


def _received(handle: Any, length: int) -> torch.Tensor:
    with open(handle.detach(), "rb", buffering=0) as file:
        return _mapped(file.fileno(), length)


class SentPayload:
    """It unpickles as a tensor of its bytes."""

    def __init__(self, length: int) -> None:
        self._file = _anonymous_file()
        self._file.truncate(length)
        self.bytes = _mapped(self._file.fileno(), length)

    def write(self, data: memoryview, offset: int) -> None:
        """Writing to the file spares a fault for each page, which would cost more than the copy."""
        self._file.seek(offset)
        self._file.write(data)
        self._file.flush()

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (DupFd(self._file.fileno()), len(self.bytes))

    def __del__(self) -> None:
        self._file.close()
