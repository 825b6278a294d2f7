"""Fetches a batch's samples, and joins the deferred ones with torch's own collation."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import lru_cache
from time import perf_counter
from typing import Any, Callable

import torch
from torch.utils import data as torch_data

from .. import report
from ..deferred import fetch, policy, tensor
from ..pool import Pool
from . import host_batch, joining, sending
from .containers import map_leaves
from .device import pack
from .heap import Heap
from .late_batch import LateFields, late_batch
from .record_batch import RecordBatch
from .stacking import Collation
from .usage import Order

_OWN_COLLATE = (
    "the loader has its own collate_fn, which is given CPU tensors. Only the default one can use the device"
)
_UNBATCHED = "the loader does not batch, since its batch_size is None"
_NOT_DEFERRED = (
    "the images were already finished on the CPU, as they are if gray, "
    "after decode_image, or once the script's own code has read them"
)
_OWN_CONTAINER = "the samples are in a container with methods of its own, which are given finished tensors"

_received_order: Order | None = None  # in a worker: for the indices that it has just taken from its queue


class Call:
    """It unpickles as the call's result, so that the other process never sees it."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.function, self.arguments = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


def receive_indices(indices: Any, order: Order | None) -> Any:
    global _received_order
    _received_order = order
    return indices


@lru_cache(maxsize=4)
def _are_stocks(*handlers: Any) -> bool:
    return all(
        str(getattr(it, "__module__", "")).partition(".")[0] in ("torch", "torchvision") for it in handlers
    )


@dataclass
class Collator:
    """Takes the place of an iterator's `collate_fn`. Only the default one is given deferred tensors."""

    collate_fn: Callable[[Any], Any]
    pinned: bool
    is_sent: bool  # a worker loop that we know pickles each result, untouched, for the training process
    pool: Pool
    why_on_cpu: str = ""  # if there is a device, and yet the host finishes the batches
    next_order: Callable[[], Order | None] | None = None  # without workers
    _order: Order | None = None  # None makes ordinary tensors
    _has_user_containers: bool = False
    _heap: Heap | None = None  # of a worker that has handled large tensors
    _training_process: int = field(default_factory=os.getpid)

    def is_default(self) -> bool:
        """A user's entry in the map could put a record anywhere."""
        collate = torch_data._utils.collate
        if getattr(self.collate_fn, "__globals__", None) is not vars(collate):  # scripts replace it
            return False
        handlers = tuple(collate.default_collate_fn_map.values())
        return self.collate_fn is torch_data.default_collate and _are_stocks(*handlers)

    @property
    def _sends(self) -> bool:
        return self.is_sent and os.getpid() != self._training_process

    @property
    def _sender(self) -> Pool | None:
        return self.pool if self._sends else None

    @torch.compiler.disable
    def fetch(self, stock_fetch: Callable[[], Any]) -> Any:
        """A worker cannot tell when the training process opens a profile, so it always keeps one."""
        is_default = self.is_default()
        is_own = tensor.can_become_ordinary and self.collate_fn is not torch_data.default_convert
        self._order = order = (
            self.next_order() if self.next_order else _received_order if self._sends else None
        )
        batch = fetch.Fetch(
            defers_tensors=is_default or is_own,
            joins_fields_apart=self._has_user_containers,
            is_for_device=is_default and order is not None and not order.destination.why_host,
            room_for_files=order.destination.share if order else 0,
            threads=host_batch.threads(),
        )
        self.pool.start_batch()
        with report.profile() if self._sends else nullcontext() as profile, batch, self.pool:
            started, others_started = perf_counter(), report.others_clock()
            data = stock_fetch()
            policy.let_go_of_files(batch)
            in_dataset = report.others_clock() - others_started - batch.seconds_collating
            report.note_batch(perf_counter() - started, in_dataset, batch.seconds_in_collate_fn)
        if self.pool.has_seen_large and os.getpid() != self._training_process:
            self._tend_heap()
        if profile:
            return sending.Result(data, self.pool, profile, batch.warnings)
        fetch.warn_once(batch.warnings)
        return data

    def _tend_heap(self) -> None:
        if self._heap:
            self._heap.after_batch()
        elif torch_data.get_worker_info():
            self._heap = Heap()
            self.pool.on_idle = self._heap.trim

    def __call__(self, samples: Any) -> Any:
        batch, started = fetch.current(), report.others_clock()
        is_ours = batch.defers_tensors and self.is_default()
        if not is_ours:
            self._note_on_cpu(_UNBATCHED if self.collate_fn is torch_data.default_convert else _OWN_COLLATE)
            batch.defers_tensors = False
            policy.before_own_collate()
        with joining.into(self.pool) if self._sends and self.pool.has_seen_large else nullcontext():
            data = self._collate(samples) if is_ours else self._call_collate_fn(samples)
        batch.seconds_collating += report.others_clock() - started
        return data

    def _call_collate_fn(self, samples: Any) -> Any:
        started = report.others_clock()
        data = self.collate_fn(samples)
        fetch.current().seconds_in_collate_fn += report.others_clock() - started
        return data

    def _note_on_cpu(self, reason: str) -> None:
        if self._order or self.why_on_cpu:
            report.note("batch", "host", reason=self.why_on_cpu or reason)

    def _compute(self, batches: list[RecordBatch]) -> list[torch.Tensor]:
        return host_batch.compute(batches, self.pinned, self._sender)

    def _make_late(self, batches: list[RecordBatch], order: Order) -> list[Any]:
        packed = pack.pack(batches, order.destination, fetch.current().device_index, self._sender)
        if self._sends:
            sent = Call(LateFields, packed, order, True)
            return [Call(late_batch, sent, field) for field in range(len(batches))]
        fields = LateFields(packed, order, False)
        return [late_batch(fields, field) for field in range(len(batches))]

    def _collate(self, samples: Any) -> Any:
        if not tensor.existing:
            self._note_on_cpu(_NOT_DEFERRED)
            return self._call_collate_fn(samples)
        collation = Collation(self._compute)
        data = collation.run(samples)
        self._has_user_containers |= collation.has_user_containers
        waiting = collation.waiting
        if self._order and waiting and pack.can_pack(waiting):
            return _with(data, waiting, self._make_late(waiting, self._order))
        finished = _OWN_CONTAINER if collation.has_user_containers else _NOT_DEFERRED
        self._note_on_cpu("it is float64, which an NPU lacks" if waiting else finished)
        return _with(data, waiting, self._compute(waiting))


def _with(data: Any, batches: list[RecordBatch], results: Sequence[Any]) -> Any:
    by_batch = dict(zip(map(id, batches), results))
    return map_leaves(data, lambda leaf: by_batch.get(id(leaf), leaf)) if batches else data
