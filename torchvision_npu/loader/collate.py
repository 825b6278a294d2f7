"""Fetches a batch's samples, and joins the deferred ones with torch's own collation."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, Callable

import torch
from torch.utils import data as torch_data

from .. import report
from ..deferred import fetch, tensor
from . import device_pack, device_run, host_batch
from .containers import map_leaves
from .device_batch import DeviceBatch, Placeholder, Uploads, numbers_of
from .place import Destination
from .record_batch import RecordBatch
from .stacking import Collation

_OWN_COLLATE = (
    "the loader has its own collate_fn, which is given CPU tensors. Only the default one can use the device"
)
_UNBATCHED = "the loader does not batch, since its batch_size is None"
_NOT_DEFERRED = (
    "the images were already finished on the CPU, as they are if gray, "
    "after decode_image, or once the script's own code has read them"
)


class _WorkerResult:
    """It unpickles as the data alone, so the training process's iterator never sees it."""

    def __init__(self, data: Any, rows: list[report.Row], messages: set[str]) -> None:
        self.arguments = data, rows, messages

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, self.arguments


def _received(data: Any, rows: list[report.Row], messages: set[str]) -> Any:
    report.add_from_worker(rows)
    fetch.warn_once(messages)
    return data


@dataclass
class Collator:
    """Takes the place of an iterator's `collate_fn`. Only the default one is given deferred tensors."""

    collate_fn: Callable[[Any], Any]
    pinned: bool
    is_sent: bool  # a worker loop that we know pickles each result, untouched, for the training process
    destination: Destination | None = None  # None keeps the batches on the host
    why_on_cpu: str = ""  # if there is a device, and yet no destination
    is_kept_on_cpu: bool = False  # at the user's request
    pin: Callable[[Any], Any] | None = None  # taken over from an iterator, which would pin device tensors
    _has_user_containers: bool = False
    _training_process: int = field(default_factory=os.getpid)

    def is_default(self) -> bool:
        """A user's entry in the map could put a record anywhere."""
        collate = torch_data._utils.collate
        if getattr(self.collate_fn, "__globals__", None) is not vars(collate):  # scripts replace it
            return False
        return self.collate_fn is torch_data.default_collate and all(
            str(getattr(handler, "__module__", "")).partition(".")[0] in ("torch", "torchvision")
            for handler in collate.default_collate_fn_map.values()
        )

    @property
    def _in_worker(self) -> bool:
        return os.getpid() != self._training_process

    @torch.compiler.disable
    def fetch(self, stock_fetch: Callable[[], Any]) -> Any:
        """A worker cannot tell when the training process opens a profile, so it always keeps one."""
        defers, is_sent = self.is_default(), self.is_sent and self._in_worker
        batch = fetch.Fetch(
            defers_tensors=defers,
            settles_at_once=self._has_user_containers,
            is_for_device=defers and self.destination is not None,
            stays_on_cpu=self.pinned or self.is_kept_on_cpu,
            threads=host_batch.threads(),
        )
        with report.profile() if is_sent else nullcontext() as profile, batch:
            data = stock_fetch()
        if profile:
            return _WorkerResult(data, profile.rows, batch.warnings)
        fetch.warn_once(batch.warnings)
        return data

    def __call__(self, samples: Any) -> Any:
        if fetch.current().defers_tensors and self.is_default():
            data = self._collate(samples)
        else:
            self._note_on_cpu(_UNBATCHED if self.collate_fn is torch_data.default_convert else _OWN_COLLATE)
            data = self.collate_fn(samples)
        if self.pin:
            data = self.pin(data)
        return data.finish() if isinstance(data, DeviceBatch) and not self._in_worker else data

    def _note_on_cpu(self, reason: str) -> None:
        if self.destination or self.why_on_cpu:
            report.note("batch", "host", reason=self.why_on_cpu or reason)

    def _compute(self, batches: list[RecordBatch]) -> list[torch.Tensor]:
        in_worker = torch_data.get_worker_info() is not None
        return host_batch.compute(batches, self.pinned and not in_worker, shared=in_worker)

    def _collate(self, samples: Any) -> Any:
        if not (self.destination or tensor.any_exist()):
            self._note_on_cpu(_NOT_DEFERRED)
            return self.collate_fn(samples)
        collation = Collation(self._compute)
        data = collation.run(samples)
        self._has_user_containers |= bool(collation.finished)
        waiting, device_index = collation.waiting, fetch.current().device_index
        results: Sequence[Any]
        if self.destination and collation.batches and device_pack.can_pack(collation.batches):
            packed = waiting and device_pack.pack(waiting, self.destination, device_index, self._in_worker)
            pending_batches = device_run.pending_batches(packed) if packed else []
            data = _with(
                data, waiting, [Placeholder(new, old.cls) for old, new in zip(waiting, pending_batches)]
            )
            return DeviceBatch(data, Uploads(numbers_of(collation.finished, data), device_index))
        self._note_on_cpu("it is float64, which an NPU lacks" if collation.batches else _NOT_DEFERRED)
        if self.is_sent and self._in_worker:
            results = host_batch.compute_to_send(waiting, self.pinned)
        else:
            results = self._compute(waiting)
        return _with(data, waiting, results)


def _with(data: Any, batches: list[RecordBatch], results: Sequence[Any]) -> Any:
    by_batch = dict(zip(map(id, batches), results))
    return map_leaves(data, lambda leaf: by_batch.get(id(leaf), leaf)) if batches else data
