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
from ..steps import Crop, Erase, HorizontalFlip, Normalize, Resize, Step, ToDtype, ToTensor, VerticalFlip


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
    ToTensor: lambda tensor, step: v1.convert_image_dtype(tensor.contiguous(), step.dtype),
    ToDtype: _to_dtype,
    Normalize: lambda tensor, step: v2.normalize_image(tensor, list(step.mean), list(step.std), step.inplace),
    Erase: _erase,
}

RECORDABLE = tuple(_KERNELS)


def run(tensor: torch.Tensor, step: Step) -> torch.Tensor:
    outer, settings.thread.backend = settings.thread.backend, "PIL"
    try:
        return _KERNELS[type(step)](tensor, step)
    finally:
        settings.thread.backend = outer
