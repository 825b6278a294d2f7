"""Hooks around DataLoader's iterators. Its class, its workers and its start method stay as they are."""

from __future__ import annotations

import functools
import inspect
from typing import Any, Callable

import torch
from torch.utils.data import dataloader

from .. import settings
from ..deferred import fetch
from ..engines import selection
from ..loader import iterator, joining, late_batch, look_ahead
from ..loader.collate import Collator
from ..loader.device import run
from ..modes import is_compiling
from ..pool import blocks
from . import tensors
from .mechanics import (
    Group,
    Moved,
    Patch,
    PatchOrGroup,
    require_attributes,
    require_used,
    resolve,
    warn_of_moved,
)

_DATA = "torch.utils.data"
_BASE, _WITH_WORKERS = (f"{_DATA}.dataloader._{kind}DataLoaderIter" for kind in ("Base", "MultiProcessing"))


class _OnFirstUse(Patch):
    """For a patch that other code applies when its time comes. `path` only labels it in the docs."""

    def apply(self) -> None:
        pass

    def apply_to(self, owner: Any, name: str) -> None:
        if not self._undo and hasattr(owner, name):  # older releases lack some
            self._undo = self._replace_attribute(owner, name)


def _naming_faults(original: Any) -> Any:
    def synchronize(*args: Any, **kwargs: Any) -> Any:
        if not is_compiling():
            run.wait_for_all()
        return original(*args, **kwargs)

    return functools.update_wrapper(synchronize, original)


_SYNCHRONIZE = _OnFirstUse(
    "torch_npu.npu.synchronize",
    _naming_faults,
    "Once batches can go to an NPU, names the files behind a fault",
)


def _going_on_afterwards(original: Any) -> Any:
    def restart_device(device_id: int, *args: Any, **kwargs: Any) -> Any:
        result = original(device_id, *args, **kwargs)
        late_batch.after_restart(device_id)
        return result

    return functools.update_wrapper(restart_device, original)


# `restart_device` ends in this, even where a script has imported it by name before its first loader.
_RESTART = _OnFirstUse(
    "torch_npu._C._npu_restart_device",
    _going_on_afterwards,
    "Once batches can go to an NPU, has them built again after a restart",
)


def _preparing(original: Any) -> Any:
    def __init__(self: Any, loader: dataloader.DataLoader[Any], *args: Any, **kwargs: Any) -> None:
        original(self, loader, *args, **kwargs)
        if not settings.npu_was_used:
            return
        try:
            require_attributes(self, "_collate_fn", "_pin_memory", "_num_workers")
        except Moved as moved:
            return warn_of_moved([str(moved)])
        engine = selection.choice().device_engine if iterator.prepare(self, loader) else None
        if engine and engine.name == "dvpp":
            _SYNCHRONIZE.apply_to(getattr(torch, "npu"), "synchronize")  # noqa: B009
            _RESTART.apply_to(engine.runtime.extension, "_npu_restart_device")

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
                    collator.is_sent = False
                return collator.fetch(stock_fetch)
        if not settings.npu_was_used or fetch.current().is_idle:
            return stock_fetch()
        with fetch.Fetch():  # a loader inside a dataset, whose collation is not the outer one's
            return stock_fetch()

    return functools.update_wrapper(fetch_batch, original)


def _require_for_hooks() -> None:
    require_used(dataloader.DataLoader, "_iterator")
    require_used(resolve(_BASE), "_collate_fn", "_pin_memory", "_num_workers")


def _require_for_orders() -> None:
    require_used(resolve(_WITH_WORKERS), "_send_idx")


def _require_for_look_ahead() -> None:
    require_used(resolve(_WITH_WORKERS), "_task_info", "_rcvd_idx", "_send_idx", "_prefetch_factor")
    if "in_order" in inspect.signature(dataloader.DataLoader).parameters:  # from torch 2.6
        require_used(resolve(_WITH_WORKERS), "_in_order")


def _feature(module: Any, flag: str, *needs: str, require: Callable[[], None] = lambda: None) -> Group:
    """Patches nothing. It turns on what only its own private names serve."""

    def start() -> None:
        require()
        setattr(module, flag, True)

    return Group([], needs, start)


_JOINS = "Only while a worker collates large tensors, puts the result in the loader's pool"
_PURPOSE = "Lets a record run on until the batch is made"

PATCHES: list[PatchOrGroup] = [
    Group(
        [
            Patch(f"{_BASE}.__init__", _preparing, _PURPOSE),
            Patch(f"{_DATA}._utils.fetch._MapDatasetFetcher.fetch", _fetching, _PURPOSE),
            Patch(f"{_DATA}._utils.fetch._IterableDatasetFetcher.fetch", _fetching, _PURPOSE),
            _SYNCHRONIZE,
            _RESTART,
        ],
        needs=(
            _WITH_WORKERS,
            f"{_DATA}._utils.collate.collate",
            f"{_DATA}._utils.collate.default_collate_fn_map",
        ),
        start=_require_for_hooks,
    ),
    _feature(iterator, "can_send_orders", f"{_BASE}._next_index", require=_require_for_orders),
    _feature(
        look_ahead,
        "is_supported",
        f"{_WITH_WORKERS}._process_data",
        f"{_WITH_WORKERS}._next_data",
        f"{_WITH_WORKERS}._get_data",
        f"{_WITH_WORKERS}._try_get_data",
        require=_require_for_look_ahead,
    ),
    _feature(
        blocks,
        "is_supported",
        *(f"torch.UntypedStorage.{name}" for name in ("_cdata", "_new_shared", "_new_shared_fd_cpu")),
        *(f"torch.multiprocessing.reductions.{name}" for name in ("fd_id", "shared_cache")),
    ),
    _feature(joining, "is_supported", *tensors.NEEDS, "torch.jit._builtins._register_builtin"),
    *(
        _OnFirstUse(f"torch.{name}", lambda _: None, _JOINS)
        for name in ("stack", "cat", "concat", "UntypedStorage._new_shared")
    ),
]
