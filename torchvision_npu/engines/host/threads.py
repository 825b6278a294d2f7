"""Spreads the host's work over threads. The core releases the GIL."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Callable, TypeVar

import torch

T = TypeVar("T")


def spread(work: Callable[[T], None], jobs: Sequence[T], threads: int) -> None:
    """The threads end with the call, which is what makes a later fork safe."""
    if min(threads, len(jobs)) < 2:
        for job in jobs:
            work(job)
        return
    in_inference_mode = torch.is_inference_mode_enabled()

    def work_in_thread(job: T) -> None:
        with torch.inference_mode(in_inference_mode):
            work(job)

    with ThreadPoolExecutor(threads, "torchvision_npu") as pool:
        list(pool.map(work_in_thread, jobs))
