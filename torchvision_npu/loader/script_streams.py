"""Makes a batch safe to read on the script's own streams.

A CPU batch reaches a side stream by being uploaded there, so a prefetcher has no cause to call
`record_stream` on it. Ours is on the device already. It is therefore recorded for every stream that the
script has made current, or makes current while the batch lives.

What the script computes from it before that, as with MixUp, was finished CPU work and is now queued on
the home stream. So the first side stream after each batch waits for the home stream, and the other way
round when it is left, before that result can be freed.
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
    home: Any = None  # the stream that got the latest batch, until a side stream has come and gone
    side: Any = None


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
    if stream is None or _thread.is_building:
        return
    with _lock:
        _readers[stream.device].add_stream(stream)
    home, side = _thread.home, _thread.side
    if side is not None:
        if not _is_same(stream, side):
            note_left(side)
    elif home is not None and stream.device == home.device and not _is_same(stream, home):
        stream.wait_stream(home)
        _thread.side = stream


def _is_same(first: Any, second: Any) -> bool:
    return (first.device, first.stream_id) == (second.device, second.stream_id)


def note_left(stream: Any) -> None:
    if _thread.side is not None and not _thread.is_building and _is_same(stream, _thread.side):
        _thread.home.wait_stream(stream)
        _thread.home = _thread.side = None


def hand_over(batch: torch.Tensor, current_stream: Any) -> torch.Tensor:
    if _thread.side is None:
        _thread.home = current_stream
    with _lock:
        readers = _readers[batch.device]
        readers.add_stream(current_stream)
        readers.batches[id(batch)] = batch
        for stream in readers.streams.values():
            batch.record_stream(stream)
    return batch
