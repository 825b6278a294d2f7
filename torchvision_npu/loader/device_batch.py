"""A collation's result while its image batches are still on their way to the device."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

import torch

from .containers import map_leaves
from .device_run import PendingBatch, upload


@dataclass
class Placeholder:
    """Stands where a batch will, in a container that runs none of the user's code."""

    batch: PendingBatch
    cls: type

    def pin_memory(self) -> Placeholder:
        self.batch.pin_memory()
        return self


@dataclass
class Uploads:
    """Batches that a user's container had to be given on the CPU, by their number among the leaves."""

    leaves: frozenset[int]
    device_index: int | None


class DeviceBatch(NamedTuple):
    """A tuple, so that DataLoader's pinning reaches the labels and the payload inside."""

    data: Any
    uploads: Uploads

    def start(self) -> None:
        """Queues the device's work, which can go on while the training loop has the batch before."""

        def started(leaf: Any) -> Any:
            if isinstance(leaf, Placeholder):
                leaf.batch.start()
            return leaf

        map_leaves(self.data, started)

    def finish(self) -> Any:
        numbers = count()

        def finished(leaf: Any) -> Any:
            if next(numbers) in self.uploads.leaves:
                return upload(leaf, self.uploads.device_index)
            if not isinstance(leaf, Placeholder):
                return leaf
            batch = leaf.batch.finish()
            return batch if leaf.cls is torch.Tensor else batch.as_subclass(leaf.cls)

        return map_leaves(self.data, finished)


def numbers_of(tensors: list[torch.Tensor], data: Any) -> frozenset[int]:
    """Identity would not survive pinning."""
    leaves: list[Any] = []
    if tensors:
        map_leaves(data, lambda leaf: (leaves.append(leaf), leaf)[1])  # type: ignore[func-returns-value]
    return frozenset(number for number, leaf in enumerate(leaves) if any(leaf is own for own in tensors))
