"""The NPU kernels of torchvision's operators."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor

from ..engines.dvpp import native_ops
from . import _deform_conv, _nms, _roi
from ._routes import HF32_TOLERANCE, Native, noise, routed, untraced

PORTABLE: dict[str, Callable[..., Any]] = {
    "nms": _nms.nms,
    "roi_align": _roi.roi_align,
    "_roi_align_backward": _roi.roi_align_backward,
    "roi_pool": _roi.roi_pool,
    "_roi_pool_backward": _roi.roi_pool_backward,
    "ps_roi_align": _roi.ps_roi_align,
    "_ps_roi_align_backward": _roi.ps_roi_align_backward,
    "ps_roi_pool": _roi.ps_roi_pool,
    "_ps_roi_pool_backward": _roi.ps_roi_pool_backward,
    "deform_conv2d": _deform_conv.deform_conv2d,
    "_deform_conv2d_backward": _deform_conv.deform_conv2d_backward,
}


def _roi_align_declines(
    tensor: Tensor, rois: Tensor, scale: float, down: int, across: int, *rest: int
) -> str:
    map_shape = rest[:-2]
    regions = _roi.Regions("roi_align", tensor, rois, scale, (down, across), map_shape or None)
    kernel = "npu_roi_alignbk" if map_shape else "npu_roi_align"
    return native_ops.roi_align_declines(kernel, tensor, regions.is_empty, regions.lie_inside())


def _roi_align_variant(*args: Any) -> tuple[int, bool]:
    return max(args[-2], 0), args[-1]


def _roi_align_trial(sampling_ratio: int, aligned: bool) -> tuple[Any, ...]:
    features = noise(2, 16, 9, 11)
    boxes = [[0, 0, 0, 22, 18], [1, 3.3, 1.7, 14.9, 16.2], [1, 8.2, 6.4, 8.9, 7.1], [0, 5, 5, 5, 5]]
    return features, features.new_tensor(boxes), 0.5, 2, 3, sampling_ratio, aligned


def _roi_align_backward_trial(sampling_ratio: int, aligned: bool) -> tuple[Any, ...]:
    features, rois, scale, down, across, *options = _roi_align_trial(sampling_ratio, aligned)
    return noise(len(rois), 16, down, across), rois, scale, down, across, *features.shape, *options


def _convolution_declines(*args: Any) -> str:
    return native_ops.deform_conv2d_declines(_deform_conv.checked(*args))


def _convolution_variant(*args: Any) -> tuple[int]:
    return (min(args[-3], 2),)


def _convolution_trial(groups: int) -> tuple[Any, ...]:
    """With 128 channels every chip samples on the AI Core, as it does for the calls that we give it."""
    offset, mask = 4 * noise(2, 12, 4, 5) - 2, noise(2, 6, 4, 5)
    tensors = noise(2, 128, 7, 7), (noise(16, 128 // groups, 3, 2) - 0.5) / 4, offset, mask, noise(16)
    return *tensors, 2, 1, 1, 0, 1, 2, groups, 1, True


_NATIVE = {
    "roi_align": Native(native_ops.roi_align, _roi_align_declines, _roi_align_variant, _roi_align_trial),
    "_roi_align_backward": Native(
        native_ops.roi_align_backward, _roi_align_declines, _roi_align_variant, _roi_align_backward_trial
    ),
    "deform_conv2d": Native(
        native_ops.deform_conv2d,
        _convolution_declines,
        _convolution_variant,
        _convolution_trial,
        HF32_TOLERANCE,
    ),
    "_deform_conv2d_backward": Native(
        native_ops.deform_conv2d_backward,
        lambda _, *args: _convolution_declines(*args),
        _convolution_variant,
        lambda *variant: (noise(2, 16, 4, 5), *_convolution_trial(*variant)),
        HF32_TOLERANCE,
    ),
}

KERNELS = {name: routed(name.lstrip("_"), kernel, _NATIVE.get(name)) for name, kernel in PORTABLE.items()}


@untraced
def in_float32(name: str, *args: Any) -> Any:
    """torchvision's autocast rule: compute in float32, and answer in the dtype of the first argument."""

    def eligible(value: Any) -> bool:
        return isinstance(value, Tensor) and value.is_floating_point() and value.dtype != torch.float64

    def narrowed(result: Tensor) -> Tensor:
        return result.to(args[0].dtype) if eligible(result) else result

    with torch._C._DisableAutocast():
        result = getattr(torch.ops.torchvision, name)(
            *(arg.float() if eligible(arg) else arg for arg in args)
        )
    return narrowed(result) if isinstance(result, Tensor) else tuple(map(narrowed, result))
