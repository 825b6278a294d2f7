"""Hooks around DataLoader's iterators. Its class, its workers and its start method stay as they are."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import torch
from torch.utils.data import dataloader

from .. import settings
from ..deferred import fetch
from ..engines import DeviceEngine, selection
from ..loader import device_run, iterator, script_streams
from ..loader.collate import Collator
from .mechanics import (
    Group,
    Moved,
    Patch,
    is_compiling,
    require_attributes,
    require_used,
    resolve,
    warn_of_moved,
)

_DATA = "torch.utils.data"
_BASE, _WITH_WORKERS = (f"{_DATA}.dataloader._{kind}DataLoaderIter" for kind in ("Base", "MultiProcessing"))


class _OnFirstUse(Patch):
    """For a target that exists only once torch_npu has been imported. `path` only labels it in the docs."""

    def apply(self) -> None:
        pass

    def apply_to(self, owner: Any, name: str) -> None:
        if not self._undo and hasattr(owner, name):  # older releases lack some
            self._undo = self._replace_attribute(owner, name)


def _naming_faults(original: Any) -> Any:
    def synchronize(*args: Any, **kwargs: Any) -> Any:
        if not is_compiling():
            device_run.wait_for_all()
        return original(*args, **kwargs)

    return functools.update_wrapper(synchronize, original)


def _noting_stream(original: Any) -> Any:
    original = original or torch.Stream.__enter__  # it is inherited

    def set_stream(stream: Any) -> Any:
        result = original(stream)
        if not is_compiling():
            script_streams.note_current(stream)
        return result

    return functools.update_wrapper(set_stream, original)


def _noting_exit(original: Any) -> Any:
    original = original or torch.Stream.__exit__

    def __exit__(stream: Any, *error: Any) -> Any:
        result = original(stream, *error)
        if not is_compiling():
            script_streams.note_left(stream)
        return result

    return functools.update_wrapper(__exit__, original)


_FOR_PREFETCHERS = "Once batches go to a device, makes them safe to read on that stream"
_SYNCHRONIZE = _OnFirstUse(
    "torch_npu.npu.synchronize", _naming_faults, "Once batches go to an NPU, names the files behind a fault"
)
_SET_STREAM = _OnFirstUse("torch_npu.npu.set_stream", _noting_stream, _FOR_PREFETCHERS)
_SET_ANY_STREAM = _OnFirstUse("torch.accelerator.set_stream", _noting_stream, _FOR_PREFETCHERS)
_ENTER_STREAM = _OnFirstUse(
    "torch_npu.npu.Stream.__enter__", _noting_stream, _FOR_PREFETCHERS, is_addition=True
)
_EXIT_STREAM = _OnFirstUse("torch_npu.npu.Stream.__exit__", _noting_exit, _FOR_PREFETCHERS, is_addition=True)


def _watch_device(engine: DeviceEngine) -> None:
    module = getattr(torch, engine.device_type)
    if engine.name == "dvpp":
        _SYNCHRONIZE.apply_to(module, "synchronize")
    _SET_STREAM.apply_to(module, "set_stream")
    _SET_ANY_STREAM.apply_to(getattr(torch, "accelerator", None), "set_stream")
    _ENTER_STREAM.apply_to(module.Stream, "__enter__")
    _EXIT_STREAM.apply_to(module.Stream, "__exit__")


def _preparing(original: Any) -> Any:
    def __init__(self: Any, loader: dataloader.DataLoader[Any], *args: Any, **kwargs: Any) -> None:
        original(self, loader, *args, **kwargs)
        if not settings.npu_was_used:
            return
        try:
            require_attributes(self, "_collate_fn", "_pin_memory", "_pin_memory_device", "_num_workers")
        except Moved as moved:
            return warn_of_moved([str(moved)])
        destination = iterator.prepare(self, self._num_workers > 0).destination
        if destination and (engine := selection.engine_for_loading()):
            _watch_device(engine)

    return functools.update_wrapper(__init__, original)


def _fetching(original: Any) -> Any:
    file = getattr(getattr(original, "__code__", None), "co_filename", None)
    is_torchs = file == torch.utils.data._utils.fetch.__file__

    def fetch_batch(self: Any, *args: Any, **kwargs: Any) -> Any:
        stock_fetch = functools.partial(original, self, *args, **kwargs)
        for collator in vars(self).values():
            if isinstance(collator, Collator):
                is_wrapped = not is_torchs or getattr(self.fetch, "__func__", None) is not fetch_batch
                if is_wrapped and torch.utils.data.get_worker_info():
                    # Other code sees the result before it is sent, so it has to be finished here.
                    collator.is_sent, collator.destination = False, None
                return collator.fetch(stock_fetch)
        if not settings.npu_was_used or not fetch.current().defers_tensors:
            return stock_fetch()
        with fetch.Fetch():  # a loader inside a dataset, whose collation is not the outer one's
            return stock_fetch()

    return functools.update_wrapper(fetch_batch, original)


def _require_iterator_state() -> None:
    require_used(dataloader.DataLoader, "_iterator")
    base, with_workers = resolve(_BASE), resolve(_WITH_WORKERS)
    require_used(base, "_collate_fn", "_pin_memory", "_pin_memory_device", "_num_workers")
    require_used(with_workers, "_task_info", "_rcvd_idx", "_send_idx", "_prefetch_factor")
    if "in_order" in inspect.signature(dataloader.DataLoader).parameters:  # from torch 2.6
        require_used(with_workers, "_in_order")


_PURPOSE = "Lets a record run on until the batch is made"

HOOKS = Group(
    [
        Patch(f"{_BASE}.__init__", _preparing, _PURPOSE),
        Patch(f"{_DATA}._utils.fetch._MapDatasetFetcher.fetch", _fetching, _PURPOSE),
        Patch(f"{_DATA}._utils.fetch._IterableDatasetFetcher.fetch", _fetching, _PURPOSE),
        _SYNCHRONIZE,
        _SET_STREAM,
        _SET_ANY_STREAM,
        _ENTER_STREAM,
        _EXIT_STREAM,
    ],
    needs=(
        f"{_WITH_WORKERS}._process_data",
        f"{_WITH_WORKERS}._next_data",
        f"{_DATA}._utils.collate.collate",
        f"{_DATA}._utils.collate.default_collate_fn_map",
        f"{_DATA}._utils.pin_memory.pin_memory",
    ),
    start=_require_iterator_state,
)
