"""Ascend's own detection kernels, behind the signatures of the operators that they serve.

Each `*_declines` gives the reason why its kernel cannot take a well-formed call, or ''. The kernels are
given float32, which is what the portable ones compute in.
"""

from __future__ import annotations

import functools
import importlib
import sys
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor


def _device_is_open() -> bool:
    if "torch_npu" not in sys.modules:
        return False
    from . import runtime

    return runtime.is_initialized()


def warn_if_compiling() -> None:
    from . import runtime

    runtime.warn_if_compiling()


def _float32(tensor: Tensor) -> Tensor:
    return tensor.detach().float().contiguous()


def _plain(result: Tensor, like: Tensor) -> Tensor:
    """A native result may be in a private memory format. A new tensor never is."""
    return torch.empty(result.shape, dtype=like.dtype, device=like.device).copy_(result)


def _unusable(kernel: str, tensor: Tensor, is_empty: bool) -> str:
    if not hasattr(torch.ops.npu, kernel):
        return f"this torch_npu has no {kernel}"
    if tensor.dtype == torch.float64:
        return f"{kernel} takes no float64"
    return f"{kernel} takes no empty tensor" if is_empty else ""


def roi_align_declines(kernel: str, tensor: Tensor, is_empty: bool, boxes_lie_inside: bool) -> str:
    outside = "" if boxes_lie_inside else f"{kernel} is defined only for boxes inside the map"
    return _unusable(kernel, tensor, is_empty) or outside


def _sampling(sampling_ratio: int, aligned: int) -> tuple[int, int]:
    """`sample_num` and `roi_end_mode`. Modes 1 and 3 are TensorFlow's and MMDetection's."""
    return max(sampling_ratio, 0), 2 if aligned else 0


def roi_align(input: Tensor, rois: Tensor, scale: float, down: int, across: int, *options: int) -> Tensor:
    tensors = _float32(input), _float32(rois)
    return _plain(torch.ops.npu.npu_roi_align(*tensors, scale, down, across, *_sampling(*options)), input)


def roi_align_backward(
    grad: Tensor, rois: Tensor, scale: float, down: int, across: int, *rest: int
) -> Tensor:
    tensors, map_shape, options = (_float32(grad), _float32(rois)), list(rest[:4]), _sampling(*rest[4:])
    # Here the width comes before the height.
    return _plain(torch.ops.npu.npu_roi_alignbk(*tensors, map_shape, across, down, scale, *options), grad)


class Convolution(NamedTuple):
    """The arguments of `torchvision::deform_conv2d`."""

    input: Tensor
    weight: Tensor
    offset: Tensor
    mask: Tensor
    bias: Tensor
    stride_h: int
    stride_w: int
    pad_h: int
    pad_w: int
    dilation_h: int
    dilation_w: int
    groups: int
    offset_groups: int
    use_mask: bool


def deform_conv2d_declines(conv: Convolution) -> str:
    is_empty = conv.input.numel() == 0 or conv.weight.numel() == 0
    channels = conv.input.shape[1]
    limits = (
        (conv.weight.shape[2] * conv.weight.shape[3] <= 2048, "takes at most 2048 kernel points"),
        (conv.offset_groups == 1, "samples on the slow AI CPU with more than one offset group"),
        # Cores times channels must exceed 2048, and a chip may have only 20 cores.
        (channels >= 104, "samples on the slow AI CPU with fewer than 104 channels"),
        (channels % 8 == 0, "samples on the slow AI CPU unless the channels are a multiple of 8"),
    )
    reason = next((f"npu_deformable_conv2d {limit}" for holds, limit in limits if not holds), "")
    return _unusable("npu_deformable_conv2d", conv.input, is_empty) or reason


