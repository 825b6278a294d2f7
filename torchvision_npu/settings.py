"""The image backend, and the environment variables."""

from __future__ import annotations

import math
import os
import threading
from contextlib import suppress

STOCK_BACKENDS = ("PIL", "accimage")
ADDED_BACKENDS = ("npu", "cv2", "moal")
BACKENDS = STOCK_BACKENDS + ADDED_BACKENDS
ENGINES = ("auto", "dvpp", "cuda", "host")
PRECISIONS = ("match", "fast")
CACHE, CACHE_GB = "TORCHVISION_NPU_CACHE", "TORCHVISION_NPU_CACHE_GB"


class _ThreadState(threading.local):
    backend: str | None = None  # a dataset's own, while it makes a sample


thread = _ThreadState()
process_backend = "PIL"
# Once true, a dataset may hold the 'npu' backend whatever the process's is.
npu_was_used = False
# Under the `run` command the script was written for stock torchvision, and expects its `default_loader`.
script_is_unedited = False


def backend() -> str:
    return thread.backend or process_backend


class using:
    """Sets the backend for this thread. It runs for every sample, and a generator would be slower."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __enter__(self) -> None:
        self.outer, thread.backend = thread.backend, self.name

    def __exit__(self, *error: object) -> None:
        thread.backend = self.outer


def _choice(variable: str, options: tuple[str, ...]) -> str:
    value = os.environ.get(variable) or options[0]
    if value not in options:
        raise ValueError(f"{variable} is {value!r}; it must be one of {', '.join(options)}")
    return value


def requested_engine() -> str:
    return _choice("TORCHVISION_NPU_ENGINE", ENGINES)


def precision() -> str:
    return _choice("TORCHVISION_NPU_PRECISION", PRECISIONS)


def cache_folder() -> str | None:
    folder = os.environ.get(CACHE)
    return os.path.abspath(os.path.expanduser(folder)) if folder else None


def cache_bound() -> int | None:
    """In bytes."""
    if not (os.environ.get(CACHE) and (value := os.environ.get(CACHE_GB))):
        return None
    with suppress(ValueError):
        if 0 <= float(value) < math.inf:
            return round(min(float(value), 1e9) * 1e9)
    raise ValueError(f"{CACHE_GB} is {value!r}; it must be a number of gigabytes, such as 40 or 0.5")
