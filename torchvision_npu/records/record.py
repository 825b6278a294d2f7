"""A sample that has not been computed yet: where its pixels come from, and the steps so far."""

from __future__ import annotations

from functools import partial
from typing import Callable, NamedTuple

from .source import Source
from .steps import Erase, Size, Step, Steps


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
    def size(self) -> Size:
        """After the image steps."""
        size = self.source.size
        for step in self.image_steps:
            size = step.size_after(size)
        return size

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


# From all three fields. Each sample makes several, and a named tuple's own way runs Python code.
record_of: Callable[[tuple[Source, Steps, Steps]], Record] = partial(tuple.__new__, Record)
