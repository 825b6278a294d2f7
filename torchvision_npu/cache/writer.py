"""Writes one entry while the next file is decoded."""

from __future__ import annotations

import os
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Callable


class Writer:
    """One thread's, for one batch. Its own thread ends with the batch, which makes a later fork safe."""

    latest: tuple[bytes, Any] | None = None  # the key and pixels of the only entry that may be unfinished

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(1, "torchvision_npu")
        self._job: Future[Any] | None = None
        self._process = os.getpid()

    @property
    def is_usable(self) -> bool:
        """The child of a dataset that forks has no such thread."""
        return self._process == os.getpid()

    def _wait(self) -> None:
        if self._job:
            self._job.result()

    def submit(self, key: bytes, pixels: Any, write: Callable[[], Any]) -> None:
        self._wait()
        try:
            self.latest, self._job = (key, pixels), self._pool.submit(write)
        except RuntimeError:  # no thread may start: the main one has ended, or there are too many
            self._pool.shutdown(cancel_futures=True)
            write()

    def close(self) -> None:
        if self.is_usable:
            self._pool.shutdown()
            self._wait()
