"""All that a sample needs to know about the batch that it is being made for."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary


@dataclass(eq=False)
class Fetch:
    """One call of a DataLoader for one batch. Outside one, each thread has an idle `Fetch` of its own."""

    is_idle: bool = False
    defers_tensors: bool = False  # their records will run together, at collation
    joins_fields_apart: bool = False  # so a file's crops in several fields cannot share a later decode
    is_for_device: bool = False  # the batch will be built on one, from the files
    # An earlier sample's small image was transformed, so `Image.fromarray` defers the later ones.
    records_small_images: bool = False
    threads: int = 1
    device_index: int | None = None  # from `set_accelerate_npu`
    cache: Any = ...  # until it has been looked up
    warnings: set[str] = field(default_factory=set)  # for the training process, which gives each once
    seconds_collating: float = 0  # for the profile, by `report.others_clock`
    seconds_in_collate_fn: float = 0

    # For `policy`: samples that are smaller than the file which they keep alive, by the id of its source.
    waiting: dict[int, WeakValueDictionary[int, Any]] = field(default_factory=dict)
    waiting_bytes: int = 0
    # Those that go on waiting, for the device, and how many more bytes their files may take than they do.
    waiting_for_device: dict[int, WeakValueDictionary[int, Any]] = field(default_factory=dict)
    room_for_files: int = 0
    is_out_of_room: bool = False

    def __enter__(self) -> Fetch:
        self._outer, _thread.fetch = _thread.fetch, self
        return self

    def __exit__(self, *error: object) -> None:
        _thread.fetch = self._outer
        del self._outer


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
