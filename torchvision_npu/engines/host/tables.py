"""Conversions of a tensor's values as one table for each channel."""

from __future__ import annotations

from functools import lru_cache

import torch

from ...records.steps import Steps
from .. import stock


@lru_cache(maxsize=64)
def tables_of(per_value: Steps, channels: int) -> bytes:
    """torchvision's own result for each of the 256 values of each channel."""
    values = torch.arange(256, dtype=torch.uint8, device="cpu").repeat(channels, 1, 1)
    for step in per_value:
        values = stock.run(values, step)
    return values.contiguous().view(torch.uint8).numpy().tobytes()
