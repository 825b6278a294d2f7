"""Runs one workload in a process of its own, on stock or with the plugin, an epoch at a time."""

from __future__ import annotations

import contextlib
import hashlib
import io
import itertools
import multiprocessing
import os
import random
import re
import sys
import time
import warnings
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Callable

import numpy as np
import torch
from PIL import Image

from .frameworks import FRAMEWORKS
from .registry import WORKLOADS


def _leaves(value: Any) -> Iterator[Any]:
    """Each part's type and layout as text, then its bytes."""
    yield type(value).__name__
    if isinstance(value, torch.Tensor):
        yield f"{value.dtype} {value.shape} {value.is_contiguous()}"
        yield value.contiguous().numpy()
    elif isinstance(value, (np.ndarray, Image.Image)):
        yield str(np.shape(value))
        yield value.tobytes()
    elif isinstance(value, (Mapping, list, tuple)):
        for part in value.items() if isinstance(value, Mapping) else value:
            yield from _leaves(part)
    else:
        yield repr(value)


def digest(value: Any) -> str:
    total = hashlib.sha256()
    for leaf in _leaves(value):
        total.update(leaf.encode() if isinstance(leaf, str) else leaf)
    return total.hexdigest()


def _megabytes(field: str, file: str = "self/status") -> float:
    return sum(map(int, re.findall(rf"(?m)^{field}:\s+(\d+)", Path("/proc", file).read_text()))) / 1024


def _processes() -> list[int | None]:
    return [os.getpid(), *(worker.pid for worker in multiprocessing.active_children())]


def _statistics() -> list[list[str]]:
    return [Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in _processes()]


class Script:
    """What lives in that process."""

    def start(self, has_plugin: bool, folder: Path | None) -> None:
        warnings.simplefilter("ignore")
        torch.set_num_threads(1)
        multiprocessing.set_start_method("fork", force=True)  # the workloads hold lambdas
        if has_plugin:
            os.environ["TORCHVISION_NPU_ENGINE"] = "host"  # a device's batches are close, not identical
            sys.path[:0] = [str(folder)] if folder else []
            import torchvision_npu

            assert not folder or Path(torchvision_npu.__file__).is_relative_to(folder), "no such build there"
            torchvision_npu.set_image_backend("npu")

    def make_loader(self, name: str, root: Path, batch_size: int, workers: int) -> None:
        self._seed(0)
        with contextlib.redirect_stdout(io.StringIO()):  # pycocotools prints its progress
            self.loader = (WORKLOADS | FRAMEWORKS)[name].make_loader(
                root, batch_size=batch_size, num_workers=workers, persistent_workers=workers > 0
            )
        self.idle_megabytes = _megabytes("VmRSS")

    def digests(self) -> list[str]:
        """Of each batch of an epoch, and of the random state after it."""
        self._seed(0)
        return [*map(digest, self.loader), digest((torch.rand(1), random.random(), np.random.random()))]

    def begin_epoch(self, seed: int, cores: set[int]) -> None:
        self._seed(seed)
        os.sched_setaffinity(0, cores)
        self.batches = (True for _ in itertools.chain.from_iterable([self.loader]))  # it starts when timed

    def seconds(self, batches: int | None, clock: Callable[[], float] = time.perf_counter) -> float:
        """For the epoch's next batches. None means all that are left."""
        started = clock()
        sum(itertools.islice(self.batches, batches))
        return clock() - started

    def cpu_seconds(self) -> float:
        """For an epoch, in this process and its workers."""

        def ticks() -> int:
            return sum(int(fields[11]) + int(fields[12]) for fields in _statistics())

        before = ticks()
        sum(True for _ in self.loader)
        return (ticks() - before) / os.sysconf("SC_CLK_TCK")

    def memory_rise(self) -> float:
        return _megabytes("VmHWM") - self.idle_megabytes

    def page_faults(self) -> int:
        """So far, in this process and its workers."""
        return sum(int(fields[7]) for fields in _statistics())

    def peak_megabytes(self) -> float:
        """Of this process and its workers, sampled through an epoch in which each batch is read."""

        def mapped(field: str) -> float:
            return sum(_megabytes(field, f"{pid}/smaps_rollup") for pid in _processes())

        others = _megabytes("Shmem", "meminfo") - mapped("Pss_Shmem")
        with ThreadPoolExecutor(1) as pool:
            epoch, peak = pool.submit(lambda: [digest(batch) for batch in self.loader]), 0.0
            while not (peak and epoch.done()):
                shared = _megabytes("Shmem", "meminfo") - others  # no process maps a batch on its way
                peak = max(peak, mapped("(?:Pss_Anon|Pss_File)") + shared)
        return peak

    def profile(self) -> str:
        import torchvision_npu

        with torchvision_npu.profile() as profile:
            sum(True for _ in self.loader)
        return str(profile)

    def stop(self) -> None:
        self.loader = None  # ends its workers

    @staticmethod
    def _seed(seed: int) -> None:
        torch.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)


_script = Script()


def _call(method: str, *arguments: Any) -> Any:
    return getattr(_script, method)(*arguments)


@contextlib.contextmanager
def script_process(has_plugin: bool, folder: Path | None = None) -> Iterator[Callable[..., Future[Any]]]:
    """Gives a function that calls a method of the process's `Script`. `folder` holds another build."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        pool.submit(_call, "start", has_plugin, folder).result()
        try:
            yield lambda *call: pool.submit(_call, *call)
        finally:
            pool.submit(_call, "stop")
