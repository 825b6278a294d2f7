"""The fused operators in their plainest form, for autograd to differentiate."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F


def deformable_aggregation(
    mc_ms_feat: Tensor,
    spatial_shape: Tensor,
    scale_start_index: Tensor,
    sampling_location: Tensor,
    weights: Tensor,
) -> Tensor:
    batch, anchors, points, _, _, groups = weights.shape
    visible = ((sampling_location > 0) & (sampling_location < 1)).all(-1, keepdim=True)
    grid = torch.where(visible, 2 * sampling_location - 1, 0.0)
    weights = weights * visible[..., None]
    output = mc_ms_feat.new_zeros(())
    for camera, (shapes, starts) in enumerate(zip(spatial_shape.tolist(), scale_start_index.tolist())):
        for scale, ((height, width), start) in enumerate(zip(shapes, starts)):
            image = (
                mc_ms_feat[:, start : start + height * width].transpose(1, 2).unflatten(2, (height, width))
            )
            samples = F.grid_sample(image, grid[:, :, :, camera], align_corners=False)
            shares = weights[:, :, :, camera, scale].permute(0, 3, 1, 2)[:, :, None]
            output = output + (samples.reshape(batch, groups, -1, anchors, points) * shares).sum(-1)
    return output.flatten(1, 2).transpose(1, 2)


def swiglu_group(
    x: Tensor, weight: Tensor | None = None, group_index: Tensor | None = None, clamp_limit: float = -1.0
) -> Tensor:
    gate, up = x.flatten(0, -2).chunk(2, 1) if x.dim() > 1 else x[None].chunk(2, 1)
    if clamp_limit > 0:
        # Not `clamp`, whose gradient exactly at the limit depends on the release of torch.
        gate = torch.where(gate < clamp_limit, gate, clamp_limit)
        up = torch.where(up.abs() < clamp_limit, up, clamp_limit * up.detach().sign())
    y = F.silu(gate) * up * (1 if weight is None else weight.reshape(-1, 1))
    live = len(y) if group_index is None else int(group_index.sum())
    return torch.cat([y[:live], torch.zeros_like(y[live:])]).view(*x.shape[:-1], y.shape[1])
