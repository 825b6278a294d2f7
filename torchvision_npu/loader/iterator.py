"""Fits one DataLoader iterator with a collator and, with a device engine, for late batches.

All of it lives on the iterator itself, so an epoch that has begun ends as it began, even after `unpatch()`.
"""

from __future__ import annotations

import weakref
from collections import deque
from typing import Any, TypeVar

import torch
from torch.utils.data import IterableDataset, dataloader

from ..deferred import fetch
from ..engines import selection
from ..engines.host import selfcheck
from ..native import MISSING
from ..pool import Pool
from . import look_ahead
from .collate import Call, Collator, receive_indices
from .usage import Usage

can_send_orders = False  # whether torch's iterator has what `_Ordering` needs
_usages: dict[int, Usage] = {}  # by the id of their loader
_pools: dict[int, Pool] = {}

Loader = TypeVar("Loader", bound=dataloader.DataLoader)


class _KeptOnCpu:
    """Marks a loader's `collate_fn`, which Accelerate and Lightning pass on when they rebuild the loader."""

    def __init__(self, collate_fn: Any) -> None:
        self.collate_fn = collate_fn

    def __call__(self, samples: Any) -> Any:
        return self.collate_fn(samples)


def keep_on_cpu(loader: Loader) -> Loader:
    """Returns the same DataLoader. From its next epoch on, the host engine makes its batches."""
    if not isinstance(loader, dataloader.DataLoader):
        raise TypeError(
            f"keep_on_cpu takes a DataLoader, not {type(loader).__name__}; call it before wrapping the loader"
        )
    inner = vars(loader).get("base_dataloader", loader)  # Accelerate's loaders wrap the one that runs
    if not isinstance(inner.collate_fn, _KeptOnCpu):
        inner.collate_fn = _KeptOnCpu(inner.collate_fn)
        if inner.persistent_workers:  # they have been told of the device
            inner._iterator = None
    return loader


def _pool_of(loader: Any) -> Pool:
    if id(loader) not in _pools:
        weakref.finalize(loader, _pools.pop, id(loader)).atexit = False
        _pools[id(loader)] = Pool(loader.prefetch_factor or 0)
    return _pools[id(loader)]


def _usage_of(loader: Any) -> Usage:
    """For a new epoch."""
    earlier = _usages.get(id(loader))
    if earlier is None:
        weakref.finalize(loader, _usages.pop, id(loader)).atexit = False
    if earlier is None or (earlier.is_one_way and earlier.reads_on_cpu):
        _usages[id(loader)] = Usage(
            _pool_of(loader), isinstance(loader.dataset, IterableDataset) and loader.num_workers > 1
        )
    return _usages[id(loader)]


class _Ordering:
    """Takes the place of `_next_index`, and sends an order along with each batch's indices."""

    def __init__(self, iterator: Any, loader: Any) -> None:
        self._iterator = weakref.ref(iterator)  # a cycle would keep an abandoned iterator's workers alive
        self._workers = loader.num_workers
        self._in_flight: deque[int] = deque(maxlen=loader.num_workers * loader.prefetch_factor)
        self._loader, self._usage = weakref.ref(loader), _usage_of(loader)

    def __call__(self) -> Call:
        iterator: Any = self._iterator()
        indices = type(iterator)._next_index(iterator)
        if not iterator._send_idx and (loader := self._loader()) is not None:  # a new epoch
            self._usage = _usage_of(loader)
            self._in_flight.clear()
            look_ahead.start_epoch(iterator)
        self._usage.in_flight[self] = self._in_flight
        if order := self._usage.order(self._workers, self._in_flight.maxlen or 0):
            self._in_flight.append(order.number)
        return Call(receive_indices, indices, order)


def _why_on_cpu(collator: Collator, is_kept: bool, has_workers: bool) -> str:
    if MISSING:
        return MISSING
    if is_kept:
        return "keep_on_cpu was called on the loader"
    if not fetch.current().is_idle:
        return "the loader is inside another, which needs CPU tensors"
    if has_workers and not (collator.is_sent and can_send_orders):
        return "the loader's workers are not torch's or torchdata's, or its internals have moved"
    return ""


@torch.compiler.disable
def prepare(iterator: Any, loader: Any) -> bool:
    """Call before the iterator starts its workers. Returns whether its batches may be late."""
    is_kept, has_workers = isinstance(iterator._collate_fn, _KeptOnCpu), iterator._num_workers > 0
    collate_fn = iterator._collate_fn.collate_fn if is_kept else iterator._collate_fn
    has_torch_workers = isinstance(iterator, dataloader._MultiProcessingDataLoaderIter)
    is_sent = has_torch_workers or (has_workers and any(map(_is_torchdatas, type(iterator).__mro__)))
    iterator._collate_fn = collator = Collator(
        collate_fn, bool(iterator._pin_memory), is_sent, _pool_of(loader)
    )
    selfcheck.withdrawn()  # once, and not in every forked worker of every epoch
    if not selection.engine_for_loading():
        collator.why_on_cpu = selection.why_no_engine_for_loading()
        return False
    collator.why_on_cpu = _why_on_cpu(collator, is_kept, has_workers)
    if collator.why_on_cpu:
        return False
    if not has_workers:
        collator.next_order = _usage_of(loader).order
        return True
    iterator._next_index = _Ordering(iterator, loader)
    if has_torch_workers and look_ahead.is_supported:
        iterator._process_data = look_ahead.LookAhead(iterator)
    return True


def _is_torchdatas(cls: type) -> bool:
    return cls.__module__.startswith("torchdata.stateful_dataloader")
