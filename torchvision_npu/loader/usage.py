"""What a script does with one loader's late batches, and what its workers should therefore do."""

from __future__ import annotations

import itertools
import threading
from collections import deque
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

from ..engines import selection
from ..pool import Pool
from .device import trial
from .device.place import SPARE_BYTES, Destination

READ_ON_CPU = "the script reads its batches on the CPU"
_KEPT = "the script keeps many batches, and their files would take more memory than their pixels"
_MOST_KEPT = 16  # more than a prefetcher's queue
_MOST_AHEAD = 3  # a script that has stopped moving its batches should not fill the device with them

_keys = itertools.count()
_by_key: WeakValueDictionary[int, Usage] = WeakValueDictionary()


class Order(NamedTuple):
    """For one batch. It is made when the batch's indices are drawn, so it does not depend on timing."""

    usage: int  # its key
    number: int
    destination: Destination


class Usage:
    """Lives in the training process, from one epoch to the next."""

    def __init__(self, pool: Pool, is_one_way: bool = False) -> None:
        """`is_one_way` is for where timing decides which order follows a use: in an iterable dataset with
        several workers once one has run dry, and between two threads. After a read on the CPU, the host
        then makes every later batch of the epoch, whatever its worker was told.
        """
        self.pool, self.is_one_way = pool, is_one_way
        self.key, self._numbers = next(_keys), itertools.count()
        self.reads_on_cpu = False
        self.device_index: int | None = None  # of the latest move
        self.holding_files: WeakValueDictionary[int, Any] = WeakValueDictionary()  # by their order's number
        self.built_ahead: WeakSet[Any] = WeakSet()  # and not yet used
        self.in_flight: WeakKeyDictionary[Any, deque[int]] = WeakKeyDictionary()  # for each living iterator
        self._latest_read, self._ordering_thread = -2, 0
        _by_key[self.key] = self

    @classmethod
    def of(cls, order: Order) -> Usage:
        return _by_key.get(order.usage) or cls(Pool())

    def order(self, workers: int = 0, in_flight: int = 0) -> Order | None:
        """None once the device has turned out to be of no use. `in_flight` is how many batches workers have.

        Those, this one and the ones that the script keeps each have a fixed share of the spare memory.
        """
        engine, number = selection.choice().device_engine, next(self._numbers)
        if engine is None:
            return None
        self._ordering_thread = threading.get_ident()
        # Those in flight are left out, because timing decides which of them have arrived.
        kept = set(self.holding_files.data).difference(*self.in_flight.values())  # type: ignore[attr-defined]
        excess = sum(fields.excess for fields in map(self.holding_files.get, kept) if fields)
        share = SPARE_BYTES // (in_flight + 2)
        why_host = (
            READ_ON_CPU if self.reads_on_cpu else _KEPT if len(kept) > _MOST_KEPT or excess > share else ""
        )
        destination = Destination.of(engine, workers, why_host, trial.known_to_differ(engine), share)
        return Order(self.key, number, destination)

    @property
    def may_build(self) -> bool:
        return not (self.is_one_way and self.reads_on_cpu)

    @property
    def may_build_ahead(self) -> bool:
        return not self.reads_on_cpu and len(self.built_ahead) < _MOST_AHEAD

    def note_move(self, order: Order, device_index: int) -> None:
        self.device_index = device_index
        self.is_one_way |= threading.get_ident() != self._ordering_thread
        if not self.is_one_way and self._latest_read != order.number:  # or another field of it was read
            self.reads_on_cpu = False

    def note_read(self, order: Order, was_moved: bool) -> None:
        """A look at a moved batch now and then, as for a log, changes nothing."""
        self.reads_on_cpu |= not was_moved or self._latest_read == order.number - 1
        self._latest_read = order.number
        self.is_one_way |= threading.get_ident() != self._ordering_thread
