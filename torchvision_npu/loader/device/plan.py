"""Works out, in the worker, exactly what the training thread will launch for one sample.

Under `match` that is only what gives stock's bits: `EXACT_STEPS`, and resizes by matrix products. Under
`fast` the engine gets every step that it can run, and torch most others, with torch's arithmetic throughout.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple, Union

import torch

from ...engines import Declined, Launch, Planner, stock
from ...records import steps
from ...records.program import Program, without_last_flips
from ...records.steps import PILLOW, Crop, Resize, ResizeBox, Size, Solarize, Step, Steps, dtype_after
from ...sources.jpeg_header import Jpeg
from .resize import ExactResize

# They move values, or map levels to levels. `trial.py` has each chip run these examples.
EXACT_STEPS: Steps = (
    Crop(35, 41, 3, 5),
    *(steps.Pad(1, 2, 3, 4, mode, (5, 60, 200)) for mode in ("constant", "edge", "reflect")),
    steps.HorizontalFlip(),
    steps.VerticalFlip(),
    steps.Transpose(),
    steps.Invert(),
    steps.Posterize(3),
    Solarize(99.5),
    steps.LookUp(bytes(level * 7 % 255 for level in range(3 * 256))),
)
_EXACT_KINDS = frozenset(map(type, EXACT_STEPS))
_CHROMA = {(1, 1): "4:4:4", (2, 1): "4:2:2", (2, 2): "4:2:0", (1, 2): "4:4:0"}


class TorchStep(NamedTuple):
    step: Step
    reason: str  # why the engine does not run it


Operation = Union[Launch, TorchStep, ExactResize]


class SamplePlan(NamedTuple):
    operations: list[Operation]
    flipped_axes: set[int]  # left for the whole batch
    relies_on: set[str]  # what the chip has to get right, by the names that `trial.py` gives


def decode_of(jpeg: Jpeg) -> str:
    return f"decode of {_CHROMA.get(jpeg.sampling[0], 'other') if jpeg.channels > 1 else 'gray'} JPEG"


def _is_resize(step: Step) -> bool:
    return isinstance(step, (Resize, ResizeBox))


def _runs(all_steps: Steps) -> Iterator[Steps]:
    """Each step alone, except that a resize takes the crops on either side."""
    kinds = "".join("r" if _is_resize(step) else "c" if type(step) is Crop else "-" for step in all_steps)
    return (all_steps[slice(*run.span())] for run in re.finditer("c?rc?|.", kinds))


def _exact_resize(run: Steps, size: Size) -> ExactResize:
    (resize,) = (step for step in run if isinstance(step, (Resize, ResizeBox)))
    box = run[0] if isinstance(run[0], Crop) else Crop(*size, 0, 0)
    kept = run[-1] if isinstance(run[-1], Crop) else Crop(resize.height, resize.width, 0, 0)
    return ExactResize.of(box, resize, kept)


def _with_torchs_arithmetic(step: Step) -> Steps:
    is_pillows = step.arithmetic == PILLOW
    if isinstance(step, Solarize) and is_pillows:
        # torch refuses a threshold above 255, and wraps a negative one round.
        return () if step.threshold > 255 else (step.replace(threshold=max(step.threshold, 0)),)
    if isinstance(step, Resize):  # v1 gives torch floats in every mode, and not every device resizes uint8
        is_nearest = is_pillows and step.interpolation == "nearest"
        return (step.replace(api="v1", interpolation="nearest-exact" if is_nearest else step.interpolation),)
    return (step,)


def _require_runnable(run: Steps, size: Size) -> None:
    for step in run:
        stock.require_runnable_on_device(step, size)
        size = step.size_after(size)


def _planned(
    run: Steps, channels: int, size: Size, dtype: torch.dtype, plan: Planner, is_fast: bool
) -> list[Operation]:
    resizes = any(map(_is_resize, run))
    if not is_fast:
        if resizes:
            return [_exact_resize(run, size)]
        if type(run[0]) not in _EXACT_KINDS:
            raise Declined(f"a device's {run[0].operation} could differ from stock's")
    restated = tuple(each for step in run for each in _with_torchs_arithmetic(step))
    if not resizes:  # an engine's limits are written for calls that torch can make
        _require_runnable(restated, size)
    try:
        if dtype != torch.uint8:
            raise Declined("the engine would make the host wait, to check the range of floats")
        return list(plan(restated, channels, size, dtype))
    except Declined as declined:
        reason = declined.reason
    if resizes and (channels, dtype) == (3, torch.uint8):
        with suppress(Declined):  # it takes fewer launches than torch's
            return [_exact_resize(run, size)]
    _require_runnable(restated, size)
    return [TorchStep(step, reason) for step in restated]


def plan_sample(program: Program, plan: Planner, is_fast: bool) -> SamplePlan:
    """From the decoded file to the steps that the whole batch shares. Declines what the host has to do."""
    folded = [step for stage in program.stages() for step in (*stage.geometry.steps(), *stage.following)]
    own, axes = without_last_flips((*folded, *program.per_sample))
    operations: list[Operation] = []
    relies_on = {decode_of(program.source.jpeg)}
    relies_on.update("hflip" if axis == -1 else "vflip" for axis in axes)
    channels, size, dtype = 3, program.source.size, torch.uint8
    for run in _runs(own):
        operations += _planned(run, channels, size, dtype, plan, is_fast)
        relies_on.add(Resize.operation if any(map(_is_resize, run)) else run[0].operation)
        for step in run:
            channels, size = step.channels_after(channels), step.size_after(size)
        dtype = dtype_after(run, dtype)
    if is_fast:  # it promises no bits, but products that overflow would give no picture at all
        relies_on = {Resize.operation for each in operations if isinstance(each, ExactResize)}
    return SamplePlan(operations, axes, relies_on)
