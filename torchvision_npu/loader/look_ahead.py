"""Starts the next late batch on the device before the loop receives this one."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch.utils.data import dataloader

from .containers import map_leaves
from .late_batch import LateFields, late_fields_of

is_supported = False  # whether torch's iterator keeps the state that this file reads
# In seconds. The next result may depend on the training step that has yet to get this one.
_PATIENCE, _GLANCE = 2.0, 1e-3


class _NotYet(Exception):
    pass


def _late_fields_in(data: Any) -> LateFields | None:
    found: list[LateFields | None] = []
    map_leaves(data, lambda leaf: found.append(late_fields_of(leaf)) or leaf)  # type: ignore[func-returns-value]
    return next(filter(None, found), None)


class LookAhead:
    """Takes the place of `_process_data`, the last that torch does to a worker's result, in order."""

    def __init__(self, iterator: Any) -> None:
        self._iterator = weakref.ref(iterator)  # a cycle would keep an abandoned iterator's workers alive
        self._peeked: list[tuple[Any, ...]] | None = None
        self._patience = _PATIENCE

    @torch.compiler.disable
    def __call__(self, data: Any, *worker: Any) -> Any:
        if self._peeked is not None:
            return self._peeked.append((data, *worker))
        iterator: Any = self._iterator()
        data = type(iterator)._process_data(iterator, data, *worker)
        try:
            if _may_look_ahead(iterator) and (fields := _late_fields_in(data)) and fields.build_ahead():
                fields.wait()
                self._start_next(iterator)
        except RuntimeError:  # stock's loader never meets the device, so a loop that recovers misses no batch
            iterator._next_data = _Postponed(self._iterator, data)
            raise
        return data

    def _get_data(self) -> Any:
        has_arrived, data = self._iterator()._try_get_data(self._patience)  # type: ignore[union-attr]
        if not has_arrived:
            self._patience = _GLANCE
            raise _NotYet
        return data

    def _start_next(self, iterator: Any) -> None:
        """Waits for the next result and puts it back, so the device builds it while the model runs.

        torch has not processed it. So a worker's error and the sampler's next draw keep their order.
        """
        peeked = self._peeked = []
        iterator._get_data = self._get_data
        try:
            iterator._next_data()
            data, *worker = peeked.pop()
            index = iterator._rcvd_idx = min(iterator._task_info, default=iterator._send_idx) - 1
            iterator._task_info[index] = worker[0] if worker else 0, data
        except (StopIteration, _NotYet):
            pass  # the iterator will find that out again
        except Exception as error:  # a dead worker, which torch reports only once
            iterator._next_data = _Postponed(self._iterator, error.with_traceback(None))
        else:
            if fields := _late_fields_in(data):
                fields.build_ahead()  # its error is raised now: the training step's work would be dropped
        finally:
            self._peeked = None
            del iterator._get_data


class _Postponed:
    """Takes the place of `_next_data` for one call, which gives a result or raises an error."""

    def __init__(self, iterator: weakref.ref[Any], outcome: Any) -> None:
        self._iterator, self.outcome = iterator, outcome

    def __call__(self) -> Any:
        del self._iterator()._next_data  # type: ignore[union-attr]
        if isinstance(self.outcome, Exception):
            raise self.outcome
        return self.outcome


def start_epoch(iterator: Any) -> None:
    """Persistent workers keep their iterator, and a batch of the last epoch has no place in this one."""
    postponed = vars(iterator).get("_next_data")
    if isinstance(postponed, _Postponed) and not isinstance(postponed.outcome, Exception):
        del iterator._next_data


def _may_look_ahead(iterator: Any) -> bool:
    """Code that wraps `_next_data` would see it called twice for a batch."""
    code = getattr(iterator._next_data, "__code__", None)
    return (
        getattr(code, "co_filename", None) == dataloader.__file__
        and getattr(iterator, "_in_order", True)
        and "_get_data" not in vars(iterator)
        and iterator._prefetch_factor * iterator._num_workers > 1  # or the one worker would idle
    )
