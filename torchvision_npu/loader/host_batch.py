"""The host engine for batches: every sample is written straight into its place."""

from __future__ import annotations

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Callable, TypeVar

import torch

from ..engines.host import tensors
from ..engines.host.native import MISSING
from ..records.record import Record
from ..records.steps import Steps, dtype_after
from . import recycling
from .record_batch import RecordBatch, Unfinished

T = TypeVar("T")

_VALUES_PER_THREAD = 1 << 22  # less than this to expand does not repay starting a thread


def _spread(work: Callable[[T], None], jobs: Sequence[T], threads: int) -> None:
    """The threads end with the call, which is what makes a later fork safe."""
    if min(threads, len(jobs)) < 2:
        for job in jobs:
            work(job)
        return
    in_inference_mode = torch.is_inference_mode_enabled()

    def work_in_thread(job: T) -> None:
        with torch.inference_mode(in_inference_mode):
            work(job)

    with ThreadPoolExecutor(threads, "torchvision_npu") as pool:
        list(pool.map(work_in_thread, jobs))


def _final_memory(shape: tuple[int, ...], dtype: torch.dtype, pinned: bool) -> torch.Tensor:
    if pinned:  # torch's pinned allocator recycles, and knows when an upload has finished
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)
    return recycling.empty(shape, dtype)


def _shared_memory(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    storage = torch.UntypedStorage._new_shared(math.prod(shape) * dtype.itemsize)
    return recycling.over(storage, shape, dtype)


@dataclass
class _Packed(Unfinished):
    """A quarter of the bytes of a float32 batch, and the steps that expand them."""

    pixels: torch.Tensor
    dtype: torch.dtype
    per_value: Steps
    erasures: list[Steps]

    def finish(self, pinned: bool = False) -> torch.Tensor:
        out = _final_memory(self.pixels.shape, self.dtype, pinned)
        threads = max(1, min(torch.get_num_threads(), out.numel() // _VALUES_PER_THREAD))
        parts = list(zip(self.pixels.chunk(threads), out.chunk(threads)))
        _spread(lambda part: tensors.expand(part[0], self.per_value, part[1]), parts, threads)
        for index, erasures in enumerate(self.erasures):
            if erasures:
                tensors.erase(out[index], erasures)
        return out

    def pin_memory(self) -> torch.Tensor:
        return self.finish(pinned=True)


def _pack(batch: RecordBatch) -> tuple[_Packed, list[Record]] | None:
    """Possible when every sample is uint8 until the same last steps."""
    records = [item for item in batch.items if isinstance(item, Record)]
    if MISSING or len(records) < len(batch.items):
        return None
    stages = [record.stages() for record in records]
    per_value = stages[0].per_value
    if not per_value or any(
        stage.per_value != per_value or dtype_after(stage.per_sample, torch.uint8) != torch.uint8
        for stage in stages
    ):
        return None
    pixels = _shared_memory((len(records), *batch.shape), torch.uint8)
    shortened = [record._replace(tensor_steps=stage.per_sample) for record, stage in zip(records, stages)]
    return _Packed(pixels, batch.dtype, per_value, [stage.erasures for stage in stages]), shortened


def _write_crops(crops: list[tuple[Record, torch.Tensor]]) -> None:
    for record, out in crops:
        tensors.write(record, out)


def run(batches: list[RecordBatch], in_worker: bool, pinned: bool) -> list[torch.Tensor | Unfinished]:
    """The batches of one multi-crop sample run together, so that only one image is decoded at a time."""
    results: list[torch.Tensor | Unfinished] = []
    crops_by_source: dict[int, list[tuple[Record, torch.Tensor]]] = {}
    for batch in batches:
        items: Sequence[Record | torch.Tensor] = batch.items
        shape = (len(items), *batch.shape)
        if in_worker and (packed := _pack(batch)):
            out, items = packed[0].pixels, packed[1]
            results.append(packed[0])
        else:
            out = (
                _shared_memory(shape, batch.dtype) if in_worker else _final_memory(shape, batch.dtype, pinned)
            )
            results.append(out)
        for item, place in zip(items, out):
            if isinstance(item, Record):
                crops_by_source.setdefault(id(item.source), []).append((item, place))
            else:
                place.copy_(item)
    _spread(_write_crops, list(crops_by_source.values()), 1 if in_worker else torch.get_num_threads())
    return results
