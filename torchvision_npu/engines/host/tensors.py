"""The C core's work on tensors: storing a picture in one, and converting its values through tables."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache
from time import perf_counter

import torch

from ... import report
from ...records.steps import Erase, Steps
from .. import stock
from .native import core

NO_TENSOR_KERNEL = "the host engine has this kernel for PIL images only"


def memory(tensor: torch.Tensor) -> tuple[int, int]:
    assert tensor.is_cpu and tensor.is_contiguous()
    return tensor.data_ptr(), tensor.numel() * tensor.element_size()


@lru_cache(maxsize=64)
def tables(per_value: Steps, channels: int = 3) -> bytes:
    """torchvision's own result for each of the 256 values of each channel."""
    values = torch.arange(256, dtype=torch.uint8, device="cpu").repeat(channels, 1, 1)
    for step in per_value:
        values = stock.run(values, step)
    return values.contiguous().view(torch.uint8).numpy().tobytes()


def _note_per_value(per_value: Steps, started: float | None, calls: int) -> None:
    for step in per_value:
        report.note(step.operation, "host", started, calls=calls)
        started = None


def expand(pixels: torch.Tensor, per_value: Steps, out: torch.Tensor) -> None:
    """Runs the steps on contiguous uint8 [N, 3, H, W], as one table lookup."""
    started = perf_counter()
    core.look_up(memory(pixels), pixels.shape[-2] * pixels.shape[-1], tables(per_value), memory(out))
    _note_per_value(per_value, started, len(pixels))


def erase(tensor: torch.Tensor, erasures: Steps) -> None:
    for step in erasures:
        assert isinstance(step, Erase)
        started = perf_counter()
        stock.run(tensor, replace(step, inplace=True))
        report.note(step.operation, "host", started)


def channels_last(picture: core.Picture) -> torch.Tensor:
    pixels = torch.empty((*picture.size[::-1], picture.channels), dtype=torch.uint8, device="cpu")
    picture.store_interleaved(memory(pixels))
    return pixels


def store(picture: core.Picture, per_value: Steps, out: torch.Tensor) -> None:
    """Writes the picture to contiguous [C, H, W], through steps that convert values."""
    started = perf_counter()
    picture.store_planes(memory(out), tables(per_value, picture.channels) if per_value else None)
    _note_per_value(per_value, started, 1)
