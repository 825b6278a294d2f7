"""Batches on the host: every sample is written straight into its place."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.data import get_worker_info

from ... import report
from ...engines import host, stock
from ...engines.host import tensors
from ...engines.host.threads import available, spread
from ...records.record import Record
from ...records.steps import Steps, dtype_after
from ..record_batch import RecordBatch
from . import recycling

_VALUES_PER_THREAD = 1 << 22  # less than this to expand does not repay starting a thread


def final_memory(shape: tuple[int, ...], dtype: torch.dtype, pinned: bool, shared: bool) -> torch.Tensor:
    if pinned:  # torch's pinned allocator recycles, and knows when an upload has finished
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)
    return recycling.empty(shape, dtype, shared)


def _memory_to_send(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return recycling.fresh(shape, dtype, is_shared=True)


class _Expansion(NamedTuple):
    dtype: torch.dtype
    per_value: Steps
    erasures: list[Steps]  # for each sample
    pinned: bool


class Uint8Batch:
    """What a worker sends for a float batch: a quarter of the bytes. It unpickles as the finished tensor."""

    def __init__(self, pixels: torch.Tensor, expansion: _Expansion) -> None:
        self.pixels, self.expansion = pixels, expansion

    def __reduce__(self) -> tuple[Any, ...]:
        return _expanded, (self.pixels, self.expansion)


def expand(pixels: torch.Tensor, per_value: Steps, out: torch.Tensor) -> None:
    """Runs steps that convert values on a whole batch, and leaves `pixels` as they are."""
    if pixels.dtype == torch.uint8 and per_value:
        count = max(1, min(available(), out.numel() // _VALUES_PER_THREAD))
        parts = list(zip(pixels.chunk(count), out.chunk(count)))
        return spread(lambda part: host.engine.expand(part[0], per_value, part[1]), parts, count)
    pixels = pixels.clone() if per_value else pixels
    for step in per_value:
        with report.declined(step.operation, tensors.NO_TENSOR_KERNEL):
            pixels = stock.run(pixels, step)
    out.copy_(pixels)


@torch.compiler.disable
def _expanded(pixels: torch.Tensor, expansion: _Expansion) -> torch.Tensor:
    """It is in shared memory, like stock's batch from a worker, so sharing it never moves its values."""
    out = final_memory(pixels.shape, expansion.dtype, expansion.pinned, shared=True)
    expand(pixels, expansion.per_value, out)
    for index, erasures in enumerate(expansion.erasures):
        if erasures:
            tensors.erase(out[index], erasures)
    return out


def _shorten(batch: RecordBatch, pinned: bool) -> tuple[list[Record], _Expansion] | None:
    """Possible when every sample is uint8 until the same last steps."""
    records = [item for item in batch.items if isinstance(item, Record)]
    if not host.engine.has_core or len(records) < len(batch.items) or batch.cls is not torch.Tensor:
        return None
    stages = [record.stages() for record in records]
    per_value = stages[0].per_value
    if not per_value or any(
        stage.per_value != per_value or dtype_after(stage.per_sample, torch.uint8) != torch.uint8
        for stage in stages
    ):
        return None
    shortened = [record._replace(tensor_steps=stage.per_sample) for record, stage in zip(records, stages)]
    return shortened, _Expansion(batch.dtype, per_value, [stage.erasures for stage in stages], pinned)


def _write_crops(crops: list[tuple[Record, torch.Tensor]]) -> None:
    for record, out in crops:
        host.engine.write(record, out)


def fill(jobs: Sequence[tuple[Sequence[Record | torch.Tensor], torch.Tensor]]) -> None:
    """The batches of one multi-crop sample run together, so that only one image is decoded at a time."""
    crops = Counter(id(item.source) for items, _ in jobs for item in items if isinstance(item, Record))
    crops_by_source: dict[int, list[tuple[Record, torch.Tensor]]] = {}
    for items, out in jobs:
        records = {place: item for place, item in enumerate(items) if isinstance(item, Record)}
        alone = {place: record for place, record in records.items() if crops[id(record.source)] == 1}
        written = host.engine.write_together(alone, out, threads())
        for place, item in enumerate(items):
            if not isinstance(item, Record):
                out[place].copy_(item)
            elif place not in written:
                crops_by_source.setdefault(id(item.source), []).append((item, out[place]))
    spread(_write_crops, list(crops_by_source.values()), threads())


def threads() -> int:
    return available() if get_worker_info() is None else 1


def _as_class(tensor: torch.Tensor, cls: type) -> torch.Tensor:
    return tensor if cls is torch.Tensor else tensor.as_subclass(cls)


def compute(batches: list[RecordBatch], pinned: bool = False, shared: bool = False) -> list[torch.Tensor]:
    shapes = [((len(batch.items), *batch.shape), batch.dtype) for batch in batches]
    outs = [_memory_to_send(*kind) if shared else final_memory(*kind, pinned, False) for kind in shapes]
    fill([(batch.items, out) for batch, out in zip(batches, outs)])
    return [_as_class(out, batch.cls) for batch, out in zip(batches, outs)]


def compute_to_send(batches: list[RecordBatch], pinned: bool) -> list[torch.Tensor | Uint8Batch]:
    results: list[torch.Tensor | Uint8Batch] = []
    jobs: list[tuple[Sequence[Record | torch.Tensor], torch.Tensor]] = []
    for batch in batches:
        shape = (len(batch.items), *batch.shape)
        if shortened := _shorten(batch, pinned):
            jobs.append((shortened[0], _memory_to_send(shape, torch.uint8)))
            results.append(Uint8Batch(jobs[-1][1], shortened[1]))
        else:
            jobs.append((batch.items, _memory_to_send(shape, batch.dtype)))
            results.append(_as_class(jobs[-1][1], batch.cls))
    fill(jobs)
    return results
