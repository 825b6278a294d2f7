"""A sample that has not been computed yet: where its pixels come from, and the steps so far."""

from __future__ import annotations

from typing import NamedTuple

from .source import Source
from .steps import Erase, Step, Steps


class Stages(NamedTuple):
    """A record's tensor steps, split so that the middle part can run once for a whole batch."""

    per_sample: Steps
    per_value: Steps
    erasures: Steps


class Record(NamedTuple):
    source: Source
    image_steps: Steps  # with Pillow's meaning; they give uint8, which is RGB wherever a tensor is deferred
    tensor_steps: Steps = ()

    @property
    def channels(self) -> int:
        """After the image steps."""
        channels = self.source.channels
        for step in self.image_steps:
            channels = step.channels_after(channels)
        return channels

    def then(self, step: Step) -> Record:
        """Adds a tensor step. Crops and flips move forward, where they can spare decoding."""
        if step.selects_pixels and all(earlier.converts_values for earlier in self.tensor_steps):
            return Record(self.source, (*self.image_steps, step), self.tensor_steps)
        return Record(self.source, self.image_steps, (*self.tensor_steps, step))

    def stages(self) -> Stages:
        steps = self.tensor_steps
        last = len(steps)
        while last and isinstance(steps[last - 1], Erase):
            last -= 1
        first = last
        while first and steps[first - 1].converts_values:
            first -= 1
        return Stages(steps[:first], steps[first:last], steps[last:])
