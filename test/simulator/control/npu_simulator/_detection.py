"""Kernels for the `npu_*` detection operators: Ascend's conventions around torchvision's CPU kernels."""

import torch

from ._runtime import runtime

_FEWEST_CORES = 20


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
    if not torch.npu.conv.allow_hf32:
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


def roi_align(input, rois, scale, height, width, sample_num, roi_end_mode):
    features, boxes = _on_host(input, rois)
    aligned = _is_aligned(boxes, scale, input.shape, sample_num, roi_end_mode)
    output = torch.ops.torchvision.roi_align(features, boxes, scale, height, width, sample_num, aligned)
    return _queued("npu_roi_align", output, input)


def roi_alignbk(grad, rois, shape, width, height, scale, sample_num, roi_end_mode=None):
    if grad.shape[2:] != (height, width):
        raise RuntimeError(f"grad is not {width} wide and {height} high")
    upstream, boxes = _on_host(grad, rois)
    options = sample_num, _is_aligned(boxes, scale, shape, sample_num, roi_end_mode)
    result = torch.ops.torchvision._roi_align_backward(
        upstream, boxes, scale, height, width, *shape, *options
    )
    return _queued("npu_roi_alignbk", result, grad)


def deformable_conv2d(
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
