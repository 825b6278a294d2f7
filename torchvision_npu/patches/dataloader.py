"""Hooks around DataLoader's iterators. Its class, its workers and its start method stay as they are."""

from __future__ import annotations

import functools
from typing import Any

from torch.utils.data import _utils, dataloader

from .. import settings
from ..deferred.batch import Collator, Parcel, deliver
from ..engines.host import native, selfcheck

_OURS = "_delivers_parcels"


def _hooks_are_complete(iterator: Any) -> bool:
    """A subclass with its own `__next__` might hand a parcel to the training loop."""
    fetchers = _utils.fetch._MapDatasetFetcher, _utils.fetch._IterableDatasetFetcher
    return all(hasattr(hook, _OURS) for hook in (type(iterator).__next__, *(cls.fetch for cls in fetchers)))


def _marked(replacement: Any, original: Any) -> Any:
    setattr(functools.update_wrapper(replacement, original), _OURS, True)
    return replacement


def installing_collator(original: Any) -> Any:
    def __init__(self: Any, loader: dataloader.DataLoader[Any]) -> None:
        original(self, loader)
        if settings.npu_was_used and _hooks_are_complete(self):
            if not native.MISSING:
                selfcheck.withdrawn()  # once here, not in every forked worker of every epoch
            self._collate_fn = Collator(self._collate_fn, self._num_workers > 0, bool(self._pin_memory))

    return functools.update_wrapper(__init__, original)


def deferring(original: Any) -> Any:
    def fetch(self: Any, possibly_batched_index: Any) -> Any:
        if not isinstance(self.collate_fn, Collator):
            return original(self, possibly_batched_index)
        with self.collate_fn.fetching() as profile:
            parcel = original(self, possibly_batched_index)
        if profile:
            parcel.label.rows = profile.rows
        return parcel

    return _marked(fetch, original)


def delivering(original: Any) -> Any:
    def __next__(self: Any) -> Any:
        data = original(self)
        return deliver(data) if isinstance(data, Parcel) else data

    return _marked(__next__, original)
