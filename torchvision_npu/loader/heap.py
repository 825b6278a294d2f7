"""Has glibc keep a worker's freed memory, so that its large temporaries stop costing fresh pages."""

from __future__ import annotations

import ctypes
import mmap
import os
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_MAX = 1, -1, -4
_BATCHES_BETWEEN_TRIMS = 32
_SLACK = 32 << 20


@cache
def _glibc() -> Any:
    """None if the user has chosen another allocator, or any of this one's settings."""
    if "glibc.malloc." in os.environ.get("GLIBC_TUNABLES", "") or any(
        name.startswith("MALLOC_") for name in os.environ
    ):
        return None
    with suppress(OSError, AttributeError):
        glibc = ctypes.CDLL("libc.so.6")
        ours, in_use = (
            ctypes.cast(each.malloc, ctypes.c_void_p).value for each in (glibc, ctypes.CDLL(None))
        )
        if ours == in_use and glibc.mallopt and glibc.malloc_trim:
            return glibc
    return None


def _private_bytes() -> int:
    _, resident, shared = Path("/proc/self/statm").read_text().split()[:3]
    return (int(resident) - int(shared)) * mmap.PAGESIZE


class Heap:
    """Trimmed now and then, and at once when it outgrows a batch's need: by an outlier, or by holes."""

    def __init__(self) -> None:
        if glibc := _glibc():
            # Small chunks in fast bins would keep the large ones around them from merging.
            for setting, value in (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1), (_M_MXFAST, 0):
                glibc.mallopt(setting, value)
        self.trim()

    def trim(self) -> None:
        if glibc := _glibc():
            glibc.malloc_trim(0)
            self._trimmed, self._need, self._batches = _private_bytes(), 0, 0

    def after_batch(self) -> None:
        if _glibc():
            kept, self._batches = _private_bytes() - self._trimmed, self._batches + 1
            if self._batches <= 2:  # a batch is still being sent while the next is made
                self._need = max(self._need, kept)
            if kept > 1.25 * self._need + _SLACK or self._batches >= _BATCHES_BETWEEN_TRIMS:
                self.trim()
