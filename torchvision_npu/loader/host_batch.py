"""Batches on the host: every sample is written straight into its place."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch.utils.data import get_worker_info

from .. import pool
from ..engines.host import samples
from ..engines.host.threads import available, spread
from ..pool import LARGE, Pool
from ..records.program import Program
from ..records.steps import Steps
from .record_batch import RecordBatch
from .sending import sends_descriptors

_VALUES_PER_THREAD = 1 << 22  # less than this to expand does not repay starting a thread


def empty(shape: tuple[int, ...], dtype: torch.dtype, is_pinned: bool) -> torch.Tensor:
    if is_pinned:  # torch's pinned allocator recycles, and knows when an upload has finished
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)
    return pool.empty(shape, pool.contiguous_strides(shape), dtype)


def empty_to_share(shape: tuple[int, ...], dtype: torch.dtype, sender: Pool | None) -> torch.Tensor:
    """In a block of the pool that is to send it, or else in shared memory of its own, as on stock."""
    size = math.prod(shape) * dtype.itemsize
    storage = sender.known_as_shared(size) if sender and size > LARGE and sends_descriptors() else None
    if storage is None:
        is_supported = pool.blocks.is_supported
        storage = (
            torch.UntypedStorage._new_shared(size)
            if is_supported
            else torch.UntypedStorage(size).share_memory_()
        )
    return pool.tensor_over(storage, shape, pool.contiguous_strides(shape), dtype)


def expand(pixels: torch.Tensor, per_value: Steps, out: torch.Tensor) -> None:
    """Runs steps that convert values on a whole batch, and leaves `pixels` as they are."""
    count = max(1, min(available(), out.numel() // _VALUES_PER_THREAD))
    parts = list(zip(pixels.chunk(count), out.chunk(count)))
    spread(lambda part: samples.expand(part[0], per_value, part[1]), parts, count)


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


def compute(batches: list[RecordBatch], is_pinned: bool, sender: Pool | None) -> list[torch.Tensor]:
    kinds = [((len(batch.items), *batch.shape), batch.dtype) for batch in batches]
    outs = [empty_to_share(*kind, sender) if get_worker_info() else empty(*kind, is_pinned) for kind in kinds]
    fill([(batch.items, out) for batch, out in zip(batches, outs)])
    return [
        out if batch.cls is torch.Tensor else out.as_subclass(batch.cls) for batch, out in zip(batches, outs)
    ]