def _convolve(
    conv: Convolution, input: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor
) -> Tensor:
    y, x = offset[:, 0::2], offset[:, 1::2]
    output, _ = torch.ops.npu.npu_deformable_conv2d(
        input,
        weight,
        torch.cat([x, y, mask if conv.use_mask else torch.ones_like(x)], 1),
        bias,
        list(weight.shape[2:]),
        [1, 1, conv.stride_h, conv.stride_w],
        [conv.pad_h, conv.pad_h, conv.pad_w, conv.pad_w],
        [1, 1, conv.dilation_h, conv.dilation_w],
        conv.groups,
        conv.offset_groups,
        True,
    )
    return output


def deform_conv2d(*args: Any) -> Tensor:
    conv = Convolution(*args)
    return _plain(_convolve(conv, *map(_float32, args[:5])), conv.input)


def deform_conv2d_backward(grad: Tensor, *args: Any) -> tuple[Tensor, ...]:
    """The native gradient needs the sampled columns, which torchvision does not save: run forward again."""
    conv = Convolution(*args)
    # Leaving inference mode is what restores autograd's dispatch keys inside a kernel.
    with torch.inference_mode(False), torch.enable_grad():
        leaves = [_float32(tensor).clone().requires_grad_() for tensor in args[:5]]
        grads = torch.autograd.grad(_convolve(conv, *leaves), leaves, _float32(grad), allow_unused=True)
    return tuple(
        torch.zeros_like(tensor) if each is None else _plain(each, tensor)
        for each, tensor in zip(grads, args)
    )


@functools.cache
def driving_sdk() -> Any:
    """DrivingSDK's autograd function, or the reason why there is none.

    CANN collects custom kernels once in a process, so an import after the first NPU work may add none.
    """
    if "mx_driving" not in sys.modules and find_spec("mx_driving") and _device_is_open():
        return "DrivingSDK was not imported before the NPU was opened: import mx_driving first"
    try:
        return importlib.import_module("mx_driving.ops.npu_deformable_aggregation").AdsDeformableAggregation
    except (ImportError, OSError, RuntimeError, AttributeError) as error:
        return f"DrivingSDK cannot be imported ({error})"


def aggregation_declines(*inputs: Tensor) -> str:
    if isinstance(driving_sdk(), str):
        return driving_sdk()
    features, *_, weights = inputs
    batch, anchors, points, cameras, scales, groups = weights.shape
    channels = features.shape[2]
    limits = (
        (features.dtype != torch.float64, "no float64"),
        (batch <= 128, "batches of at most 128"),
        (channels <= 256, "at most 256 channels"),
        (groups == 8, "8 groups"),
        (channels // groups % 8 == 0, "a multiple of 8 channels per group"),
        (cameras <= 6, "at most 6 cameras"),
        (scales <= 4, "at most 4 scales"),
        (max(anchors, points) <= 2048, "at most 2048 anchors and 2048 points"),
        (max(tensor.numel() for tensor in inputs) <= 150_000_000, "at most 1.5e8 elements per input"),
    )
    return next((f"DrivingSDK takes {limit}" for holds, limit in limits if not holds), "")


def _for_driving_sdk(
    features: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor
) -> tuple[Tensor, ...]:
    # It is documented for locations in [0, 1], and lets NaN through. A point at 0 counts for nothing.
    locations = _float32(locations)
    locations = torch.where((locations > 0) & (locations < 1), locations, 0.0)
    return (
        _float32(features),
        shapes.int().contiguous(),
        starts.int().contiguous(),
        locations,
        _float32(weights),
    )


def aggregation(*inputs: Tensor) -> Tensor:
    return driving_sdk().apply(*_for_driving_sdk(*inputs)).to(inputs[0].dtype)


def aggregation_backward(grad: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    # Its backward reads only the saved inputs, so forward need not run again.
    grads = driving_sdk().backward(SimpleNamespace(saved_tensors=_for_driving_sdk(*inputs)), _float32(grad))
    return tuple(grads[place].to(inputs[place].dtype) for place in (0, 3, 4))
