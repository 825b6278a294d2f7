"""Batches on the host: every sample is written straight into its place."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.data import get_worker_info

from ...engines.host import samples
from ...engines.host.threads import available, spread
from ...records.program import Program
from ...records.steps import Steps
from ..record_batch import RecordBatch
from ..segments import Lease
from . import recycling

_VALUES_PER_THREAD = 1 << 22  # less than this to expand does not repay starting a thread


def final_memory(shape: tuple[int, ...], dtype: torch.dtype, pinned: bool, shared: bool) -> torch.Tensor:
    if pinned:  # torch's pinned allocator recycles, and knows when an upload has finished
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)
    return recycling.empty(shape, dtype, shared)


class _Expansion(NamedTuple):
    offset: int  # in the segment
    shape: tuple[int, ...]
    dtype: torch.dtype
    per_value: Steps
    erasures: list[Steps]  # for each sample
    pinned: bool


class Uint8Batch:
    """What a worker sends for a float batch: a quarter of the bytes. It unpickles as the finished tensor."""

    def __init__(self, segment: Lease, expansion: _Expansion) -> None:
        self.arguments = segment, expansion

    def __reduce__(self) -> tuple[Any, ...]:
        return _expanded, self.arguments


def expand(pixels: torch.Tensor, per_value: Steps, out: torch.Tensor) -> None:
    """Runs steps that convert values on a whole batch, and leaves `pixels` as they are."""
    count = max(1, min(available(), out.numel() // _VALUES_PER_THREAD))
    parts = list(zip(pixels.chunk(count), out.chunk(count)))
    spread(lambda part: samples.expand(part[0], per_value, part[1]), parts, count)


def _pixels_in(segment: torch.Tensor, expansion: _Expansion) -> torch.Tensor:
    return segment[expansion.offset : expansion.offset + math.prod(expansion.shape)].view(expansion.shape)


@torch.compiler.disable
def _expanded(segment: torch.Tensor, expansion: _Expansion) -> torch.Tensor:
    """It is in shared memory, like stock's batch from a worker, so sharing it never moves its values."""
    out = final_memory(expansion.shape, expansion.dtype, expansion.pinned, shared=True)
    expand(_pixels_in(segment, expansion), expansion.per_value, out)
    for index, erasures in enumerate(expansion.erasures):
        if erasures:
            samples.erase(out[index], erasures)
    return out


def _shorten(batch: RecordBatch, pinned: bool, offset: int) -> tuple[list[Program], _Expansion] | None:
    """Possible when every sample is uint8 until the same last steps."""
    programs = [item for item in batch.items if isinstance(item, Program)]
    if len(programs) < len(batch.items) or batch.cls is not torch.Tensor:
        return None
    per_value = programs[0].per_value
    if not per_value or any(
        it.per_value != per_value or it.dtype_before_tail != torch.uint8 for it in programs
    ):
        return None
    shape, erasures = (len(programs), *batch.shape), [program.erasures for program in programs]
    expansion = _Expansion(offset, shape, batch.dtype, per_value, erasures, pinned)
    return [program.without_tail() for program in programs], expansion


def fill(jobs: Sequence[tuple[Sequence[Program | torch.Tensor], torch.Tensor]]) -> None:
    """The batches of one multi-crop sample run together, so that each file is decoded once."""
    places: list[samples.Place] = []
    for items, out in jobs:
        for index, item in enumerate(items):
            if isinstance(item, Program):
                places.append((item, out, index))
            else:
                out[index].copy_(item)
    samples.write(places, threads())


def threads() -> int:
    return available() if get_worker_info() is None else 1


def _as_class(tensor: torch.Tensor, cls: type) -> torch.Tensor:
    return tensor if cls is torch.Tensor else tensor.as_subclass(cls)


def compute(batches: list[RecordBatch], pinned: bool = False, shared: bool = False) -> list[torch.Tensor]:
    shapes = [((len(batch.items), *batch.shape), batch.dtype) for batch in batches]
    outs = [
        recycling.fresh(*kind, is_shared=True) if shared else final_memory(*kind, pinned, False)
        for kind in shapes
    ]
    fill([(batch.items, out) for batch, out in zip(batches, outs)])
    return [_as_class(out, batch.cls) for batch, out in zip(batches, outs)]


def compute_to_send(batches: list[RecordBatch], pinned: bool, receiver: int) -> list[Any]:
    shortened, length = {}, 0
    for batch in batches:
        if found := _shorten(batch, pinned, length):
            shortened[id(batch)], length = found, length + math.prod(found[1].shape)
    segment: Any = Lease(length, receiver) if length else None
    results, jobs = [], []
    for batch in batches:
        if found := shortened.get(id(batch)):
            results.append(Uint8Batch(segment, found[1]))
            jobs.append((found[0], _pixels_in(segment.bytes, found[1])))
        else:
            out = recycling.fresh((len(batch.items), *batch.shape), batch.dtype, is_shared=True)
            results.append(_as_class(out, batch.cls))  # type: ignore[arg-type]
            jobs.append((batch.items, out))  # type: ignore[arg-type]
    fill(jobs)
    return results
