"""One row for each step that DVPP runs: its kernel, its limits and its bound. Any other step is declined."""

from __future__ import annotations

import math
from typing import Any, Callable, NamedTuple

from ...records import steps
from ...records.steps import Step
from . import limits, warps
from .limits import COLOUR, FEW, FEW_FLOATS, LARGE, SMALL, UINT8, UNMEASURED, WEAKENS, Call, Limit

FLOAT_ROUNDING = 1e-3  # in levels of 255

INTERPOLATIONS = {"bilinear": 0, "nearest": 1, "bicubic": 2}
PADDINGS = {"constant": 0, "edge": 1, "reflect": 2, "symmetric": 3}

_Invocation = tuple[Any, ...]  # the operator's name, then its arguments; a tuple becomes a CANN array


class DvppKernel(NamedTuple):
    functionals: str
    kernel: Callable[[Any, Call], _Invocation]
    limits: tuple[Limit, ...]
    # Under `match`, in levels of 255 from torchvision's result on the CPU, whether DVPP or torch runs it.
    bound: float
    needs_unit_range: bool = False  # float values must be in [0, 1], and have 8 bits of accuracy

    @property
    def float_bound(self) -> float:
        return max(self.bound, self.needs_unit_range)


def _operator(name: str, *fields: str) -> Callable[[Any, Call], _Invocation]:
    """The kernel that passes the step's own fields."""
    return lambda step, call: (name, *(getattr(step, field) for field in fields))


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


def _crop(step: steps.Crop, call: Call) -> _Invocation:
    return "Crop", *_box(step)


def _resize(step: steps.Resize, call: Call) -> _Invocation:
    return "Resize", INTERPOLATIONS[step.interpolation]


def _blur(step: steps.GaussianBlur, call: Call) -> _Invocation:
    return "GaussianBlur", step.kernel_size, step.sigma, PADDINGS["reflect"]


def _solarize(step: steps.Solarize, call: Call) -> _Invocation:
    return "Solarize", (math.ceil(step.threshold), 255)


def _adjustment(name: str, *own_limits: Limit) -> DvppKernel:
    kernel = _operator(f"Adjust{name.title()}", "factor")
    return DvppKernel(f"adjust_{name}", kernel, (SMALL, *own_limits), 2, True)


_TO_FLOAT = _operator("ImgToTensor"), (SMALL, FEW, limits.TO_FLOAT), FLOAT_ROUNDING

ROWS: dict[type[Step], DvppKernel] = {
    steps.ToTensor: DvppKernel("to_tensor", *_TO_FLOAT),
    steps.ToDtype: DvppKernel("to_dtype, convert_image_dtype", *_TO_FLOAT),
    steps.Normalize: DvppKernel(
        "normalize", _operator("Normalize", "mean", "std"), (SMALL, FEW, COLOUR), FLOAT_ROUNDING
    ),
    steps.Crop: DvppKernel("crop, center_crop, five_crop, ten_crop", _crop, (LARGE, FEW), 0),
    steps.Pad: DvppKernel("pad", _pad, limits.PAD, 0),
    steps.HorizontalFlip: DvppKernel("hflip", _operator("HorizontalFlip"), (SMALL, FEW_FLOATS), 0),
    steps.VerticalFlip: DvppKernel("vflip", _operator("VerticalFlip"), (SMALL, FEW_FLOATS), 0),
    steps.Resize: DvppKernel("resize, resized_crop", _resize, limits.RESIZE, 2, True),
    steps.Brightness: _adjustment("brightness", limits.NO_WRAPPING),
    steps.Contrast: _adjustment("contrast", WEAKENS),
    steps.Saturation: _adjustment("saturation", COLOUR, limits.ABOVE_ZERO, WEAKENS),
    steps.Hue: _adjustment("hue", COLOUR),
    steps.Sharpness: _adjustment("sharpness", UNMEASURED),
    steps.GaussianBlur: DvppKernel("gaussian_blur", _blur, (SMALL, limits.KERNEL), 2, True),
    steps.Grayscale: DvppKernel(
        "rgb_to_grayscale", _operator("RgbToGrayscale", "channels"), (SMALL, COLOUR), 1, True
    ),
    steps.Posterize: DvppKernel("posterize", _operator("Posterize", "bits"), (SMALL, FEW, UINT8), 0),
    steps.Solarize: DvppKernel("solarize", _solarize, (SMALL, FEW, UINT8, limits.THRESHOLD), 0),
    steps.Invert: DvppKernel("invert", _operator("Invert"), (SMALL, FEW), 0, True),
    steps.Autocontrast: DvppKernel(
        "autocontrast", lambda *_: ("AutoContrast", None, None), (SMALL,), 1, True
    ),
    steps.Equalize: DvppKernel("equalize", _operator("Equalize"), (UNMEASURED, SMALL, UINT8), 0),
    steps.Erase: DvppKernel("erase", _erase, limits.ERASE, 0),
    steps.Warp: DvppKernel("affine, rotate, perspective", _warp, limits.WARP, 2, True),
}
