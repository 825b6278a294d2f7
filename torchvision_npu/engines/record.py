"""Samples and batches that have not been computed yet: where their pixels come from, and the steps so far."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch

from ..steps import PER_VALUE, SELECTING, Erase, Step, Steps

if TYPE_CHECKING:
    from .host.sources import Source


class Stages(NamedTuple):
    """A record's tensor steps, split so that the middle part can run once for a whole batch."""

    per_sample: Steps
    per_value: Steps
    erasures: Steps


class Record(NamedTuple):
    source: Source
    image_steps: Steps  # with Pillow's meaning; they give uint8 RGB
    tensor_steps: Steps = ()

    def then(self, step: Step) -> Record:
        """Adds a tensor step. Crops and flips move forward, where they can spare decoding."""
        if isinstance(step, SELECTING) and all(
            isinstance(earlier, PER_VALUE) for earlier in self.tensor_steps
        ):
            return Record(self.source, (*self.image_steps, step), self.tensor_steps)
        return Record(self.source, self.image_steps, (*self.tensor_steps, step))

    def stages(self) -> Stages:
        steps = self.tensor_steps
        last = len(steps)
        while last and isinstance(steps[last - 1], Erase):
            last -= 1
        first = last
        while first and isinstance(steps[first - 1], PER_VALUE):
            first -= 1
        return Stages(steps[:first], steps[first:last], steps[last:])


@dataclass
class Batch:
    """Samples of one shape and dtype, in order. A tensor is a sample that other code has computed."""

    items: list[Record | torch.Tensor]
    shape: tuple[int, ...]  # of one sample
    dtype: torch.dtype


class Unfinished(ABC):
    """A batch on its way from a worker, with work left for the training process."""

    def start(self) -> None:  # noqa: B027
        """Begins whatever can go on while the training loop has the batch before."""

    @abstractmethod
    def finish(self) -> torch.Tensor: ...

    @abstractmethod
    def pin_memory(self) -> Unfinished | torch.Tensor:
        """DataLoader calls this, in its pinning thread."""
