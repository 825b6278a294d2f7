"""What ran where, for how long, and why."""

from __future__ import annotations

import operator
import os
import threading
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from time import perf_counter
from typing import Any

from . import settings
from .summary import LoaderTime as LoaderTime
from .summary import ProfileRow as ProfileRow
from .summary import summarize

STOCK = "stock"


class Profile:
    """Totals for each operation, engine and reason. Print it for a table and a summary in plain words."""

    def __init__(self) -> None:
        self._totals: dict[tuple[str, str, str], tuple[int, float]] = {}
        self.loader_time = LoaderTime()
        self._was_on = settings.backend() == "npu"

    @property
    def rows(self) -> list[ProfileRow]:
        """The slowest first."""
        with _lock:
            rows = [ProfileRow(*key, *total) for key, total in self._totals.items()]
        return sorted(rows, key=lambda row: -row.seconds)

    def calls(self, operation: str | None = None, engine: str | None = None) -> int:
        return sum(
            row.calls
            for row in self.rows
            if operation in (None, row.operation) and engine in (None, row.engine)
        )

    def __str__(self) -> str:
        lines = [f"{'operation':<20}{'engine':<8}{'calls':>9}{'total ms':>11}  why"]
        lines += (
            f"{operation:<20}{engine:<8}{calls:>9}{seconds * 1e3:>11.1f}  {reason}".rstrip()
            for operation, engine, reason, calls, seconds in self.rows
        )
        return "\n".join([*lines, "", summarize(self.rows, self.loader_time, self._was_on)])


class _ThreadState(threading.local):
    muted = False
    accelerated_seconds = 0.0  # while a profile was listening


_thread = _ThreadState()
_listening: list[Profile] = []
_lock = threading.Lock()


def _forget_parent() -> None:
    global _lock
    _lock = threading.Lock()
    _listening.clear()


os.register_at_fork(after_in_child=_forget_parent)


@contextmanager
def profile() -> Iterator[Profile]:
    """Counts what runs inside the block, in every thread and in DataLoader workers."""
    result = Profile()
    with _lock:
        _listening.append(result)
    try:
        yield result
    finally:
        result._was_on |= settings.backend() == "npu"
        with _lock:
            _listening.remove(result)


def add(rows: Iterable[tuple[str, str, str, int, float]]) -> None:
    with _lock:
        for operation, engine, reason, calls, seconds in rows:
            key = operation, engine, reason
            for listener in _listening:
                earlier_calls, earlier_seconds = listener._totals.get(key, (0, 0.0))
                listener._totals[key] = earlier_calls + calls, earlier_seconds + seconds


def _add_time(time: LoaderTime) -> None:
    with _lock:
        for listener in _listening:
            listener.loader_time = LoaderTime(*map(operator.add, listener.loader_time, time))


def add_from_worker(rows: Iterable[ProfileRow], time: LoaderTime) -> None:
    add(rows)
    _add_time(time._replace(batches_from_workers=time.batches))


def others_clock() -> float:
    """In seconds. It stands still while this thread does work that the profile lists as ours."""
    return perf_counter() - _thread.accelerated_seconds


def note_batch(seconds: float, in_dataset: float, in_collate_fn: float) -> None:
    """The rest of a loader's time for one batch is ours."""
    if _listening:
        in_dataset, in_collate_fn = max(in_dataset, 0), max(in_collate_fn, 0)
        _add_time(LoaderTime(1, 0, max(seconds - in_dataset - in_collate_fn, 0), in_dataset, in_collate_fn))


def is_listening() -> bool:
    return bool(_listening)


def is_muted() -> bool:
    return _thread.muted


def note(operation: str, engine: str, started: float | None = None, reason: str = "", calls: int = 1) -> None:
    """`started` is from `perf_counter`. A step that was fused into another has no time of its own."""
    if _listening and not _thread.muted:
        note_all([(operation, engine, reason, calls, perf_counter() - started if started else 0.0)])


def note_all(rows: Sequence[tuple[str, str, str, int, float]]) -> None:
    if _listening and not _thread.muted:
        _thread.accelerated_seconds += sum(seconds for _, engine, _, _, seconds in rows if engine != STOCK)
        add(rows)


class declined:
    """Wraps a call that goes to stock code. It is a class because a generator would slow such calls more."""

    def __init__(self, operation: str, reason: str) -> None:
        self.operation, self.reason, self.started = operation, reason, perf_counter()

    def __enter__(self) -> None:
        pass

    def __exit__(self, error_type: object, *error: object) -> None:
        if _listening and not error_type:
            note(self.operation, STOCK, self.started, self.reason)


class _ThreadPattern(threading.local):
    match: Any = ().__contains__  # no message, in the threads that have not set their own


@contextmanager
def no_warnings() -> Iterator[None]:
    """In this thread alone. `catch_warnings` affects all threads, and for good if two of them overlap."""
    filters: Any = warnings.filters
    pattern = _ThreadPattern()
    pattern.match = id
    filters.insert(0, ignore := ("ignore", pattern, Warning, None, 0))
    try:
        yield
    finally:
        del pattern.match  # another thread may have copied the filters meanwhile
        with suppress(ValueError):
            filters.remove(ignore)


@contextmanager
def muted() -> Iterator[None]:
    """Keeps an engine's own checks, which the script never asked for, out of its profile and its warnings."""
    outer, _thread.muted = _thread.muted, True
    try:
        with no_warnings():
            yield
    finally:
        _thread.muted = outer
