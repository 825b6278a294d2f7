"""A worker's result on its way to the training process, with its large tensors in the pool's shared blocks.

The result is pickled apart from its large storages, and dropped. One that nothing else holds is then copied
into a block, unless it lies in one already. Any other travels as on stock. The receiver maps a block just as
it maps stock's shared memory, so the script gets the same kind of tensor.
"""

from __future__ import annotations

import ctypes
import errno
import io
import os
import pickle
import threading
import traceback
from multiprocessing.reduction import DupFd, ForkingPickler
from time import thread_time
from typing import Any, Callable

import torch
from torch._utils import ExceptionWrapper

from .. import report
from ..deferred import fetch
from ..pool import LARGE, Pool, blocks
from ..pool.blocks import Counted, PrivateBlock, SharedBlock

_Recipe = tuple[Callable[..., Any], tuple[Any, ...]]  # as `__reduce__` gives
_OUT_OF_FILES = (
    "Too many open files. Raise the limit with `ulimit -n`, or call "
    "torch.multiprocessing.set_sharing_strategy('file_system')"
)

_receiving = threading.local()


def sends_descriptors() -> bool:
    """A script chooses the other strategy so that its tensors hold no open files, as a block's would."""
    return torch.multiprocessing.get_sharing_strategy() == "file_descriptor"


def _storage_in(sent: Any, size: int) -> torch.UntypedStorage:
    """Not torch's way, whose cache would take a reused file for the storage that it once was."""
    descriptor = sent.detach()
    try:
        return blocks.mapped(descriptor, size)
    finally:
        os.close(descriptor)


def _through(block: SharedBlock, size: int) -> _Recipe:
    descriptor = block.locked_descriptor()
    try:
        return _storage_in, (DupFd(descriptor), size)
    finally:
        os.close(descriptor)


def _copied(pool: Pool, address: int, size: int) -> _Recipe | None:
    copy = pool.shared(size)
    if copy is None or not (block := pool.block_of(copy)):
        return None
    ctypes.memmove(copy.data_ptr(), address, size)
    return _through(block, size)


class _Storages:
    """The large ones of one result."""

    def __init__(self, pool: Pool, as_on_stock: Callable[[Any], _Recipe]) -> None:
        self._pool, self._as_on_stock = pool, as_on_stock
        self._numbers: dict[int, int] = {}
        self._found: list[Counted | _Recipe] = []

    def set_aside(self, storage: Any) -> _Recipe:
        if storage.device.type != "cpu":
            return self._as_on_stock(storage)
        if storage._cdata not in self._numbers:
            if isinstance(block := self._pool.block_of(storage), SharedBlock):
                self._found.append(_through(block, storage.nbytes()))
            elif storage.nbytes() <= LARGE:
                return self._as_on_stock(storage)
            elif block:
                block.is_being_sent = True
                self._found.append(block)
            else:
                self._found.append(Counted(storage))
            self._pool.note_large()
            self._numbers[storage._cdata] = len(self._found) - 1
        return _storage_number, (self._numbers[storage._cdata],)

    def _recipe(self, held: Counted) -> _Recipe:
        is_ours = (
            sends_descriptors()
            and blocks.can_count()
            and not (held.storage.is_shared() or held.is_referenced())
        )
        copied = is_ours and _copied(self._pool, held.storage.data_ptr(), held.storage.nbytes())
        recipe = copied or self._as_on_stock(held.storage)
        if isinstance(held, PrivateBlock):
            held.is_being_sent = False
        return recipe

    def recipes(self) -> list[_Recipe]:
        """Once the result has been dropped. Each storage is freed as soon as it has been copied."""
        for number, found in enumerate(self._found):
            self._found[number] = self._recipe(found) if isinstance(found, Counted) else found
        return self._found  # type: ignore[return-value]


def _storage_number(number: int) -> torch.UntypedStorage:
    return _receiving.storages[number]


def _pickled(box: list[Any], pool: Pool) -> tuple[bytes | _Recipe, list[_Recipe]]:
    """The result is in a box, so that no caller holds it. Arrays and images make a long pickle."""
    pickler: Any = ForkingPickler(file := io.BytesIO())
    storages = _Storages(pool, pickler.dispatch_table[torch.UntypedStorage])
    if blocks.is_supported:
        pickler.dispatch_table[torch.UntypedStorage] = storages.set_aside
    pickler.dump(box.pop())
    del pickler
    recipes, size = storages.recipes(), file.tell()
    if size > 2 * LARGE:
        values = (ctypes.c_char * size).from_buffer(file.getbuffer())
        if recipe := _copied(pool, ctypes.addressof(values), size):
            return recipe, recipes
    return file.getvalue(), recipes


class Result:
    """It unpickles as the data, or as the error that torch raises in that batch's place."""

    def __init__(self, data: Any, pool: Pool, profile: report.Profile, warnings: set[str]) -> None:
        self._box, self._pool, self._profile, self._warnings = [data], pool, profile, warnings

    def __reduce__(self) -> _Recipe:
        started = thread_time()
        try:
            pickled, storages = _pickled(self._box, self._pool)
        except Exception:
            pickled, storages = (
                pickle.dumps(ExceptionWrapper(where="while a DataLoader worker sent a batch")),
                [],
            )
        time = self._profile.loader_time._replace(sending=thread_time() - started)
        return _received, (pickled, storages, self._profile.rows, time, self._warnings)


def _unpickled(pickled: bytes | _Recipe, storages: list[_Recipe]) -> Any:
    try:
        _receiving.storages = [rebuild(*arguments) for rebuild, arguments in storages]
        if isinstance(pickled, bytes):
            return pickle.loads(pickled)
        block = pickled[0](*pickled[1])
        return pickle.loads((ctypes.c_char * block.nbytes()).from_address(block.data_ptr()))
    except (OSError, RuntimeError) as error:
        if getattr(error, "errno", None) == errno.EMFILE or "ancdata" in str(error):
            raise RuntimeError(_OUT_OF_FILES) from error
        raise
    finally:
        _receiving.storages = None


def _is_from_a_dead_worker(error: Exception) -> bool:
    """Descriptors are fetched from the worker itself."""
    return isinstance(error, (ConnectionError, FileNotFoundError, EOFError)) and any(
        frame.f_globals.get("__name__") == "multiprocessing.resource_sharer"
        for frame, _ in traceback.walk_tb(error.__traceback__)
    )


def _received(
    pickled: Any,
    storages: list[_Recipe],
    rows: list[report.ProfileRow],
    time: report.LoaderTime,
    warnings: set[str],
) -> Any:
    started = thread_time()
    try:
        data = _unpickled(pickled, storages)
        fetch.warn_once(warnings)
    except Exception as error:
        if _is_from_a_dead_worker(error):
            raise  # for torch to say so
        data = ExceptionWrapper(where="while a batch was received from a DataLoader worker")
    report.add_from_worker(rows, time._replace(sending=time.sending + thread_time() - started))
    return data


def as_received(tensor: torch.Tensor, pool: Pool) -> torch.Tensor:
    """For a contiguous tensor that fills a shared block: the same memory, as if a worker had sent it."""
    storage = tensor.untyped_storage()
    if not (block := pool.block_of(storage)):
        return tensor.share_memory_()
    descriptor = block.locked_descriptor()
    try:
        shared = blocks.mapped(descriptor, storage.nbytes())
    finally:
        os.close(descriptor)
    return tensor.new_empty(0).set_(shared, 0, tensor.shape, tensor.stride())
