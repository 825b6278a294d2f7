"""Hooks around DataLoader's iterators. Its class, its workers and its start method stay as they are."""

from __future__ import annotations

import functools
import inspect
from typing import Any

from torch.utils.data import dataloader

from .. import settings
from ..deferred import fetch
from ..loader import device_run, iterator
from ..loader.collate import Collator
from .mechanics import Group, Moved, Patch, require_attributes, warn_of_moved

_DATA = "torch.utils.data"
_BASE, _WITH_WORKERS = (f"{_DATA}.dataloader._{kind}DataLoaderIter" for kind in ("Base", "MultiProcessing"))


class _OnFirstUse(Patch):
    """For a target that exists only once torch_npu has been imported. `path` only labels it in the docs."""

    def apply(self) -> None:
        pass

    def apply_to(self, owner: Any, name: str) -> None:
        self._undo = self._undo or self._replace_attribute(owner, name)


def _settling(original: Any) -> Any:
    def synchronize(*args: Any, **kwargs: Any) -> Any:
        device_run.settle_all()
        return original(*args, **kwargs)

    return functools.update_wrapper(synchronize, original)


SYNCHRONIZE = _OnFirstUse(
    "torch_npu.npu.synchronize",
    _settling,
    "Once a batch is built on an NPU, keeps a batch's fault for that batch",
)


def _preparing(original: Any) -> Any:
    def __init__(self: Any, loader: dataloader.DataLoader[Any], *args: Any, **kwargs: Any) -> None:
        original(self, loader, *args, **kwargs)
        if not settings.npu_was_used:
            return
        try:
            require_attributes(self, "_collate_fn", "_pin_memory", "_pin_memory_device", "_num_workers")
        except Moved as moved:
            return warn_of_moved([str(moved)])
        engine = iterator.device_engine()
        if iterator.prepare(self, self._num_workers > 0).destination and engine and engine.name == "dvpp":
            SYNCHRONIZE.apply_to(*engine.runtime.DEVICE_WAIT)

    return functools.update_wrapper(__init__, original)


def _fetching(original: Any) -> Any:
    def fetch_batch(self: Any, *args: Any, **kwargs: Any) -> Any:
        stock_fetch = functools.partial(original, self, *args, **kwargs)
        for collator in vars(self).values():
            if isinstance(collator, Collator):
                return collator.fetch(stock_fetch)
        if not settings.npu_was_used or not fetch.current().defers_tensors:
            return stock_fetch()
        with fetch.Fetch():  # a loader inside a dataset, whose collation is not the outer one's
            return stock_fetch()

    return functools.update_wrapper(fetch_batch, original)


def _require_look_ahead_state() -> None:
    """These are set only after our hook has run, so they are looked for in the code that uses them."""
    cls = dataloader._MultiProcessingDataLoaderIter
    methods = map(inspect.unwrap, filter(inspect.isfunction, vars(cls).values()))
    used = {name for method in methods for name in method.__code__.co_names}
    for name in "_task_info", "_rcvd_idx", "_send_idx", "_prefetch_factor":
        if name not in used:
            raise Moved(f"{cls.__name__}.{name}")


_PURPOSE = "Lets a record run on until the batch is made"

HOOKS = Group(
    [
        Patch(f"{_BASE}.__init__", _preparing, _PURPOSE),
        Patch(f"{_DATA}._utils.fetch._MapDatasetFetcher.fetch", _fetching, _PURPOSE),
        Patch(f"{_DATA}._utils.fetch._IterableDatasetFetcher.fetch", _fetching, _PURPOSE),
        SYNCHRONIZE,
    ],
    needs=(
        f"{_WITH_WORKERS}._process_data",
        f"{_WITH_WORKERS}._next_data",
        f"{_DATA}._utils.collate.collate",
        f"{_DATA}._utils.collate.default_collate_fn_map",
        f"{_DATA}._utils.pin_memory.pin_memory",
    ),
    start=_require_look_ahead_state,
)
