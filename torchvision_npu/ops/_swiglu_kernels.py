"""Grouped SwiGLU and its gradients in torch operations. A `limit` that is not positive means no clamp."""

from __future__ import annotations

import torch
from torch import Tensor

from ._chunks import chunks, widened


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def _live(x: Tensor, group_index: Tensor | None) -> Tensor | None:
    return (
        None if group_index is None else (torch.arange(len(x), device=x.device) < group_index.sum())[:, None]
    )


def _masked(value: Tensor, live: Tensor | None, part: slice) -> Tensor:
    """Selects rather than multiplies: dead rows may hold anything, NaN included."""
    return value if live is None else torch.where(live[part], value, 0.0)


def _clamped(gate: Tensor, up: Tensor, limit: float) -> tuple[Tensor, Tensor]:
    # The lowest finite gate gives the limits at minus infinity, where the formulas would give NaN.
    lowest = torch.finfo(gate.dtype).min
    return (gate.clamp(lowest, limit), up.clamp(-limit, limit)) if limit > 0 else (gate.clamp(min=lowest), up)


def forward(x: Tensor, weight: Tensor | None, group_index: Tensor | None, limit: float) -> Tensor:
    y = x.new_empty(*x.shape[:-1], x.shape[-1] // 2)
    x = _rows(x)
    live = _live(x, group_index)
    for part in chunks(len(x), x.shape[1], x.device):
        gate, up = widened(x[part]).chunk(2, 1)
        gate, up = _clamped(gate, up, limit)
        value = gate * gate.sigmoid() * up
        if weight is not None:
            value *= weight.reshape(-1, 1)[part]
        _rows(y)[part] = _masked(value, live, part)
    return y


def backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    y_origin: Tensor | None,
    group_index: Tensor | None,
    limit: float,
    *,
    in_chunks: bool = True,
) -> tuple[Tensor, Tensor]:
    """Without `y_origin`, it is recomputed unrounded. Without `weight`, the second result is empty."""
    shape, grad, x = x.shape, _rows(grad), _rows(x)
    live = _live(x, group_index)
    grad_x = x.new_empty(x.shape)
    grad_weight = x.new_empty(0, dtype=torch.float32) if weight is None else weight.new_empty(len(x), 1)
    for part in chunks(len(x), x.shape[1], x.device) if in_chunks else [slice(None)]:
        upstream = widened(grad[part])
        raw_gate, raw_up = _masked(widened(x[part]), live, part).chunk(2, 1)
        gate, up = _clamped(raw_gate, raw_up, limit)
        sigmoid = gate.sigmoid()
        silu = gate * sigmoid
        if weight is not None:
            unweighted = silu * up if y_origin is None else _rows(y_origin)[part]
            grad_weight[part] = _masked((upstream * unweighted).sum(1, keepdim=True), live, part)
            upstream = upstream * weight.reshape(-1, 1)[part]
        slope = sigmoid + silu.clamp(max=torch.finfo(silu.dtype).max) * (1 - sigmoid)
        by_gate, by_up = upstream * up * slope, upstream * silu
        if limit > 0:
            by_gate, by_up = by_gate * (raw_gate < limit), by_up * (raw_up.abs() < limit)
        grad_x[part] = _masked(torch.cat([by_gate, by_up], 1), live, part).to(x.dtype)
    return grad_x.view(shape), grad_weight if weight is None else grad_weight.view(weight.shape)
