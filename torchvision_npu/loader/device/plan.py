"""Works out, in the worker, exactly what the training thread will launch for one sample.

A device has only torch's arithmetic, and steps recorded from a PIL image have Pillow's. Each
restatement may be a level or two off, and a later step may magnify that, so the worst case is tracked.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple, Union

import torch

from ...engines import Declined, Launch, Planner, stock
from ...records.geometry import is_vertical_first
from ...records.program import Program, without_last_flips
from ...records.steps import PILLOW, Crop, Resize, Size, Solarize, Step, Steps

MOST_LEVELS = 4  # from the stock pipeline, under `match`


class TorchStep(NamedTuple):
    step: Step
    reason: str  # why the engine does not run it
    defers_rounding: bool = False  # a resize of uint8 that leaves floats, for the whole batch to round


Operation = Union[Launch, TorchStep]


class SamplePlan(NamedTuple):
    operations: list[Operation]
    flipped_axes: set[int]  # left for the whole batch


def _resizes(step: Resize, size: Size, in_two_passes: bool, vertical_first: bool) -> Steps:
    """On uint8, Pillow and v2 clip bicubic's overshoot between the passes, which shows at every hard edge."""
    if step.api != "v1":  # v1 gives torch floats in every mode, and not every device resizes uint8
        step = step.replace(api="v1")
    if in_two_passes and step.interpolation == "bicubic" and step.height != size[0] and step.width != size[1]:
        return step.replace(width=size[1]) if vertical_first else step.replace(height=size[0]), step
    return (step,)


def _with_torchs_arithmetic(step: Step, size: Size, is_fast: bool) -> Steps:
    if isinstance(step, Solarize):  # torch refuses a threshold above 255, and wraps a negative one round
        return () if step.threshold > 255 else (step.replace(threshold=max(step.threshold, 0)),)
    if not isinstance(step, Resize):
        return (step,)
    if step.interpolation == "nearest":
        return (step.replace(interpolation="nearest-exact"),)
    return _resizes(step, size, not is_fast, is_vertical_first(size, step.size_after(size)))


def _restated(program: Program, is_fast: bool) -> Steps:
    folded = [step for stage in program.stages() for step in (*stage.geometry.steps(), *stage.following)]
    restated: list[Step] = []
    size, error, is_uint8 = program.source.size, 0.0, True
    for step in *folded, *program.per_sample:
        stock.require_runnable_on_device(step, size)
        is_uint8 &= step.dtype_after(torch.uint8) == torch.uint8
        if step.arithmetic == PILLOW:
            if not is_fast and (error := step.error_after(error)) > MOST_LEVELS:
                raise Declined(
                    f"{step.operation} on a device could be over {MOST_LEVELS} levels from Pillow's result"
                )
            restated += _with_torchs_arithmetic(step, size, is_fast)
        elif isinstance(step, Resize):
            restated += _resizes(step, size, is_uint8 and step.api == "v2" and not is_fast, False)
        else:
            restated.append(step)
        size = step.size_after(size)
    return tuple(restated)


def _operations(steps: Steps, size: Size, plan: Planner) -> Iterator[Operation]:
    channels, dtype, at = 3, torch.uint8, 0
    while at < len(steps):
        # Each step is offered alone, except that an engine may fuse a crop with the resize after it.
        run = steps[at : at + (2 if tuple(map(type, steps[at : at + 2])) == (Crop, Resize) else 1)]
        at += len(run)
        try:
            if dtype != torch.uint8:
                raise Declined("the engine would make the host wait, to check the range of floats")
            yield from plan(run, channels, size, dtype)
        except Declined as declined:
            reason, last = declined.reason, run[-1]
            blends = isinstance(last, Resize) and last.interpolation in ("bilinear", "bicubic")
            is_last_blend = blends and all(step.selects_pixels for step in steps[at:])
            defers = is_last_blend and dtype == torch.uint8
            yield from (TorchStep(step, reason, defers and step is last) for step in run)
            if defers:
                yield from (TorchStep(step, "it follows a resize by torch") for step in steps[at:])
                return
        for step in run:
            channels, size = step.channels_after(channels), step.size_after(size)
            dtype = step.dtype_after(dtype)


def plan_sample(program: Program, plan: Planner, is_fast: bool) -> SamplePlan:
    """From the decoded file to the steps that the whole batch shares. Declines what the host has to do."""
    steps, axes = without_last_flips(_restated(program, is_fast))
    return SamplePlan(list(_operations(steps, program.source.size, plan)), axes)
