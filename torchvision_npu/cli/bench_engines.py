"""`bench` on a machine with a device: which engine feeds it best, and at what cost to the training thread."""

from __future__ import annotations

import os
import statistics
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from time import thread_time
from typing import Any, Callable, NamedTuple
from unittest import mock

from ..engines import DeviceEngine
from ..loader.containers import map_leaves
from . import timing
from .recipes import recipe

STOCK = "stock"
_CLEAR_LEAD = 1.05  # less than this is noise
_ADVICE = {
    "auto": "Use the default, with TORCHVISION_NPU_ENGINE unset: no other is clearly quicker.",
    "host": "Use TORCHVISION_NPU_ENGINE=host.",
    "dvpp": "Use TORCHVISION_NPU_ENGINE=dvpp if none of your files is damaged, since it does not check them.",
    "cuda": "Use TORCHVISION_NPU_ENGINE=cuda.",
    STOCK: "Use the 'PIL' backend: no engine is quicker.",
}

Setting = Callable[[], AbstractContextManager[Any]]


class Times(NamedTuple):
    """Seconds, for each round."""

    elapsed: list[float]
    training_thread: list[float]  # its CPU time


@contextmanager
def _on_engine(name: str) -> Iterator[None]:
    with mock.patch.dict(os.environ, TORCHVISION_NPU_ENGINE=name), timing.running_as(timing.OURS):
        yield


def settings_for(engine: DeviceEngine) -> dict[str, Setting]:
    names = ["host", engine.name, *["auto"] * (engine.name == "dvpp")]
    return {
        STOCK: partial(timing.running_as, timing.STOCK),
        **{name: partial(_on_engine, name) for name in names},
    }


def measure(
    settings: Mapping[str, Setting],
    device: str,
    folder: Path,
    recipe_name: str,
    workers: int,
    images: int,
    rounds: int,
) -> dict[str, Times]:
    """Every batch is pinned and brought to the device, as a training script's is."""
    thread_seconds: dict[str, list[float]] = {name: [] for name in settings}

    def epoch(name: str, loader: Any) -> Iterator[Any]:
        with settings[name]():
            started = thread_time()
            for batch in loader:
                yield map_leaves(batch, lambda field: field.to(device, non_blocking=True))
            thread_seconds[name].append(thread_time() - started)

    epochs: dict[str, timing.Epoch] = {}
    for name, setting in settings.items():
        with setting():
            dataset = timing.image_folder(folder, recipe(recipe_name))
        epochs[name] = partial(
            epoch, name, timing.repeating_loader(dataset, images, workers, pin_memory=True)
        )
    elapsed = timing.interleave(epochs, rounds)
    return {name: Times(elapsed[name], thread_seconds[name][-rounds:]) for name in settings}


def table(times: Mapping[str, Times], images: int) -> str:
    lines = [f"{'engine':<16}{'images/s':>9}  {'over stock':<22}training thread, us an image"]
    for name, (elapsed, thread) in times.items():
        rate, cost = images / statistics.median(elapsed), statistics.median(thread) / images * 1e6
        lines.append(
            f"{name:<16}{rate:>9.0f}  {timing.speedup(times[STOCK].elapsed, elapsed)!s:<22}{cost:.0f}"
        )
    return "\n".join(lines)


def advice(times: Mapping[str, Times]) -> str:
    default = "auto" if "auto" in times else "host"
    leads = {name: timing.speedup(times[default].elapsed, own.elapsed).median for name, own in times.items()}
    quickest = max(leads, key=leads.__getitem__)
    return _ADVICE[quickest if leads[quickest] > _CLEAR_LEAD else default]
