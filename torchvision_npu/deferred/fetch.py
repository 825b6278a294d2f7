"""All that a sample needs to know about the batch that it is being made for."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Protocol
from weakref import WeakValueDictionary

from ..cache import Writer
from ..engines.host.threads import spread
from ..records.source import Source

# Threads decode this much of large files together. One at a time would leave all but one of them idle.
_MOST_WAITING_BYTES = 12 << 20


class Waiting(Protocol):
    def settle(self) -> None:
        """Runs the steps so far, and lets go of the file."""


@dataclass(eq=False)
class Fetch:
    """One call of a DataLoader for one batch. Outside one, each thread has an idle `Fetch` of its own."""

    is_idle: bool = False
    defers_tensors: bool = False  # torch's default collation will join the samples
    settles_at_once: bool = False  # it will join one field at a time, so crops cannot share a later decode
    is_for_device: bool = False  # the batch will be built on one, from the files
    threads: int = 1
    device_index: int | None = None  # from `set_accelerate_npu`
    warnings: set[str] = field(default_factory=set)  # for the training process, which gives each once
    cache_writer: Writer | None = None

    # Samples that are smaller than the file which they keep alive, by the id of its source.
    _waiting: dict[int, WeakValueDictionary[int, Waiting]] = field(default_factory=dict)
    _waiting_bytes: int = 0

    def __enter__(self) -> Fetch:
        self._outer, _thread.fetch = _thread.fetch, self
        return self

    def __exit__(self, *error: object) -> None:
        _thread.fetch = self._outer
        del self._outer
        if self.cache_writer:
            self.cache_writer.close()
            self.cache_writer = None
        self._settle_waiting()  # what is still alive is in a user's cache

    def limit_wait(self, sample: Waiting, source: Source) -> None:
        """The sample may take more steps for now. It is settled when another file's turn comes."""
        if not self._waiting.get(id(source)):  # the id may have been that of a source that is gone
            if not self.is_for_device and (self.threads == 1 or self._waiting_bytes > _MOST_WAITING_BYTES):
                self._settle_waiting()
            self._waiting[id(source)] = WeakValueDictionary()
            self._waiting_bytes += source.nbytes
        self._waiting[id(source)][id(sample)] = sample

    def _settle_waiting(self) -> None:
        by_file = [list(samples.values()) for samples in self._waiting.values() if samples]
        self._waiting, self._waiting_bytes = {}, 0
        spread(_settle_all, by_file, self.threads)


def _settle_all(samples: list[Waiting]) -> None:
    for sample in samples:
        sample.settle()


class _Thread(threading.local):
    def __init__(self) -> None:
        self.fetch = Fetch(is_idle=True)


_thread = _Thread()


def current() -> Fetch:
    return _thread.fetch


_given_warnings: set[str] = set()


def warn_once(messages: Iterable[str]) -> None:
    for message in set(messages) - _given_warnings:
        _given_warnings.add(message)
        warnings.warn(f"torchvision_npu: {message}", stacklevel=2)


def warn(message: str) -> None:
    """Inside a DataLoader, the training process gives it once for all workers."""
    if _thread.fetch.is_idle:
        warn_once([message])
    else:
        _thread.fetch.warnings.add(message)
