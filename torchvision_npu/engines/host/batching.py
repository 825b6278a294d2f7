"""Writes the commonest samples, resized crops of JPEG files, with one call to the core for many of them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ... import report
from ...records.record import Record, Stages
from ...records.steps import Resize, Steps
from . import tensors
from .geometry import Geometry
from .native import core
from .sources import JpegSource
from .threads import spread

_CALLS_PER_THREAD = 4  # so that a thread with small files does not finish long before the others


class _Sample(NamedTuple):
    place: int
    source: JpegSource
    image_steps: Steps
    stages: Stages
    arguments: tuple[Any, ...]


def _samples(records: Mapping[int, Record], out: torch.Tensor) -> list[_Sample]:
    address, size = tensors.memory(out)
    size //= len(out)
    samples, latest_steps = [], None
    for place, record in records.items():
        source, image_steps, tensor_steps = record
        if type(source) is not JpegSource or not source.needs_one_read or source.channels != 3:
            continue
        if tensor_steps != latest_steps:
            latest_steps, stages = tensor_steps, record.stages()
            tables = tensors.tables(stages.per_value) if stages.per_value and not stages.per_sample else None
        geometry = Geometry(source)
        is_geometric = not stages.per_sample and all(map(geometry.absorb, image_steps))
        if is_geometric and geometry.resize and not geometry.transposed:
            shrink, resampling = geometry.resampling(geometry.resize)
            memory = address + place * size, size
            arguments = source.jpeg.data, shrink, resampling, geometry.upside_down, tables, memory
            samples.append(_Sample(place, source, image_steps, stages, arguments))
    return samples


def _note(samples: list[_Sample], decoding: float, resizing: float, storing: float) -> None:
    calls = Counter(step.operation for it in samples for step in it.image_steps + it.stages.per_value)
    calls["decode"] = len(samples)
    seconds = {step.operation: storing for step in samples[0].stages.per_value[:1]}
    seconds.update({"decode": decoding, Resize.operation: resizing})
    report.note_all((name, "host", "", count, seconds.get(name, 0.0)) for name, count in calls.items())


def write(records: Mapping[int, Record], out: torch.Tensor, threads: int) -> set[int]:
    """Returns the places in `out` that it filled. A damaged file is among those left."""
    samples, written = _samples(records, out), set()

    def write_part(part: list[_Sample]) -> None:
        done, seconds = core.write_samples(tuple(sample.arguments for sample in part))
        part = [sample for sample, is_done in zip(part, done) if is_done]
        for place, source, _, stages, _ in part:
            source.was_read = True
            written.add(place)
            if stages.erasures:
                tensors.erase(out[place], stages.erasures)
        if part:
            _note(part, *seconds)

    calls = min(len(samples), 1 if threads == 1 else threads * _CALLS_PER_THREAD)
    spread(write_part, [samples[first::calls] for first in range(calls)], threads)
    return written
