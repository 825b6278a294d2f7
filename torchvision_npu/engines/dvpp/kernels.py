"""Which operator runs each step, and with which arguments. A tuple becomes one of CANN's arrays."""

from __future__ import annotations

import math
from typing import Any, Callable, NamedTuple

import torch

from ...records import steps
from ...records.steps import Size, Step, Steps
from . import limits, warps
from .limits import Call

INTERPOLATIONS = {"bilinear": 0, "nearest": 1, "bicubic": 2}
PADDINGS = {"constant": 0, "edge": 1, "reflect": 2, "symmetric": 3}

_Invocation = tuple[Any, ...]  # the operator's name, then its arguments


class Launch(NamedTuple):
    operations: tuple[str, ...]  # the steps that it stands for
    operator: str
    arguments: tuple[Any, ...]
    shape: tuple[int, int, int]  # of one result
    dtype: torch.dtype


def _box(step: steps.Crop | steps.Erase) -> tuple[int, int, int, int]:
    return step.top, step.left, step.height, step.width


def _erase(step: steps.Erase, call: Call) -> _Invocation:
    colour = tuple(step.value.ravel().tolist())
    return "Erase", *_box(step), colour * (call.channels // len(colour))


def _pad(step: steps.Pad, call: Call) -> _Invocation:
    return "Pad", (step.left, step.top, step.right, step.bottom), PADDINGS[step.mode], step.fill


def _warp(step: steps.Warp, call: Call) -> _Invocation:
    interpolation, border = INTERPOLATIONS[step.interpolation], (PADDINGS["constant"], step.fill)
    if call.size_after != call.size:
        return "Rotate", warps.angle(step), interpolation, True, None, *border
    if len(step.matrix) == 8:
        return "WarpPerspective", warps.perspective_matrix(step), interpolation, *border
    return "WarpAffine", warps.affine_matrix(step), interpolation, *border


_KERNELS: dict[type[Step], Callable[[Any, Call], _Invocation]] = {
    steps.ToTensor: lambda step, call: ("ImgToTensor",),
    steps.ToDtype: lambda step, call: ("ImgToTensor",),
    steps.Normalize: lambda step, call: ("Normalize", step.mean, step.std),
    steps.Crop: lambda step, call: ("Crop", *_box(step)),
    steps.Pad: _pad,
    steps.HorizontalFlip: lambda step, call: ("HorizontalFlip",),
    steps.VerticalFlip: lambda step, call: ("VerticalFlip",),
    steps.Resize: lambda step, call: ("Resize", INTERPOLATIONS[step.interpolation]),
    steps.Brightness: lambda step, call: ("AdjustBrightness", step.factor),
    steps.Contrast: lambda step, call: ("AdjustContrast", step.factor),
    steps.Saturation: lambda step, call: ("AdjustSaturation", step.factor),
    steps.Hue: lambda step, call: ("AdjustHue", step.factor),
    steps.Sharpness: lambda step, call: ("AdjustSharpness", step.factor),
    steps.GaussianBlur: lambda step, call: (
        "GaussianBlur",
        step.kernel_size,
        step.sigma,
        PADDINGS["reflect"],
    ),
    steps.Grayscale: lambda step, call: ("RgbToGrayscale", step.channels),
    steps.Posterize: lambda step, call: ("Posterize", step.bits),
    steps.Solarize: lambda step, call: ("Solarize", (math.ceil(step.threshold), 255)),
    steps.Invert: lambda step, call: ("Invert",),
    steps.Autocontrast: lambda step, call: ("AutoContrast", None, None),
    steps.Equalize: lambda step, call: ("Equalize",),
    steps.Erase: _erase,
    steps.Warp: _warp,
}


def _fuses(crop: Launch, resize: Launch) -> bool:
    """CropAndResize is known to keep the bound only where it enlarges."""
    is_pair = crop.operator == "Crop" and resize.operator == "Resize"
    return is_pair and resize.shape[1] >= crop.shape[1] and resize.shape[2] >= crop.shape[2]


def _fused(crop: Launch, resize: Launch) -> Launch:
    arguments = (*crop.arguments, resize.shape[1:], *resize.arguments)
    return Launch(crop.operations + resize.operations, "CropAndResize", arguments, resize.shape, resize.dtype)


def plan(to_run: Steps, images: int, channels: int, size: Size, dtype: torch.dtype) -> list[Launch]:
    """The launches for each image. Declines unless every step is within the limits."""
    launches: list[Launch] = []
    for index, step in enumerate(to_run):
        kind = type(step)
        # Only a whole call can be left to torch, so its last step decides whether the batch is too large.
        call = Call(step, images if index == len(to_run) - 1 else 1, channels, size, dtype)
        limits.require(limits.EVERY_CALL + limits.STEPS[kind].limits, call)
        invocation = _KERNELS[kind](step, call)
        size, channels, dtype = (
            call.size_after,
            step.channels_after(channels),
            step.dtype_after(dtype),
        )
        launch = Launch((step.operation,), invocation[0], invocation[1:], (channels, *size), dtype)
        launches.append(
            _fused(launches.pop(), launch) if launches and _fuses(launches[-1], launch) else launch
        )
    return launches
