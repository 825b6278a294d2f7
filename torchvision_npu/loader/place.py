"""Decides which samples a device may compute, and restates their steps with the tensor meaning that it has.

Steps recorded from a PIL image have Pillow's meaning. Each restatement may be a level or two off, and a
later step may magnify that, so the worst case is tracked through the record.
"""

from __future__ import annotations

from dataclasses import replace

import torch

from ..engines import Declined, stock
from ..engines.host.geometry import is_vertical_first
from ..records.steps import Resize, Size, Step, Steps

MOST_LEVELS = 4  # from the stock pipeline, under `match`

_LARGEST_SHRINK = 50  # beyond it, torch_npu silently resizes on the host


def _resizes(step: Resize, size: Size, in_two_passes: bool, vertical_first: bool) -> Steps:
    """On uint8, Pillow and v2 clip bicubic's overshoot between the passes, which shows at every hard edge."""
    if size[0] > _LARGEST_SHRINK * step.height or size[1] > _LARGEST_SHRINK * step.width:
        raise Declined(f"shrinking more than {_LARGEST_SHRINK} times")
    if step.api != "v1":  # v1 gives torch floats in every mode, and not every device resizes uint8
        step = replace(step, api="v1")
    if in_two_passes and step.interpolation == "bicubic" and step.height != size[0] and step.width != size[1]:
        return replace(step, width=size[1]) if vertical_first else replace(step, height=size[0]), step
    return (step,)


def for_device(size: Size, image_steps: Steps, tensor_steps: Steps, is_fast: bool) -> Steps:
    """Declines a sample that the host has to compute."""
    restated: list[Step] = []
    error, is_uint8 = 0.0, True
    for step in image_steps:
        stock.require_runnable(step, size)
        if not is_fast and (error := step.error_after(error)) > MOST_LEVELS:
            raise Declined(
                f"{step.operation} on a device could be over {MOST_LEVELS} levels from Pillow's result"
            )
        before, size = size, step.size_after(size)
        if not isinstance(step, Resize):
            restated.append(step)
        elif step.interpolation == "nearest":
            restated.append(replace(step, interpolation="nearest-exact"))
        else:
            restated += _resizes(step, before, not is_fast, is_vertical_first(before, size))
    for step in tensor_steps:
        before, size = size, step.size_after(size)
        is_uint8 &= step.dtype_after(torch.uint8) == torch.uint8
        if isinstance(step, Resize):
            restated += _resizes(step, before, is_uint8 and step.api == "v2" and not is_fast, False)
        else:
            restated.append(step)
    return tuple(restated)
