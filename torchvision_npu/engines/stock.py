"""Runs a recorded tensor step with torchvision's own code, on whichever device the tensor is.

These are v2's public kernels, which the patches leave alone, and v1's functionals where v1 rounds
differently. The latter are patched, so they are called under the 'PIL' backend.
"""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

import numpy as np
import torch
from torchvision.transforms import InterpolationMode
from torchvision.transforms import functional as v1
from torchvision.transforms.v2 import functional as v2

from .. import settings
from ..records import Declined, steps
from ..records.steps import Size, Step

_LARGEST_SHRINK = 50  # beyond it, torch_npu silently resizes on the host


class Constant(NamedTuple):
    """A tensor that a kernel needs. Uploading it by itself would make the host wait for the device."""

    make: Callable[[Any], torch.Tensor]  # on the CPU, from the step
    kernel: Callable[[torch.Tensor, Any, torch.Tensor], torch.Tensor]  # never changes its input


class TorchKernel(NamedTuple):
    kernel: Callable[[torch.Tensor, Any], torch.Tensor]
    limits: tuple[tuple[str, Callable[[Any, Size], bool]], ...] = ()  # on a device: a reason, and what holds
    constant: Constant | None = None


def _resize(tensor: torch.Tensor, step: steps.Resize) -> torch.Tensor:
    resize = v1.resize if step.api == "v1" else v2.resize_image
    return resize(
        tensor, [step.height, step.width], InterpolationMode(step.interpolation), None, step.antialias
    )


def quick_to_flip(tensor: torch.Tensor) -> torch.Tensor:
    """The same values. An NPU flips uint8 and bfloat16 on its slow AI CPU."""
    if tensor.device.type != "npu" or tensor.dtype not in (torch.uint8, torch.bfloat16):
        return tensor
    return tensor.half() if tensor.dtype == torch.uint8 else tensor.float()


def _flip(tensor: torch.Tensor, step: Step) -> torch.Tensor:
    assert step.flipped_axis
    return quick_to_flip(tensor).flip(step.flipped_axis).to(tensor.dtype)


def _to_dtype(tensor: torch.Tensor, step: steps.ToDtype) -> torch.Tensor:
    if step.api == "v1":
        return v1.convert_image_dtype(tensor, step.dtype)
    return v2.to_dtype_image(tensor, step.dtype, step.scale)


def _normalize(tensor: torch.Tensor, step: steps.Normalize) -> torch.Tensor:
    return v2.normalize_image(tensor, list(step.mean), list(step.std), step.inplace)


def _statistics(step: steps.Normalize) -> torch.Tensor:
    return torch.tensor((step.mean, step.std), dtype=torch.float32, device="cpu").view(2, -1, 1, 1)


def _normalize_by(tensor: torch.Tensor, step: Step, statistics: torch.Tensor) -> torch.Tensor:
    mean, std = statistics.to(tensor.dtype)
    return tensor.sub(mean).div_(std)


def _erase(tensor: torch.Tensor, step: steps.Erase) -> torch.Tensor:
    value = torch.from_numpy(step.value).to(tensor.device, non_blocking=True)
    return v2.erase_image(tensor, step.top, step.left, step.height, step.width, value, step.inplace)


def erase_in_place(tensor: torch.Tensor, step: steps.Erase, value: torch.Tensor) -> torch.Tensor:
    return v2.erase_image(tensor, step.top, step.left, step.height, step.width, value, True)


def _tables(step: steps.LookUp) -> torch.Tensor:
    """Floats, because an NPU does not gather uint8."""
    return torch.from_numpy(np.frombuffer(step.tables, np.uint8).astype(np.float32).reshape(1, -1, 256))


def _look_up(pixels: torch.Tensor, step: Step, tables: torch.Tensor) -> torch.Tensor:
    places = pixels.long().reshape(*tables.shape[:2], -1)
    return tables.gather(2, places).view(pixels.shape).to(torch.uint8)


def _pad(tensor: torch.Tensor, step: steps.Pad) -> torch.Tensor:
    is_one_value = step.mode != "constant" or len(set(step.fill)) == 1
    fill = step.fill[0] if is_one_value else list(step.fill)
    return v2.pad_image(tensor, [step.left, step.top, step.right, step.bottom], fill, step.mode)


def _warp(tensor: torch.Tensor, step: steps.Warp) -> torch.Tensor:
    """Keeps the size. A perspective's coefficients mean what the step's do."""
    mode, coefficients = InterpolationMode(step.interpolation), [*step.matrix, 0.0, 0.0][:8]
    return v2.perspective_image(tensor, None, None, mode, list(step.fill), coefficients)


