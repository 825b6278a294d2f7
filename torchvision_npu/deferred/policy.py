"""When a record runs. Besides when its pixels are read, and at collation, that is:

- when waiting would hold more memory than running, or repeat work;
- before a script's own `collate_fn` is called;
- before a fork, so that children share the pixels.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Protocol
from weakref import WeakValueDictionary

from ..engines.host import engine
from ..engines.host.threads import available
from ..records.record import Record
from ..records.source import Source
from ..records.steps import Crop
from . import fetch, unfilled

if TYPE_CHECKING:
    from .pixels import DeferredPixels

# An image keeps at most this many times its own pixels alive: users hold thumbnails in lists.
_MOST_EXCESS = 4
_MOST_STEPS = 64  # for an image that is edited in a loop
# Threads decode this much of large files together. One at a time would leave all but one of them idle.
_MOST_WAITING_BYTES = 12 << 20


class Waiting(Protocol):
    @property
    def pending(self) -> Record | None: ...

    def adopt(self, settled: Record) -> None:
        """Takes its record back, with the image steps done."""


def settle(samples: Iterable[Waiting], threads: int = 1) -> None:
    due = [(sample, record) for sample in samples if (record := sample.pending)]
    for (sample, _), record in zip(due, engine.settled([record for _, record in due], threads)):
        sample.adopt(record)


def settle_waiting(batch: fetch.Fetch) -> None:
    samples = [sample for by_id in batch.waiting.values() for sample in by_id.values()]
    batch.waiting, batch.waiting_bytes = {}, 0
    if samples:
        settle(samples, batch.threads)


def _wait_for_next_file(sample: Waiting, source: Source) -> None:
    """The sample may take more steps for now. It is settled when another file's turn comes."""
    batch = fetch.current()
    if not batch.waiting.get(id(source)):  # the id may have been that of a source that is gone
        if not batch.is_for_device and (batch.threads == 1 or batch.waiting_bytes > _MOST_WAITING_BYTES):
            settle_waiting(batch)
        batch.waiting[id(source)] = WeakValueDictionary()
        batch.waiting_bytes += source.nbytes
    batch.waiting[id(source)][id(sample)] = sample


def before_crop(image: DeferredPixels, record: Record, crop: Crop) -> bool:
    """Whether to settle the image first: tiles that cover much of it would each repeat its steps."""
    earlier, image.cropped_area = image.cropped_area, image.cropped_area + crop.height * crop.width
    if not earlier:
        return False
    record.source.has_many_crops = True
    is_costly = not all(step.selects_pixels for step in record.image_steps)
    return is_costly and 2 * image.cropped_area > image.size[0] * image.size[1]


def after_step(image: DeferredPixels, record: Record) -> None:
    source, own_bytes = record.source, image.size[0] * image.size[1] * (4 if image.bands > 1 else 1)
    if record.image_steps[_MOST_STEPS:] or (not source.is_file and source.nbytes > _MOST_EXCESS * own_bytes):
        image.settle()
    elif source.nbytes > own_bytes and (source.is_file or fetch.current().is_idle):
        _wait_for_next_file(image, source)


def after_to_tensor(sample: Waiting, record: Record, own_bytes: int, batch: fetch.Fetch) -> None:
    """Waiting for the batch would keep a larger image, or file, for each sample."""
    source = record.source
    is_larger = source.picture and (source.is_file or source.nbytes > own_bytes)
    if record.image_steps and (is_larger or batch.settles_at_once):
        settle([sample])
    elif source.is_file and source.nbytes > own_bytes:
        _wait_for_next_file(sample, source)


def before_own_collate(samples: Sequence[Any], threads: int) -> None:
    """Runs the contents of the fetch's deferred tensors together, and makes the tensors ordinary."""
    waiting = {id(it): it for it in map(unfilled.contents_of, samples) if it and not it.base}  # type: ignore[attr-defined]
    for is_inference in {it.is_inference for it in waiting.values()}:
        due = [(it, it.pending) for it in waiting.values() if it.is_inference == is_inference]
        with unfilled.outside_modes(is_inference):
            for (contents, _), value in zip(due, engine.computed([it for _, it in due], threads)):
                contents.fill(value)
    for sample in samples:
        unfilled.computed(sample)


def compute_together(images: Iterable[Any]) -> None:
    """Gives deferred pixels Pillow's own, as before a fork."""
    left = list(set(images))
    while left:
        due, size = [], 0
        while left and size < _MOST_WAITING_BYTES:  # each is held twice until it lets go of its source
            if (record := (pixels := left.pop()).pending) and pixels.computed is None:
                due.append((pixels, record))
                size += 4 * pixels.size[0] * pixels.size[1]
        cores = engine.pillow_cores([(record, pixels.mode) for pixels, record in due], available())
        for (pixels, _), core in zip(due, cores):
            pixels.fill(core)
