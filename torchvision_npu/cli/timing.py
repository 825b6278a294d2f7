"""Times input pipelines side by side, through a real DataLoader."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from time import perf_counter
from typing import Any, Callable, NamedTuple

import torch
import torchvision
from torch.utils.data import DataLoader, Subset
from torchvision.datasets import ImageFolder

from ..patches.table import patch, unpatch
from ..report import no_warnings
from . import UserError
from .recipes import recipe

BATCH_SIZE = 32
STOCK, V2, OURS = "stock PIL", "torchvision v2", "torchvision_npu"

Epoch = Callable[[], Iterable[Any]]


class Spread(NamedTuple):
    median: float
    lowest: float
    highest: float

    @classmethod
    def of(cls, values: Sequence[float]) -> Spread:
        return cls(statistics.median(values), min(values), max(values))

    def __str__(self) -> str:
        return f"{self.median:.2f}x ({self.lowest:.2f}-{self.highest:.2f})"


@contextmanager
def running_as(pipeline: str) -> Iterator[None]:
    """The others run with every patch removed, so that they pay nothing for ours."""
    if pipeline == OURS:
        torchvision.set_image_backend("npu")
        yield
        return
    unpatch()
    try:
        yield
    finally:
        patch()


def _decode_to_tensor(path: str) -> torch.Tensor:
    with no_warnings():  # torchvision 0.29 deprecates its decoders
        return torchvision.io.decode_image(torchvision.io.read_file(path), torchvision.io.ImageReadMode.RGB)


def image_folder(folder: Path, transform: Any, **options: Any) -> ImageFolder:
    try:
        return ImageFolder(str(folder), transform, **options)
    except OSError as error:
        raise UserError(f"{folder} must hold one folder of images for each class ({error})") from error


def repeating_loader(dataset: Any, images: int, workers: int, **options: Any) -> DataLoader[Any]:
    """Exactly `images` samples, spread over a large dataset or going round a small one."""
    stride = max(1, len(dataset) // images)
    subset = Subset(dataset, [index * stride % len(dataset) for index in range(images)])
    return DataLoader(subset, BATCH_SIZE, num_workers=workers, persistent_workers=workers > 0, **options)


def epoch_of(
    pipeline: str, folder: Path, recipe_name: str, images: int, workers: int, **options: Any
) -> Epoch:
    if pipeline == V2:
        options["loader"] = _decode_to_tensor
    with running_as(pipeline):
        dataset = image_folder(folder, recipe(recipe_name, "v2" if pipeline == V2 else "v1"), **options)
    loader = repeating_loader(dataset, images, workers)
    return as_pipeline(pipeline, lambda: loader)


def as_pipeline(pipeline: str, epoch: Epoch) -> Epoch:
    def wrapped() -> Iterator[Any]:
        with running_as(pipeline):
            yield from epoch()

    return wrapped


def wait_for(batch: Any) -> None:
    """A device's work is only queued until something reads the result."""
    first = batch if isinstance(batch, torch.Tensor) else batch[0]
    if not isinstance(first, torch.Tensor):
        wait_for(first)
    elif not first.is_cpu:
        first.flatten()[0].item()


def interleave(epochs: Mapping[str, Epoch], rounds: int) -> dict[str, list[float]]:
    """Each pipeline's seconds in each round, after a round that warms caches and starts workers."""
    seconds: dict[str, list[float]] = {name: [] for name in epochs}
    for round_number in range(rounds + 1):
        for name, epoch in epochs.items():
            torch.manual_seed(round_number)
            started = perf_counter()
            for batch in epoch():  # noqa: B007
                pass
            wait_for(batch)
            seconds[name].append(perf_counter() - started)
    return {name: times[1:] for name, times in seconds.items()}


def speedup(baseline: Sequence[float], seconds: Sequence[float]) -> Spread:
    """Taken round by round, so that a slow moment of the machine cancels."""
    return Spread.of([slow / fast for slow, fast in zip(baseline, seconds)])
