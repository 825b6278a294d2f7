"""Conversions of a tensor's values as one table for each channel."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache
from time import perf_counter

import torch

from .... import report
from ....native import core
from ....reasons import Cure, Reason
from ....records.steps import Erase, Steps
from ... import stock

NO_TENSOR_KERNEL = Reason("the host engine has this kernel for PIL images only", Cure.CONVERT_LAST)


def memory(tensor: torch.Tensor) -> tuple[int, int]:
    assert tensor.is_cpu and tensor.is_contiguous()
    return tensor.data_ptr(), tensor.numel() * tensor.element_size()


@lru_cache(maxsize=64)
def of(per_value: Steps, channels: int = 3) -> tuple[bytes, torch.dtype]:
    """torchvision's own result for each of the 256 values of each channel."""
    values = torch.arange(256, dtype=torch.uint8, device="cpu").repeat(channels, 1, 1)
    for step in per_value:
        values = stock.run(values, step)
    return values.contiguous().view(torch.uint8).numpy().tobytes(), values.dtype


def expand(pixels: torch.Tensor, per_value: Steps, out: torch.Tensor) -> None:
    """Runs the steps on contiguous uint8 [N, 3, H, W], as one table lookup."""
    started = perf_counter()
    core.look_up(memory(pixels), pixels.shape[-2] * pixels.shape[-1], of(per_value)[0], memory(out))
    for step in per_value:
        report.note(step.operation, "host", started, calls=len(pixels))
        started = 0


def erase(tensor: torch.Tensor, erasures: Steps) -> None:
    for step in erasures:
        assert isinstance(step, Erase)
        started = perf_counter()
        stock.run(tensor, replace(step, inplace=True))
        report.note(step.operation, "host", started)
