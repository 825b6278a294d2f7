"""Fits one DataLoader iterator with a collator and, for batches from workers to a device, their delivery.

Both live on the iterator itself, so an epoch that has begun ends as it began, even after `unpatch()`.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any, TypeVar

import torch
from torch.utils.data import dataloader

from ..deferred import fetch
from ..engines import host, selection
from . import recycling
from .collate import Collator
from .device_batch import DeviceBatch
from .place import Destination

Loader = TypeVar("Loader", bound=dataloader.DataLoader)


class _KeptOnCpu:
    """Marks a loader's `collate_fn`, which Accelerate and Lightning pass on when they rebuild the loader."""

    def __init__(self, collate_fn: Any) -> None:
        self.collate_fn = collate_fn

    def __call__(self, samples: Any) -> Any:
        return self.collate_fn(samples)


def keep_on_cpu(loader: Loader) -> Loader:
    """Returns the same DataLoader. From its next epoch on, its batches stay on the CPU."""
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


def _why_on_cpu(iterator: Any, is_kept: bool, has_workers: bool) -> str:
    has_torch_workers = isinstance(iterator, dataloader._MultiProcessingDataLoaderIter)
    if is_kept:
        return "keep_on_cpu was called on the loader"
    if fetch.current().stays_on_cpu:
        return "the loader is inside another, which needs CPU tensors"
    if (
        type(iterator).__next__ is not dataloader._BaseDataLoaderIter.__next__
        or has_workers > has_torch_workers
    ):
        return "the loader has an iterator of its own, which may count on CPU batches"
    return ""


@torch.compiler.disable
def prepare(iterator: Any, has_workers: bool) -> Collator:
    """Call before the iterator starts its workers, so that none of them has to look for a device."""
    engine, is_kept = selection.engine_for_loading(), isinstance(iterator._collate_fn, _KeptOnCpu)
    collate_fn = iterator._collate_fn.collate_fn if is_kept else iterator._collate_fn
    has_torch_workers = isinstance(iterator, dataloader._MultiProcessingDataLoaderIter)
    is_sent = has_torch_workers or (has_workers and any(map(_is_torchdatas, type(iterator).__mro__)))
    collator = Collator(collate_fn, bool(iterator._pin_memory), is_sent, is_kept_on_cpu=is_kept)
    host.engine.prepare()
    if engine is None:
        collator.why_on_cpu = selection.why_no_engine_for_loading()
    elif reason := _why_on_cpu(iterator, is_kept, has_workers):
        collator.why_on_cpu = reason
    else:
        collator.destination = Destination.of(engine, iterator._num_workers)
        if engine.runtime.is_initialized():
            selection.training_device(engine)  # remembers it, for a thread that goes on with this iterator
        if has_workers:
            iterator._process_data = _Delivery(iterator)
        elif collator.pinned and collator.is_default():
            pin_memory = torch.utils.data._utils.pin_memory.pin_memory
            collator.pin = functools.partial(pin_memory, device=iterator._pin_memory_device)
            iterator._pin_memory = False
    if has_workers:
        weakref.finalize(iterator, recycling.forget_shared).atexit = False
    iterator._collate_fn = collator
    return collator


def _is_torchdatas(cls: type) -> bool:
    return cls.__module__.startswith("torchdata.stateful_dataloader")


class _Delivery:
    """Takes the place of `_process_data`, the last that torch does to a worker's result, in order."""

    def __init__(self, iterator: Any) -> None:
        self._iterator = weakref.ref(iterator)  # a cycle would keep an abandoned iterator's workers alive
        self._peeked: list[tuple[Any, ...]] | None = None

    @torch.compiler.disable
    def __call__(self, data: Any, *worker: Any) -> Any:
        if self._peeked is not None:
            return self._peeked.append((data, *worker))
        iterator: Any = self._iterator()
        data = type(iterator)._process_data(iterator, data, *worker)
        if not isinstance(data, DeviceBatch):
            return data
        batch = data.finish()
        if _may_look_ahead(iterator):
            self._start_next(iterator)
        return batch

    def _start_next(self, iterator: Any) -> None:
        """Waits for the next result and puts it back, so the device builds it while the model runs.

        torch has not processed it. So a worker's error and the sampler's next draw keep their order.
        """
        peeked = self._peeked = []
        try:
            iterator._next_data()
            data, *worker = peeked.pop()
            index = iterator._rcvd_idx = min(iterator._task_info, default=iterator._send_idx) - 1
            iterator._task_info[index] = worker[0] if worker else 0, data
        except StopIteration:
            pass  # the iterator will say so again
        except Exception as error:  # a dead worker, which torch reports only once
            _raise_at_next_batch(vars(iterator), error.with_traceback(None))
        else:
            if isinstance(data, DeviceBatch):
                data.start()  # its error is raised now, since the training step's work would be dropped
        finally:
            self._peeked = None


def _raise_at_next_batch(state: dict[str, Any], error: Exception) -> None:
    def _next_data() -> None:
        del state["_next_data"]
        raise error

    state["_next_data"] = _next_data


def _may_look_ahead(iterator: Any) -> bool:
    """Code that wraps `_next_data` would see it called twice for a batch."""
    code = getattr(iterator._next_data, "__code__", None)
    return (
        getattr(code, "co_filename", None) == dataloader.DataLoader.__iter__.__code__.co_filename
        and getattr(iterator, "_in_order", True)
        and iterator._prefetch_factor * iterator._num_workers > 1  # or the one worker would idle
    )
