"""Deformable convolution and its gradients in torch operations, with the dispatcher's signatures."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..engines.dvpp.native_ops import Convolution
from ._arguments import Arguments
from ._chunks import chunks, dense, widened, working_dtype
from ._rows import Corners, blend, corners, spread


def checked(*args: Any) -> Convolution:
    conv = Convolution(*args)
    mask = conv.mask if conv.use_mask else None
    check = Arguments(
        "deform_conv2d", input=conv.input, weight=conv.weight, offset=conv.offset, mask=mask, bias=conv.bias
    )
    check.shape("input", "NCHW")
    check.shape("weight", ["out channels", "in channels", "height", "width"])
    check.same_dtype("input", "weight", "offset", "mask", "bias")
    count, channels, height, width = conv.input.shape
    filters, group_channels, kernel_h, kernel_w = conv.weight.shape
    for name, values, least in (
        ("the kernel's size", (kernel_h, kernel_w), 1),
        ("stride", (conv.stride_h, conv.stride_w), 1),
        ("padding", (conv.pad_h, conv.pad_w), 0),
        ("dilation", (conv.dilation_h, conv.dilation_w), 1),
        ("the group counts", (conv.groups, conv.offset_groups), 1),
    ):
        if min(values) < least:
            raise check.error(f"{name} must be at least {least}, got {values}")
    if group_channels * conv.groups != channels or filters % conv.groups:
        raise check.error(f"weight {list(conv.weight.shape)} does not divide {channels} channels into groups")
    if channels % conv.offset_groups:
        raise check.error(f"offset has {conv.offset_groups} groups, which do not divide {channels} channels")
    down = (height + 2 * conv.pad_h - conv.dilation_h * (kernel_h - 1) - 1) // conv.stride_h + 1
    across = (width + 2 * conv.pad_w - conv.dilation_w * (kernel_w - 1) - 1) // conv.stride_w + 1
    if min(down, across, height, width) < 1:
        raise check.error(f"input is too small: {height}x{width} gives an output of {down}x{across}")
    points = conv.offset_groups * kernel_h * kernel_w
    check.shape("offset", [count, 2 * points, down, across])
    if conv.use_mask:
        check.shape("mask", [count, points, down, across])
    check.shape("bias", [filters])
    return conv


def _by_position(tensor: Tensor) -> Tensor:
    """[N, C, H, W] as [N * H * W, C]."""
    return dense(tensor.permute(0, 2, 3, 1), working_dtype(tensor)).flatten(0, 2)


def _by_channel(rows: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    count, channels, height, width = shape
    return dense(rows.view(count, height, width, channels).permute(0, 3, 1, 2), dtype)


def _table(conv: Convolution) -> Tensor:
    pixels = conv.input.unflatten(1, (conv.offset_groups, -1)).permute(0, 1, 3, 4, 2)
    return dense(pixels, working_dtype(pixels)).flatten(0, 3)


def _samples(conv: Convolution) -> Iterator[tuple[slice, Corners, Tensor]]:
    """For a run of output positions, its corners and mask: [positions, offset group, kernel point, ...]."""
    _, channels, height, width = conv.input.shape
    _, _, kernel_h, kernel_w = conv.weight.shape
    _, _, down, across = conv.offset.shape
    device, layout = conv.input.device, (conv.offset_groups, kernel_h * kernel_w)
    offsets = _by_position(conv.offset).view(-1, *layout, 2)
    masks = _by_position(conv.mask).view(-1, *layout, 1) if conv.use_mask else None
    point = torch.arange(kernel_h * kernel_w, device=device)
    point_y = point // kernel_w * conv.dilation_h - conv.pad_h
    point_x = point % kernel_w * conv.dilation_w - conv.pad_w
    group = torch.arange(conv.offset_groups, device=device)[:, None]
    for part in chunks(len(offsets), 4 * len(point) * (channels + 4 * conv.offset_groups), device):
        position = torch.arange(part.start, part.stop, device=device)[:, None, None]
        y = position // across % down * conv.stride_h + point_y + offsets[part, :, :, 0]
        x = position % across * conv.stride_w + point_x + offsets[part, :, :, 1]
        first_row = (position // (down * across) * conv.offset_groups + group) * (height * width)
        mask = offsets.new_ones(()) if masks is None else masks[part]
        yield part, corners(y, x, height, width, first_row), mask


def _columns(samples: Tensor, groups: int) -> Tensor:
    """[positions, offset group, kernel point, channel] as [weight group, positions, channel and point]."""
    return samples.transpose(2, 3).reshape(len(samples), groups, -1).transpose(0, 1)


def deform_conv2d(*args: Any) -> Tensor:
    conv = checked(*args)
    shape = len(conv.input), len(conv.weight), *conv.offset.shape[2:]
    output = widened(conv.bias).repeat(shape[0] * shape[2] * shape[3], 1)
    if output.numel() and conv.input.numel():
        table = _table(conv)
        filters = widened(conv.weight).flatten(1).unflatten(0, (conv.groups, -1))
        for part, around, mask in _samples(conv):
            columns = _columns(blend(around.values(table), around.weights() * mask), conv.groups)
            output[part] += torch.bmm(columns, filters.transpose(1, 2)).transpose(0, 1).flatten(1)
    return _by_channel(output, shape, conv.input.dtype)


def deform_conv2d_backward(grad: Tensor, *args: Any) -> tuple[Tensor, ...]:
    conv = checked(*args)
    dtype = conv.input.dtype
    grad_bias = widened(grad).sum((0, 2, 3)).to(dtype)
    if grad.numel() == 0 or conv.input.numel() == 0:
        return (*(tensor.new_zeros(tensor.shape) for tensor in conv[:4]), grad_bias)

    table = _table(conv)
    filters = widened(conv.weight).flatten(1).unflatten(0, (conv.groups, -1))
    grads = _by_position(grad).unflatten(1, (conv.groups, -1)).transpose(0, 1)
    layout = grads.shape[1], conv.offset_groups, conv.weight.shape[2] * conv.weight.shape[3]
    grad_table, grad_filters = torch.zeros_like(table), table.new_zeros(filters.shape)
    grad_offsets, grad_masks = table.new_empty(*layout, 2), table.new_empty(layout)
    for part, around, mask in _samples(conv):
        values, weights = around.values(table), around.weights()
        columns = _columns(blend(values, weights * mask), conv.groups)
        grad_filters += torch.bmm(grads[:, part].transpose(1, 2), columns)
        grad_columns = torch.bmm(grads[:, part], filters).transpose(0, 1)
        grad_samples = (
            grad_columns.reshape(len(values), layout[1], -1, layout[2]).transpose(2, 3).contiguous()
        )
        spread(grad_table, around.rows, weights * mask, grad_samples)
        by_corner = values.mul_(grad_samples.unsqueeze(-2)).sum(-1)
        grad_masks[part] = (by_corner * weights).sum(-1)
        grad_offsets[part] = (by_corner.unsqueeze(-2) * around.derivatives()).sum(-1) * mask

    count, _, height, width = conv.input.shape
    grad_input = grad_table.view(count, conv.offset_groups, height, width, -1).permute(0, 1, 4, 2, 3)
    return (
        dense(grad_input, dtype).view(conv.input.shape),
        grad_filters.view(conv.weight.shape).to(dtype),
        _by_channel(grad_offsets, conv.offset.shape, dtype),
        _by_channel(grad_masks, conv.mask.shape, dtype) if conv.use_mask else torch.zeros_like(conv.mask),
        grad_bias,
    )
