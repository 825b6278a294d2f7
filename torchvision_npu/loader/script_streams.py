"""Keeps a batch's memory from being reused while one of the script's streams may still read it.

A CPU batch reaches a side stream by being uploaded there, so a prefetcher has no cause to call
`record_stream` on it. Ours is on the device already. It is therefore recorded for every stream that the
script has made current, or makes current while the batch lives.
"""

from __future__ import annotations

import os
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

import torch


class _Readers:
    """Of one device's batches."""

    def __init__(self) -> None:
        self.batches: WeakValueDictionary[int, torch.Tensor] = WeakValueDictionary()  # by their id
        self.streams: dict[int, Any] = {}  # likewise; torch draws them from a small pool

    def add_stream(self, stream: Any) -> None:
        if stream.stream_id not in self.streams:
            self.streams[stream.stream_id] = stream
            for batch in list(self.batches.values()):
                batch.record_stream(stream)


class _Thread(threading.local):
    is_building = False


_thread = _Thread()
_lock = threading.RLock()
_readers: defaultdict[torch.device, _Readers] = defaultdict(_Readers)
os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]


@contextmanager
def ignored() -> Iterator[None]:
    """For our own streams. They cannot be told by their ids, because the pool may give the script one too."""
    _thread.is_building = True
    try:
        yield
    finally:
        _thread.is_building = False


def note_current(stream: Any) -> None:
    if stream is not None and not _thread.is_building:
        with _lock:
            _readers[stream.device].add_stream(stream)


def hand_over(batch: torch.Tensor, current_stream: Any) -> torch.Tensor:
    with _lock:
        readers = _readers[batch.device]
        readers.add_stream(current_stream)
        readers.batches[id(batch)] = batch
        for stream in readers.streams.values():
            batch.record_stream(stream)
    return batch
