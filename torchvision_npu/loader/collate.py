"""The deferred batch: what `default_collate` makes of deferred tensors, and its way to the training loop.

    worker, or the training process           training process
    -------------------------------           ----------------
    samples --Collator--> Parcel of    ==>    pin_memory(), if asked for
              batches still to finish         deliver(): every batch becomes a plain tensor

For the host engine without workers, the Collator finishes the batches itself. For a device it never does.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, MutableMapping, MutableSequence, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Callable, NamedTuple

import torch
from torch.utils.data import default_collate
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from .. import report
from ..deferred.tensor import computed, fetch, pending
from . import device_pack, device_run, host_batch
from .record_batch import RecordBatch, Unfinished


@dataclass
class _Label:
    """Not a container, so that `pin_memory` passes over it."""

    has_unfinished: bool = False
    is_for_device: bool = False
    rows: list[report.Row] = field(default_factory=list)


class Parcel(NamedTuple):
    data: Any
    label: _Label


def _replace(data: Any, kind: type, replacement: Callable[[Any], Any]) -> Any:
    """Walks the containers that `default_collate` builds."""
    if isinstance(data, kind):
        return replacement(data)
    if isinstance(data, (str, bytes)) or not isinstance(data, (Mapping, Sequence)):
        return data
    items = data.items() if isinstance(data, Mapping) else enumerate(data)
    new = {key: _replace(value, kind, replacement) for key, value in items}
    if all(value is data[key] for key, value in new.items()):
        return data
    if isinstance(data, (MutableMapping, MutableSequence)):
        data = copy.copy(data)
        for key, value in new.items():
            data[key] = value
        return data
    build: Any = type(data)
    if isinstance(data, Mapping):
        return build(new)
    return build(*new.values()) if hasattr(data, "_fields") else build(list(new.values()))


@dataclass
class Collator:
    """Takes the place of an iterator's `collate_fn`. Only the default one is given deferred tensors."""

    collate_fn: Callable[[Any], Any]
    in_worker: bool
    pinned: bool
    destination: device_pack.Destination | None = None  # None keeps the batches on the host

    def _is_default(self) -> bool:
        """A user's entry in the map could put a record anywhere, out of `deliver`'s sight."""
        return self.collate_fn is default_collate and all(
            str(getattr(handler, "__module__", "")).partition(".")[0] in ("torch", "torchvision")
            for handler in default_collate_fn_map.values()
        )

    @contextmanager
    def fetching(self) -> Iterator[report.Profile | None]:
        """A worker cannot tell when the training process opens a profile, so it always keeps one."""
        outer = fetch.defers, fetch.token, fetch.device_index, fetch.is_for_device, fetch.will_be_pinned
        fetch.defers, fetch.token, fetch.device_index = self._is_default(), object(), None
        fetch.is_for_device, fetch.will_be_pinned = self.destination is not None, self.pinned
        try:
            with report.profile() if self.in_worker else nullcontext() as profile:
                yield profile
        finally:
            fetch.defers, fetch.token, fetch.device_index, fetch.is_for_device, fetch.will_be_pinned = outer

    def __call__(self, samples: Any) -> Parcel:
        if not self._is_default():
            return Parcel(self.collate_fn(samples), _Label())
        found: list[RecordBatch] = []

        def join(tensors: Sequence[Any], *, collate_fn_map: Any) -> Any:
            records = [pending(tensor) for tensor in tensors]
            if any(records) and _are_alike(tensors):
                items = [record or computed(tensor) for record, tensor in zip(records, tensors)]
                found.append(RecordBatch(items, tuple(tensors[0].shape), tensors[0].dtype))
                return found[-1]
            stock = default_collate_fn_map[torch.Tensor]
            return stock([computed(tensor) for tensor in tensors], collate_fn_map=collate_fn_map)

        data = collate(samples, collate_fn_map={**default_collate_fn_map, torch.Tensor: join})
        if not found:
            return Parcel(data, _Label())
        results = self._run(found)
        label = _Label(
            has_unfinished=any(isinstance(result, Unfinished) for result in results),
            is_for_device=isinstance(results[0], device_run.PendingBatch),
        )
        by_batch = dict(zip(map(id, found), results))
        return Parcel(_replace(data, RecordBatch, lambda batch: by_batch[id(batch)]), label)

    def _run(self, found: list[RecordBatch]) -> Sequence[torch.Tensor | Unfinished]:
        if self.destination and device_pack.can_pack(found):
            return device_run.pending_batches(
                device_pack.pack(found, self.destination, fetch.device_index, self.in_worker)
            )
        return host_batch.run(found, self.in_worker, self.pinned)


def _are_alike(tensors: Sequence[Any]) -> bool:
    """Otherwise stock collation promotes the dtypes, or raises its own error."""
    kinds = {
        (tensor._contents.shape, tensor._contents.dtype) if pending(tensor) else _kind_of(computed(tensor))
        for tensor in tensors
    }
    return len(kinds) == 1


def _kind_of(tensor: Any) -> object:
    is_plain = isinstance(tensor, torch.Tensor) and tensor.is_cpu and not tensor.requires_grad
    return (tuple(tensor.shape), tensor.dtype) if is_plain else None


def start(parcel: Parcel) -> None:
    def started(batch: Unfinished) -> Unfinished:
        batch.start()
        return batch

    _replace(parcel.data, Unfinished, started)


def deliver(parcel: Parcel) -> Any:
    report.add(parcel.label.rows)
    if not parcel.label.has_unfinished:
        return parcel.data
    return _replace(parcel.data, Unfinished, lambda batch: batch.finish())
