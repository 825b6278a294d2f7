"""Converts decoded frames to RGB, on threads, into their places in one array."""

from __future__ import annotations

import threading
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from av.video.reformatter import VideoReformatter

from . import memory

# Whole frames on each thread beat slices of one frame on all of them. Older PyAV never slices.
_ONE_THREAD: dict[str, Any] = {"threads": 1} if "threads" in (VideoReformatter.reformat.__doc__ or "") else {}


class FrameBuffer:
    def __init__(self, name: str, count: int, threads: int) -> None:
        self._name, self._count, self._threads = name, count, threads
        self._pixels: np.ndarray | None = None
        self._unwritten = set(range(count))
        self._pool = ThreadPoolExecutor(threads, "torchvision_npu-video") if threads > 1 else None
        self._converting: deque[Future[None]] = deque()
        self._local = threading.local()

    def __enter__(self) -> FrameBuffer:
        return self

    def __exit__(self, *error: object) -> None:
        if self._pool:
            self._pool.shutdown()
        # A traceback that holds the buffer must not hold a failed attempt's pixels.
        self._pixels = None

    def put(self, frame: Any, slots: list[int]) -> None:
        if self._pixels is None:
            self._pixels = memory.on_host(self._name, self._count, frame.height, frame.width)
        _, height, width, _ = self._pixels.shape
        if (frame.height, frame.width) != (height, width):
            raise ValueError(
                f"{self._name}: the frame size changes from {width}x{height} to "
                f"{frame.width}x{frame.height}. Read each part by itself."
            )
        self._unwritten.difference_update(slots)
        self._wait(leaving=self._threads)
        if self._pool:
            with suppress(RuntimeError):  # the pool takes no work once the script's main thread has ended
                return self._converting.append(self._pool.submit(self._convert, frame, self._pixels, slots))
        self._convert(frame, self._pixels, slots)

    def finish(self) -> torch.Tensor:
        """[T, H, W, 3]."""
        self._wait(leaving=0)
        if self._unwritten:
            raise RuntimeError(f"{self._name}: {len(self._unwritten)} frames could not be decoded")
        if self._pixels is None:
            return memory.empty()
        return torch.from_numpy(self._pixels)

    def _wait(self, leaving: int) -> None:
        while len(self._converting) > leaving:
            self._converting.popleft().result()

    def _convert(self, frame: Any, pixels: np.ndarray, slots: list[int]) -> None:
        if not hasattr(self._local, "reformatter"):
            self._local.reformatter = VideoReformatter()
        # PyAV takes no destination, and swscale's vector code writes past the end of an unpadded row.
        rgb = self._local.reformatter.reformat(frame, format="rgb24", **_ONE_THREAD).to_ndarray()
        for slot in slots:
            pixels[slot] = rgb
