"""Programs into tensors. A step that does not fold is offered to the core alone, and then to torch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from time import perf_counter

import torch

from ... import pool, report
from ...records import Declined
from ...records.destination import Destination
from ...records.program import Program
from ...records.source import Source
from ...records.steps import Crop, Erase, Resize, Steps, ToTensor, dtype_after
from ...sources.tensor import TensorSource
from .. import stock
from .run import Job, run, run_alone
from .tensor import kernels
from .threads import spread, within_memory

_BYTES_STEPWISE = 16  # for each pixel of a file: the picture, and then perhaps its floats

Place = tuple[Program, torch.Tensor, int]  # a program, a batch, and its index there


def erase(tensor: torch.Tensor, erasures: Steps) -> None:
    for step in erasures:
        started = perf_counter()
        stock.run(tensor, step.replace(inplace=True))
        report.note(step.operation, "host", started)


def _after_steps(tensor: torch.Tensor, steps: Steps) -> torch.Tensor:
    """The tensor is ours to change."""
    for step in steps:
        if isinstance(step, Resize) and step.reads_view and tensor.stride(0) == 1:  # its crop was moved ahead
            wider = tensor.new_empty(tensor.shape[1], tensor.shape[2] + 1, tensor.shape[0])
            tensor = wider[:, 1:].permute(2, 0, 1).copy_(tensor)
        if isinstance(step, Erase) and Crop not in map(type, steps):
            erase(tensor, (step,))
        elif type(step) not in (*kernels.TENSOR_KERNELS, Crop, ToTensor):  # as for an ordinary tensor
            tensor = stock.run(tensor, step)
        else:
            try:
                tensor = kernels.applied(tensor, step)
            except Declined as declined:
                with report.declined(step.operation, declined.reason):
                    tensor = stock.run(tensor, step)
    return tensor


def _first_tensor(program: Program, channels: int | None) -> torch.Tensor:
    """`pil_to_tensor` leaves the channels last, and so does `to_tensor` where that is contiguous too."""
    own_channels, height, width = program.pixel_shape
    channels = channels or own_channels
    is_planar = program.per_value and channels > 1 and height * width > 1
    strides = (height * width, width, 1) if is_planar else (1, width * channels, channels)
    dtype = dtype_after(program.per_value, torch.uint8)
    return pool.empty((channels, height, width), strides, dtype)


def tensors_of(
    programs: Sequence[Program], threads: int = 1, channels: int | None = None
) -> list[torch.Tensor]:
    """As stock code would give them, strides included. `channels` is for pictures with alpha."""
    parts = [program.split_at_first_tensor() for program in programs]
    tensors = [_first_tensor(first, channels) for first, _ in parts]
    run([Job(first, Destination.of(tensor)) for (first, _), tensor in zip(parts, tensors)], threads)
    return [_after_steps(tensor, steps) for (_, steps), tensor in zip(parts, tensors)]


def _write_stepwise(places: list[Place]) -> None:
    for tensor, (_, batch, index) in zip(tensors_of([program for program, _, _ in places]), places):
        batch[index].copy_(tensor)


def write(places: Sequence[Place], threads: int) -> None:
    """Computes each program straight into its place."""
    batches = {id(batch): batch for _, batch, _ in places}
    destinations = {key: Destination.of(batch) for key, batch in batches.items()}
    jobs: list[Job] = []
    stepwise: dict[Source, list[Place]] = {}  # one file at a time, since its whole image may be needed
    for program, batch, index in places:
        if program.per_sample:
            stepwise.setdefault(program.source, []).append((program, batch, index))
        else:
            jobs.append(Job(program, destinations[id(batch)].at(index)))
    run(jobs, threads)
    for program, batch, index in places:
        if program.erasures and not program.per_sample:
            erase(batch[index], program.erasures)
    sizes = [_BYTES_STEPWISE * math.prod(source.size) for source in stepwise]
    spread(_write_stepwise, list(stepwise.values()), within_memory(threads, sizes))


def expand(pixels: torch.Tensor, per_value: Steps, out: torch.Tensor) -> None:
    """Runs steps that convert values on [..., C, H, W], and leaves `pixels` as they are."""
    if not per_value or pixels.dtype != torch.uint8:
        out.copy_(_after_steps(pixels.clone() if per_value else pixels, per_value))
        return
    started = perf_counter()
    run_alone(Program(TensorSource.of(pixels), per_value=per_value), Destination.of(out))
    for step in per_value:
        report.note(step.operation, "host", started, calls=pixels.shape[:-3].numel())
        started = 0
