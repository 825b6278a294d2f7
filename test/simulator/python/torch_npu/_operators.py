"""Stand-ins for the `npu_*` detection operators: Ascend's conventions around torchvision's CPU kernels."""

import torch
from npu_simulator._runtime import runtime

from . import npu
from ._formats import npu_format_cast

_NC1HWC0 = 3
_FEWEST_CORES = 20
_library = torch.library.Library("npu", "DEF")


def _on_host(*tensors):
    for tensor in tensors:
        if tensor.device.type != "npu" or tensor.dtype != torch.float32 or tensor.numel() == 0:
            raise RuntimeError(
                f"expected float32 on the NPU, not empty: {tensor.type()} {list(tensor.shape)}"
            )
    return [tensor.cpu() for tensor in tensors]


def _queued(name, result, like):
    runtime.sim_note_torch_operation(like.device.index, name.encode())
    return result.to(like.device)


def _as_hf32(tensor):
    """Keeps 10 bits of the mantissa, and passes gradients through."""
    if not npu.conv.allow_hf32:
        return tensor
    rounded = ((tensor.detach().contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)
    return tensor + (rounded - tensor.detach())


def _is_aligned(rois, scale, map_shape, sample_num, roi_end_mode):
    corners = rois[:, 1:].view(-1, 2, 2) * scale
    if (corners < 0).any() or (corners > torch.tensor([map_shape[3], map_shape[2]])).any():
        raise RuntimeError("a box lies outside the map")
    if sample_num < 0:
        raise RuntimeError("sample_num must be 0 or more")
    if roi_end_mode not in (0, 2):
        raise RuntimeError(f"roi_end_mode {roi_end_mode} is not one of torchvision's rules")
    return roi_end_mode == 2


def _roi_align(input, rois, scale, height, width, sample_num, roi_end_mode):
    features, boxes = _on_host(input, rois)
    aligned = _is_aligned(boxes, scale, input.shape, sample_num, roi_end_mode)
    output = torch.ops.torchvision.roi_align(features, boxes, scale, height, width, sample_num, aligned)
    return npu_format_cast(_queued("npu_roi_align", output, input), _NC1HWC0)


def _roi_alignbk(grad, rois, shape, width, height, scale, sample_num, roi_end_mode=None):
    if grad.shape[2:] != (height, width):
        raise RuntimeError(f"grad is not {width} wide and {height} high")
    upstream, boxes = _on_host(grad, rois)
    options = sample_num, _is_aligned(boxes, scale, shape, sample_num, roi_end_mode)
    result = torch.ops.torchvision._roi_align_backward(
        upstream, boxes, scale, height, width, *shape, *options
    )
    return npu_format_cast(_queued("npu_roi_alignbk", result, grad), _NC1HWC0)


def _deformable_conv2d(
    input,
    weight,
    offset,
    bias,
    kernel,
    stride,
    padding,
    dilation=(1, 1, 1, 1),
    groups=1,
    deformable_groups=1,
    modulated=True,
):
    if {*stride[:2], *dilation[:2]} != {1} or padding[0::2] != padding[1::2] or not modulated:
        raise RuntimeError(f"unexpected stride {stride}, dilation {dilation} or padding {padding}")
    points = kernel[0] * kernel[1]
    if (
        tuple(kernel) != weight.shape[2:]
        or points > 2048
        or offset.shape[1] != 3 * deformable_groups * points
    ):
        raise RuntimeError(f"kernel_size {kernel} is too large, or does not fit weight and offset")
    if deformable_groups > 1 or input.shape[1] % 8 or input.shape[1] * _FEWEST_CORES <= 2048:
        runtime.sim_count(b"ai_cpu", b"npu_deformable_conv2d")
    features, filters, packed, shift = _on_host(input, weight, offset, bias)
    x, y, mask = packed.chunk(3, 1)
    tensors = _as_hf32(features), _as_hf32(filters), torch.stack([y, x], 2).flatten(1, 2), mask, shift
    options = *stride[2:], *padding[0::2], *dilation[2:], groups, deformable_groups, True
    output = _queued("npu_deformable_conv2d", torch.ops.torchvision.deform_conv2d(*tensors, *options), input)
    return output, input.new_empty(0)  # the sampled columns are not modelled


def install() -> None:
    for schema, kernel, key in (
        (
            "npu_roi_align(Tensor self, Tensor rois, float spatial_scale, int pooled_height, "
            "int pooled_width, int sample_num, int roi_end_mode) -> Tensor",
            _roi_align,
            "PrivateUse1",
        ),
        (
            "npu_roi_alignbk(Tensor self, Tensor rois, int[] xdiff_shape, int pooled_width, "
            "int pooled_height, float spatial_scale, int sample_num, int? roi_end_mode=None) -> Tensor",
            _roi_alignbk,
            "PrivateUse1",
        ),
        (
            "npu_deformable_conv2d(Tensor input, Tensor weight, Tensor offset, Tensor? bias, "
            "int[2] kernel_size, int[] stride, int[] padding, int[] dilation=[1,1,1,1], int groups=1, "
            "int deformable_groups=1, bool modulated=True) -> (Tensor, Tensor)",
            _deformable_conv2d,
            "CompositeImplicitAutograd",  # the only one of the three that has autograd
        ),
    ):
        _library.impl(_library.define(schema), kernel, key)