_RESIZE_LIMITS = (
    (
        "a filter that only the host has",
        lambda step, size: step.interpolation in ("nearest", "nearest-exact", "bilinear", "bicubic"),
    ),
    ("an output one pixel wide, which torch antialiases wrongly", lambda step, size: step.width > 1),
    (
        f"shrinking more than {_LARGEST_SHRINK} times",
        lambda step, size: max(size[0] / step.height, size[1] / step.width) <= _LARGEST_SHRINK,
    ),
)
_PAD_LIMITS = (
    ("symmetric padding would make the host wait for the device", lambda step, _: step.mode != "symmetric"),
    ("a reflection as large as the image", steps.Pad.reflection_fits),
)
_WARP_LIMITS = (
    ("a bicubic warp", lambda step, size: step.interpolation != "bicubic"),
    ("an expanding warp", lambda step, size: step.size_after(size) == size),
)

ROWS: dict[type[Step], TorchKernel] = {
    steps.Crop: TorchKernel(lambda x, step: v2.crop_image(x, step.top, step.left, step.height, step.width)),
    steps.Resize: TorchKernel(_resize, _RESIZE_LIMITS),
    steps.HorizontalFlip: TorchKernel(_flip),
    steps.VerticalFlip: TorchKernel(_flip),
    steps.Transpose: TorchKernel(lambda x, step: x.transpose(-1, -2)),
    steps.Pad: TorchKernel(_pad, _PAD_LIMITS),
    steps.Warp: TorchKernel(_warp, _WARP_LIMITS),
    steps.ToTensor: TorchKernel(lambda x, step: v1.convert_image_dtype(x.contiguous(), step.dtype)),
    steps.ToDtype: TorchKernel(_to_dtype),
    steps.Normalize: TorchKernel(_normalize, constant=Constant(_statistics, _normalize_by)),
    steps.Erase: TorchKernel(
        _erase,
        constant=Constant(
            lambda step: torch.from_numpy(step.value),
            lambda x, step, value: erase_in_place(x.clone(), step, value),
        ),
    ),
    steps.LookUp: TorchKernel(
        lambda x, step: _look_up(x, step, _tables(step).to(x.device)), constant=Constant(_tables, _look_up)
    ),
    steps.Brightness: TorchKernel(lambda x, step: v2.adjust_brightness_image(x, float(step.factor))),
    steps.Contrast: TorchKernel(lambda x, step: v2.adjust_contrast_image(x, step.factor)),
    steps.Saturation: TorchKernel(lambda x, step: v2.adjust_saturation_image(x, step.factor)),
    steps.Hue: TorchKernel(lambda x, step: v2.adjust_hue_image(x, step.factor)),
    # It works in place on `x.to(x.dtype, copy=True)`, which torch_npu 2.7 does not copy.
    steps.Sharpness: TorchKernel(lambda x, step: v2.adjust_sharpness_image(x.clone(), step.factor)),
    steps.Grayscale: TorchKernel(lambda x, step: v1.rgb_to_grayscale(x, step.channels)),
    steps.Posterize: TorchKernel(lambda x, step: v2.posterize_image(x, step.bits)),
    steps.Solarize: TorchKernel(lambda x, step: v2.solarize_image(x, step.threshold)),
    steps.Invert: TorchKernel(lambda x, step: v2.invert_image(x)),
    steps.Autocontrast: TorchKernel(lambda x, step: v2.autocontrast_image(x)),
    steps.Equalize: TorchKernel(lambda x, step: v2.equalize_image(x)),
    steps.GaussianBlur: TorchKernel(
        lambda x, step: v2.gaussian_blur_image(x, list(step.kernel_size), list(step.sigma))
    ),
}


def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Stock functionals call one another, and no part of a declined call may come back to an engine."""
    outer, settings.thread.backend = settings.thread.backend, "PIL"
    try:
        return function(*args, **kwargs)
    finally:
        settings.thread.backend = outer


def require_runnable_on_device(step: Step, size: Size) -> None:
    row = ROWS.get(type(step))
    if row is None:
        raise Declined(f"only the host has this kind of {step.operation}")
    for reason, holds in row.limits:
        if not holds(step, size):
            raise Declined(reason)


def run(tensor: torch.Tensor, step: Step) -> torch.Tensor:
    return call(ROWS[type(step)].kernel, tensor, step)
