"""Restates a record's steps with their tensor meaning, which is the only one that a device has.

Steps recorded from a PIL image have Pillow's meaning. Each restatement may be a level or two off, and a
later step may magnify that, so the worst case is tracked through the record.
"""

from __future__ import annotations

import math
from dataclasses import replace

import torch

from .. import steps
from ..steps import Resize, Size, Step, Steps
from . import Declined
from .host.geometry import _vertical_first

MOST_LEVELS = 4  # from the stock pipeline, under `match`

_EXACT = (*steps.SELECTING, steps.Pad, steps.Invert)
_DISCONTINUOUS = (steps.Posterize, steps.Solarize, steps.Autocontrast)  # one level in, any number out
_BICUBIC_GAIN = 1.6  # the sum of its weights' magnitudes, over both axes
_LARGEST_SHRINK = 50  # beyond it, torch_npu silently resizes on the host


def _error_after(step: Step, error: float) -> float:
    """The most levels by which a value can differ after an image step, given the most before it."""
    if isinstance(step, _EXACT):
        return error
    if isinstance(step, _DISCONTINUOUS):
        return math.inf if error else float(isinstance(step, steps.Autocontrast))
    if isinstance(step, Resize) and step.interpolation != "nearest":
        return error + 1 if step.interpolation == "bilinear" else math.ceil(error * _BICUBIC_GAIN) + 2
    if isinstance(step, steps.Brightness):
        return math.ceil(error * step.factor) + 1
    if isinstance(step, (steps.Contrast, steps.Saturation)):
        gray = abs(1 - step.factor)  # the weight of a gray that is itself rounded differently
        return max(math.ceil(error * step.factor + (error + 1) * gray), 1)
    if isinstance(step, (steps.Grayscale, steps.GaussianBlur)):
        return error + 1
    return math.inf


def _require_runnable(step: Step, size: Size) -> None:
    if isinstance(step, Resize) and step.interpolation not in ("nearest", "bilinear", "bicubic"):
        raise Declined("only Pillow has this filter")
    if isinstance(step, steps.Warp) and (step.interpolation == "bicubic" or step.size_after(size) != size):
        raise Declined("a bicubic or expanding warp")
    if isinstance(step, steps.Pad) and step.mode == "symmetric":
        raise Declined("symmetric padding would make the host wait for the device")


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
        _require_runnable(step, size)
        if not is_fast and (error := _error_after(step, error)) > MOST_LEVELS:
            raise Declined(
                f"{step.operation} on a device could be over {MOST_LEVELS} levels from Pillow's result"
            )
        before, size = size, step.size_after(size)
        if not isinstance(step, Resize):
            restated.append(step)
        elif step.interpolation == "nearest":
            restated.append(replace(step, interpolation="nearest-exact"))
        else:
            restated += _resizes(step, before, not is_fast, _vertical_first(before, size))
    for step in tensor_steps:
        before, size = size, step.size_after(size)
        is_uint8 &= getattr(step, "dtype", torch.uint8) == torch.uint8
        if isinstance(step, Resize):
            restated += _resizes(step, before, is_uint8 and step.api == "v2" and not is_fast, False)
        else:
            restated.append(step)
    return tuple(restated)
