"""The host engine for tensors: turning a record into one, and normalising."""

from __future__ import annotations

from array import array
from dataclasses import replace
from functools import lru_cache
from time import perf_counter

import numpy as np
import torch

from ... import report
from ...records.record import Record
from ...records.steps import Erase, Normalize, Steps, ToTensor
from .. import Declined, stock
from . import images, kernels
from .native import MISSING, core

NO_TENSOR_KERNEL = "the host engine has this kernel for PIL images only"
# Beyond this many values, torch's several threads beat one fused pass.
_LARGEST_NORMALIZE = 1 << 22


def _memory(tensor: torch.Tensor) -> tuple[int, int]:
    assert tensor.is_cpu and tensor.is_contiguous()
    return tensor.data_ptr(), tensor.numel() * tensor.element_size()


@lru_cache(maxsize=64)
def _tables(per_value: Steps) -> bytes:
    """torchvision's own result for each of the 256 values of each channel."""
    values = torch.arange(256, dtype=torch.uint8, device="cpu").repeat(3, 1, 1)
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
    core.look_up(_memory(pixels), pixels.shape[-2] * pixels.shape[-1], _tables(per_value), _memory(out))
    _note_per_value(per_value, started, len(pixels))


def erase(tensor: torch.Tensor, erasures: Steps) -> None:
    for step in erasures:
        assert isinstance(step, Erase)
        started = perf_counter()
        stock.run(tensor, replace(step, inplace=True))
        report.note(step.operation, "host", started)


def _compute_stepwise(record: Record) -> torch.Tensor:
    """Starts channels-last like `pil_to_tensor`, because torch's rounding depends on the layout."""
    if MISSING:
        pixels = torch.from_numpy(np.array(images.compute(record.source, record.image_steps)))
    else:
        picture = kernels.render(record.source, record.image_steps)
        pixels = torch.empty((*picture.size[::-1], 3), dtype=torch.uint8, device="cpu")
        picture.store_interleaved(_memory(pixels))
    tensor = pixels.permute(2, 0, 1)
    for step in record.tensor_steps:
        with report.declined(step.operation, MISSING or NO_TENSOR_KERNEL):
            tensor = stock.run(tensor, step)
    return tensor


def write(record: Record, out: torch.Tensor) -> None:
    """Computes a record into contiguous [3, H, W] of its own dtype."""
    per_sample, per_value, erasures = record.stages()
    if MISSING or per_sample:
        out.copy_(_compute_stepwise(record))
        return
    picture = kernels.render(record.source, record.image_steps)
    started = perf_counter()
    picture.store_planes(_memory(out), _tables(per_value) if per_value else None)
    _note_per_value(per_value, started, 1)
    erase(out, erasures)


def compute(record: Record, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """The tensor that stock code would give, strides included."""
    if not (record.tensor_steps and isinstance(record.tensor_steps[0], ToTensor)):
        return _compute_stepwise(record)
    out = torch.empty(shape, dtype=dtype, device="cpu")
    write(record, out)
    return out


def normalize(tensor: torch.Tensor, step: Normalize) -> torch.Tensor:
    if MISSING:
        raise Declined(MISSING)
    if tensor.dtype != torch.float32 or tensor.is_neg():
        raise Declined("the tensor is not float32")
    if tensor.numel() > _LARGEST_NORMALIZE and torch.get_num_threads() > 2:
        raise Declined("torch's threads are faster on a tensor this large")
    started = perf_counter()
    is_planar = tensor.is_contiguous()
    if not is_planar and not tensor.movedim(-3, -1).is_contiguous():
        raise Declined("the tensor has gaps")
    out = tensor if step.inplace else torch.empty_like(tensor)
    pairs = array("f", [value for pair in zip(step.mean, step.std) for value in pair]).tobytes()
    if is_planar:
        core.normalize(_memory(tensor), tensor.shape[-2] * tensor.shape[-1], pairs, _memory(out))
    else:
        core.normalize(_memory(tensor.movedim(-3, -1)), 1, pairs, _memory(out.movedim(-3, -1)))
    if step.inplace and not tensor.is_inference():
        torch.autograd.graph.increment_version(tensor)
    report.note(step.operation, "host", started)
    return out


def run_per_value(pixels: torch.Tensor, per_value: tuple[ToTensor]) -> torch.Tensor:
    """For uint8 [..., C, H, W]. The steps treat every channel alike."""
    if MISSING or not pixels.numel():
        raise Declined(MISSING or "the tensor is empty")
    out = torch.empty(pixels.shape, dtype=per_value[-1].dtype, device="cpu")
    expand(pixels.contiguous().view(-1, *pixels.shape[max(pixels.ndim - 3, 0) :]), per_value, out)
    return out
