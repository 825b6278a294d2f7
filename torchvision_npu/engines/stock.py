"""Runs a recorded tensor step with torchvision's own code, on whichever device the tensor is.

These are v2's public kernels, which the patches leave alone, and v1's functionals where v1 rounds
differently. The latter are patched, so they are called under the 'PIL' backend.
"""

from __future__ import annotations

from typing import Any, Callable

import torch
from torchvision.transforms import InterpolationMode
from torchvision.transforms import functional as v1
from torchvision.transforms.v2 import functional as v2

from .. import settings
from ..records import Declined, steps
from ..records.steps import (
    Crop,
    Erase,
    HorizontalFlip,
    Normalize,
    Resize,
    Step,
    ToDtype,
    ToTensor,
    VerticalFlip,
)


def _resize(tensor: torch.Tensor, step: Resize) -> torch.Tensor:
    resize = v1.resize if step.api == "v1" else v2.resize_image
    return resize(
        tensor, [step.height, step.width], InterpolationMode(step.interpolation), None, step.antialias
    )


def _to_dtype(tensor: torch.Tensor, step: ToDtype) -> torch.Tensor:
    if step.api == "v1":
        return v1.convert_image_dtype(tensor, step.dtype)
    return v2.to_dtype_image(tensor, step.dtype, step.scale)


def _erase(tensor: torch.Tensor, step: Erase) -> torch.Tensor:
    value = torch.from_numpy(step.value).to(tensor.device, non_blocking=True)
    return v2.erase_image(tensor, step.top, step.left, step.height, step.width, value, step.inplace)


_KERNELS: dict[type[Step], Callable[[torch.Tensor, Any], torch.Tensor]] = {
    Crop: lambda tensor, step: v2.crop_image(tensor, step.top, step.left, step.height, step.width),
    Resize: _resize,
    HorizontalFlip: lambda tensor, step: v2.horizontal_flip_image(tensor),
    VerticalFlip: lambda tensor, step: v2.vertical_flip_image(tensor),
    steps.Transpose: lambda tensor, step: tensor.transpose(-1, -2),
    ToTensor: lambda tensor, step: v1.convert_image_dtype(tensor.contiguous(), step.dtype),
    ToDtype: _to_dtype,
    Normalize: lambda tensor, step: v2.normalize_image(tensor, list(step.mean), list(step.std), step.inplace),
    Erase: _erase,
}


def _pad(tensor: torch.Tensor, step: steps.Pad) -> torch.Tensor:
    is_one_value = step.mode != "constant" or len(set(step.fill)) == 1
    fill = step.fill[0] if is_one_value else list(step.fill)
    return v2.pad_image(tensor, [step.left, step.top, step.right, step.bottom], fill, step.mode)


def _warp(tensor: torch.Tensor, step: steps.Warp) -> torch.Tensor:
    """Keeps the size. A perspective's coefficients mean what the step's do."""
    mode, coefficients = InterpolationMode(step.interpolation), [*step.matrix, 0.0, 0.0][:8]
    return v2.perspective_image(tensor, None, None, mode, list(step.fill), coefficients)


# A device is also sent these, in place of the steps that were recorded from a PIL image.
_KERNELS |= {
    steps.Pad: _pad,
    steps.Warp: _warp,
    steps.Brightness: lambda tensor, step: v2.adjust_brightness_image(tensor, step.factor),
    steps.Contrast: lambda tensor, step: v2.adjust_contrast_image(tensor, step.factor),
    steps.Saturation: lambda tensor, step: v2.adjust_saturation_image(tensor, step.factor),
    steps.Hue: lambda tensor, step: v2.adjust_hue_image(tensor, step.factor),
    steps.Sharpness: lambda tensor, step: v2.adjust_sharpness_image(tensor, step.factor),
    steps.Grayscale: lambda tensor, step: v1.rgb_to_grayscale(tensor, step.channels),
    steps.Posterize: lambda tensor, step: v2.posterize_image(tensor, step.bits),
    steps.Solarize: lambda tensor, step: v2.solarize_image(tensor, step.threshold),
    steps.Invert: lambda tensor, step: v2.invert_image(tensor),
    steps.Autocontrast: lambda tensor, step: v2.autocontrast_image(tensor),
    steps.Equalize: lambda tensor, step: v2.equalize_image(tensor),
    steps.GaussianBlur: lambda tensor, step: v2.gaussian_blur_image(
        tensor, list(step.kernel_size), list(step.sigma)
    ),
}


def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Stock functionals call one another, and no part of a declined call may come back to an engine."""
    outer, settings.thread.backend = settings.thread.backend, "PIL"
    try:
        return function(*args, **kwargs)
    finally:
        settings.thread.backend = outer


def require_runnable(step: Step, size: steps.Size) -> None:
    if type(step) not in _KERNELS:
        raise Declined("only the host engine has this step")
    if isinstance(step, Resize) and step.interpolation not in ("nearest", "bilinear", "bicubic"):
        raise Declined("only Pillow has this filter")
    if isinstance(step, steps.Warp) and (step.interpolation == "bicubic" or step.size_after(size) != size):
        raise Declined("a bicubic or expanding warp")
    if isinstance(step, steps.Pad) and step.mode == "symmetric":
        raise Declined("symmetric padding would make the host wait for the device")


def run(tensor: torch.Tensor, step: Step) -> torch.Tensor:
    return call(_KERNELS[type(step)], tensor, step)
