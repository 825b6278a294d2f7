"""Hooks around DataLoader's iterators. Its class, its workers and its start method stay as they are."""

from __future__ import annotations

import functools
from typing import Any

from torch.utils.data import IterableDataset, _utils, dataloader

from .. import settings
from ..deferred.tensor import fetch
from ..engines import selection
from ..engines.host import native, selfcheck
from ..loader import device_run
from ..loader.collate import Collator, Parcel, deliver, start
from ..loader.device_pack import Destination
from .mechanics import Patch

_OURS = "_delivers_parcels"
_AHEAD = "_torchvision_npu_ahead"


def _hooks_are_complete(iterator: Any) -> bool:
    """A subclass with its own `__next__` might hand a parcel to the training loop."""
    fetchers = _utils.fetch._MapDatasetFetcher, _utils.fetch._IterableDatasetFetcher
    return all(hasattr(hook, _OURS) for hook in (type(iterator).__next__, *(cls.fetch for cls in fetchers)))


def _marked(replacement: Any, original: Any) -> Any:
    setattr(functools.update_wrapper(replacement, original), _OURS, True)
    return replacement


class _OnFirstUse(Patch):
    """For a target that exists only once torch_npu has been imported. `path` only labels it in the docs."""

    def apply(self) -> None:
        pass

    def apply_to(self, owner: Any, name: str) -> None:
        self._undo = self._undo or self._replace_attribute(owner, name)


def _settling(original: Any) -> Any:
    def synchronize(*args: Any, **kwargs: Any) -> Any:
        device_run.settle_all()
        return original(*args, **kwargs)

    return functools.update_wrapper(synchronize, original)


SYNCHRONIZE = _OnFirstUse(
    "torch_npu.npu.synchronize",
    _settling,
    "Once a batch is built on an NPU, keeps a batch's fault for that batch",
)


def _destination() -> Destination | None:
    """Decided here, in the training process, so that no worker has to look for a device."""
    engine = None if fetch.will_be_pinned else selection.engine_for_loading()  # by an outer DataLoader
    if engine and engine.name == "dvpp":
        SYNCHRONIZE.apply_to(*engine.runtime.DEVICE_WAIT)
    return Destination(engine.require_decodable, settings.precision() == "fast") if engine else None


def installing_collator(original: Any) -> Any:
    def __init__(self: Any, loader: dataloader.DataLoader[Any]) -> None:
        original(self, loader)
        if settings.npu_was_used and _hooks_are_complete(self):
            if not native.MISSING:
                selfcheck.withdrawn()  # once here, not in every forked worker of every epoch
            in_worker, pinned = self._num_workers > 0, bool(self._pin_memory)
            self._collate_fn = Collator(self._collate_fn, in_worker, pinned, _destination())

    return functools.update_wrapper(__init__, original)


def deferring(original: Any) -> Any:
    def fetch_parcel(self: Any, possibly_batched_index: Any) -> Any:
        if not isinstance(self.collate_fn, Collator):
            return original(self, possibly_batched_index)
        with self.collate_fn.fetching() as profile:
            parcel = original(self, possibly_batched_index)
        if profile:
            parcel.label.rows = profile.rows
        return parcel

    return _marked(fetch_parcel, original)


class _Ahead:
    """The next batch, taken early so that the device can build it while the model runs.

    Whatever the script could notice is held back until it asks for that batch: an error, and the draw from
    the sampler, which may share its random numbers with the training loop.
    """

    def __init__(self, iterator: Any, take: Any) -> None:
        self.parcels: list[Parcel] = []
        self.errors: list[Exception] = []
        draws: list[None] = []
        self.draws = draws
        if not isinstance(iterator._dataset, IterableDataset):  # those have no sampler
            iterator._try_put_index = lambda: draws.append(None)
        try:
            parcel = take(iterator)
            start(parcel)
            self.parcels.append(parcel)
        except StopIteration:
            pass  # the iterator will say so again
        except Exception as error:
            self.errors.append(error.with_traceback(None))  # its frames would keep the workers alive
        finally:
            vars(iterator).pop("_try_put_index", None)

    def hand_over(self, iterator: Any) -> Parcel | None:
        for _ in self.draws:
            iterator._try_put_index()
        if self.errors:
            raise self.errors.pop()
        return self.parcels.pop() if self.parcels else None


def _may_look_ahead(iterator: Any) -> bool:
    """Without workers the transforms would draw early. A subclass may count the batches, to resume later."""
    has_workers = type(iterator) is dataloader._MultiProcessingDataLoaderIter
    return (
        has_workers and iterator._prefetch_factor * iterator._num_workers > 1
    )  # or the one worker would idle


def delivering(original: Any) -> Any:
    def __next__(self: Any) -> Any:
        ahead = vars(self).pop(_AHEAD, None)
        data = (ahead and ahead.hand_over(self)) or original(self)
        if not isinstance(data, Parcel):
            return data
        batch = deliver(data)
        if data.label.is_for_device and _may_look_ahead(self):
            vars(self)[_AHEAD] = _Ahead(self, original)
        return batch

    return _marked(__next__, original)


def forgetting_ahead(original: Any) -> Any:
    def _reset(self: Any, *args: Any, **kwargs: Any) -> None:
        vars(self).pop(_AHEAD, None)
        original(self, *args, **kwargs)

    return functools.update_wrapper(_reset, original)
