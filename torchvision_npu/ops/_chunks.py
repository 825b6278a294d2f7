"""The size and precision of a kernel's temporaries."""

from __future__ import annotations

import torch
from torch import Tensor

# Elements in one temporary. A CPU wants it in cache; an accelerator wants few launches.
ON_HOST = 1 << 20
ON_DEVICE = 1 << 24


def chunks(count: int, elements_each: int, device: torch.device) -> list[slice]:
    step = max(1, (ON_HOST if device.type == "cpu" else ON_DEVICE) // max(1, elements_each))
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


def working_dtype(tensor: Tensor) -> torch.dtype:
    """float32, unless the caller brought float64."""
    return torch.promote_types(tensor.dtype, torch.float32)


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(working_dtype(tensor))


def dense(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A contiguous copy."""
    return torch.empty(tensor.shape, dtype=dtype, device=tensor.device).copy_(tensor)
