"""The compiler. It does all the folding, for every engine.

    pixel steps                              per sample      per value            erasures
    stage, stage, ...                        torch's other   one table for        in the finished
    each a `Geometry` and what follows it    steps           each channel         sample

Crops and flips move ahead of every step that treats all pixels alike, where they spare decoding.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from .geometry import Geometry
from .record import Record
from .source import Source
from .steps import PILLOW, ConvertAlpha, Erase, Reduce, Resize, ResizeBox, Size, Step, Steps, ToTensor


@dataclass
class Stage:
    geometry: Geometry
    following: list[Step] = field(default_factory=list)  # all but the last are pointwise
    premultiplies: bool = False  # its resize, or else its reduction, does that on the way, where it reads


class Program(NamedTuple):
    source: Source
    pixel_steps: Steps = ()  # from uint8 to uint8
    per_sample: Steps = ()
    per_value: Steps = ()
    erasures: Steps = ()

    @property
    def tensor_steps(self) -> Steps:
        return self.per_sample + self.per_value + self.erasures

    @property
    def pixel_shape(self) -> tuple[int, int, int]:
        """Channels, height and width after the pixel steps."""
        channels, size = self.source.channels, self.source.size
        for step in self.pixel_steps:
            channels, size = step.channels_after(channels), step.size_after(size)
        return channels, *size

    @property
    def dtype_before_tail(self) -> torch.dtype:
        dtype = torch.uint8
        for step in self.per_sample:
            dtype = step.dtype_after(dtype)
        return dtype

    def without_tail(self) -> Program:
        """What is left to do for each sample, if the rest is done once for a whole batch."""
        return Program(self.source, self.pixel_steps, self.per_sample)

    def split_at_first_tensor(self) -> tuple[Program, Steps]:
        """The part whose result has the strides of `to_tensor`'s or `pil_to_tensor`'s, and the steps left."""
        steps, count = self.tensor_steps, 0
        if steps and isinstance(steps[0], ToTensor):
            while count < len(steps) and steps[count].converts_values:
                count += 1
        return Program(self.source, self.pixel_steps, per_value=steps[:count]), steps[count:]

    def stages(self) -> list[Stage]:
        stages = [stage := Stage(Geometry(self.source.size))]
        for step in self.pixel_steps:
            premultiplies = bool(stage.following) and _can_premultiply(stage.following[-1], step)
            if premultiplies:
                stage.following.pop()
            if step.selects_pixels or isinstance(step, (Resize, ResizeBox)):
                can_join = not stage.following or (step.selects_pixels and stage.following[-1].is_pointwise)
                if not (can_join and stage.geometry.absorb(step)):
                    stages.append(stage := Stage(Geometry(_size_after(stage))))
                    stage.geometry.absorb(step)
            else:
                if premultiplies or (stage.following and not stage.following[-1].is_pointwise):
                    stages.append(stage := Stage(Geometry(_size_after(stage))))
                stage.following.append(step)
            stage.premultiplies |= premultiplies
        return stages


def _size_after(stage: Stage) -> Size:
    size = stage.geometry.size
    return stage.following[-1].size_after(size) if stage.following else size


def _can_premultiply(before: Step, step: Step) -> bool:
    averages = isinstance(step, (Resize, ResizeBox, Reduce)) and not step.keeps_values
    return averages and isinstance(before, ConvertAlpha) and before.after in ("RGBa", "La")


def compiled(record: Record) -> Program:
    pixel_steps: list[Step] = []
    per_sample: list[Step] = []
    per_value: list[Step] = []
    erasures: list[Step] = []
    for step in record.steps:
        if step.arithmetic == PILLOW or (step.selects_pixels and not (per_sample or erasures)):
            pixel_steps.append(step)
        elif isinstance(step, Erase):
            erasures.append(step)
        elif step.converts_values and not erasures:
            per_value.append(step)
        else:  # what looked like the tail is followed by more
            per_sample += per_value + erasures
            per_value, erasures = [], []
            (per_value if step.converts_values else per_sample).append(step)
    return Program(record.source, tuple(pixel_steps), tuple(per_sample), tuple(per_value), tuple(erasures))


def without_last_flips(steps: Steps) -> tuple[Steps, set[int]]:
    """Takes out the flips that can wait until the end, where a device does them for a whole batch."""
    kept: list[Step] = []
    axes: set[int] = set()
    can_move = True
    for step in reversed(steps):
        if can_move and step.flipped_axis:
            axes ^= {step.flipped_axis}
        else:
            can_move &= step.commutes_with_flip
            kept.append(step)
    return tuple(reversed(kept)), axes
