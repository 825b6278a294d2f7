"""Spreads the host's work over threads. The core releases the GIL."""

from __future__ import annotations

import os
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import accumulate
from typing import Any, Callable, TypeVar

import torch

from ... import machine

T = TypeVar("T")
_MOST_BYTES = 384 << 20


def available() -> int:
    """New threads inherit this one's affinity, which torch_npu may have narrowed to a few cores."""
    return int(min(torch.get_num_threads(), len(os.sched_getaffinity(0)), machine.cpu_quota()))


def within_memory(threads: int, sizes: list[int]) -> int:
    """As many as can run the largest of these jobs at once. A host may show hundreds of cores."""
    held = accumulate(sorted(sizes, reverse=True)[:threads])
    return max(1, sum(total <= _MOST_BYTES for total in held))


def spread(work: Callable[[T], None], jobs: Sequence[T], threads: int) -> None:
    """The threads end with the call, which is what makes a later fork safe."""
    if min(threads, len(jobs)) < 2:
        for job in jobs:
            work(job)
        return
    in_inference_mode, remaining = torch.is_inference_mode_enabled(), iter(jobs)

    def drain() -> None:
        with torch.inference_mode(in_inference_mode):
            for job in remaining:
                work(job)

    with ThreadPoolExecutor(threads, "torchvision_npu") as pool:
        futures = []
        with suppress(RuntimeError):  # no thread starts once the script's main thread has ended
            for _ in range(min(threads, len(jobs))):
                futures.append(pool.submit(drain))
        for future in futures:
            future.result()
    drain()


def mapped(work: Callable[[T], Any], jobs: Sequence[T], threads: int) -> list[Any]:
    """The results in order. Of several errors, it raises the earliest job's."""
    futures: list[Future[Any]] = [Future() for _ in jobs]

    def attempt(index: int) -> None:
        try:
            futures[index].set_result(work(jobs[index]))
        except Exception as error:
            futures[index].set_exception(error)

    spread(attempt, range(len(jobs)), threads)
    return [future.result() for future in futures]
