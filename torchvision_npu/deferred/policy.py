"""When a record runs. No other file decides that for a deferred image or tensor.

- When its pixels are read.
- At collation, or before a script's own `collate_fn` is called.
- Before a fork, so that children share the pixels.
- When waiting would hold more memory than running, or repeat work. It is then *materialized*: its pixel steps
  run, and it stays deferred over their result, so that later steps still fuse.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, Callable, Protocol

import torch

from ..engines.host import samples
from ..engines.host.pillow_memory import PillowMemory
from ..engines.host.run import Job, run
from ..engines.host.threads import available
from ..records.program import Program, compiled
from ..records.record import Record
from ..records.source import Source
from ..records.steps import Crop
from ..sources.pixels import PixelSource
from . import fetch, tensor

# An image keeps at most this many times its own pixels alive: users hold thumbnails in lists.
_MOST_EXCESS = 4
_MOST_STEPS = 64  # for an image that is edited in a loop
# Threads decode this much of large files together. One at a time would leave all but one of them idle.
_MOST_WAITING_BYTES = 12 << 20


class Waiting(Protocol):
    """A deferred image's pixels, or a deferred sample's contents."""

    @property
    def pending(self) -> Record | None: ...

    def adopt(self, materialized: Record) -> None: ...

    def compute(self) -> Any: ...


class WaitingImage(Waiting, Protocol):
    mode: str
    size: tuple[int, int]
    cropped_area: int

    def fill(self, pixels: Any) -> None: ...


class _Latest(threading.local):
    """Only a thread's latest file keeps its decoded pixels, so that images held in a list stay small."""

    source: Callable[[], Source | None] = staticmethod(lambda: None)  # a weak reference
    was_read_again = False


_latest = _Latest()


def _before_reading(programs: Sequence[Program]) -> None:
    """A multi-crop transform finishes one crop before it asks for the next. The last file foretells that."""
    source, previous = programs[0].source, _latest.source()
    if not source.is_file or any(program.source is not source for program in programs):
        return
    has_many_crops = source.has_many_crops or _latest.was_read_again or previous is source
    source.keeps_picture = has_many_crops and bool(programs[0].pixel_steps)
    _latest.was_read_again, _latest.source = previous is source, weakref.ref(source)
    if previous and previous is not source:
        previous.picture, previous.keeps_picture = None, False


# Running


def materialize(waiting: Iterable[Waiting], threads: int = 1) -> None:
    pending = [(each, compiled(record)) for each in waiting if (record := each.pending)]
    due = [(each, program) for each, program in pending if program.pixel_steps or program.source.is_file]
    if due:
        _before_reading([program for _, program in due])
        pictures = run([Job(Program(program.source, program.pixel_steps)) for _, program in due], threads)
        for (each, program), picture in zip(due, pictures):
            each.adopt(Record(PixelSource(picture), program.tensor_steps))
    for each, program in pending:
        if program.per_sample:  # the image may be far larger than the tensor
            each.compute()


def compute_images(images: Iterable[WaitingImage], threads: int = 1) -> None:
    due = [(image, compiled(record)) for image in images if (record := image.pending)]
    if due:
        _before_reading([program for _, program in due])
        memories = [PillowMemory(image.mode, image.size) for image, _ in due]
        run([Job(program, memory.destination) for (_, program), memory in zip(due, memories)], threads)
        for (image, _), memory in zip(due, memories):
            image.fill(memory.filled())


def tensors_of(
    records: Sequence[Record], threads: int = 1, channels: int | None = None
) -> list[torch.Tensor]:
    _before_reading(programs := [compiled(record) for record in records])
    return samples.tensors_of(programs, threads, channels)


def picture_to_read(image: WaitingImage) -> Any:
    """For a histogram or an array, which leave it deferred. None once it has Pillow's pixels."""
    materialize([image])
    return record.source.picture if (record := image.pending) else None


# Images


def before_use(image: WaitingImage) -> None:
    """An image that is used again, as from a user's cache, is decoded only once."""
    source = record.source if (record := image.pending) else None
    if source and source.is_file and source.was_read and source is not _latest.source():
        materialize([image])


def before_crop(image: WaitingImage, crop: Crop) -> None:
    """Tiles that cover much of an image would each repeat its steps."""
    is_first, record = not image.cropped_area, image.pending
    image.cropped_area += crop.height * crop.width
    if record and not is_first:
        record.source.has_many_crops = True
        is_costly = not all(step.selects_pixels for step in record.steps)
        if is_costly and 2 * image.cropped_area > image.size[0] * image.size[1]:
            materialize([image])


def before_split(image: WaitingImage) -> None:
    """Each band would repeat its steps."""
    materialize([image])


def after_step(image: WaitingImage, record: Record) -> None:
    source, own_bytes = record.source, image.size[0] * image.size[1] * (4 if len(image.mode) > 1 else 1)
    if len(record.steps) > _MOST_STEPS or (not source.is_file and source.nbytes > _MOST_EXCESS * own_bytes):
        materialize([image])
    elif source.nbytes > own_bytes and (source.is_file or fetch.current().is_idle):
        _wait_for_next_file(image, source)


def before_fork(images: Iterable[WaitingImage]) -> None:
    """Or before the patches are undone. Each image is held twice until it lets go of its source."""
    left = list(set(images))
    while left:
        due, size = [], 0
        while left and size < _MOST_WAITING_BYTES:
            due.append(image := left.pop())
            size += 4 * image.size[0] * image.size[1]
        compute_images(due, available())


# Samples


def defers_sample(bands: int) -> bool:
    """Gray images and masks are ordinary tensors, so their batches stay exact on a device."""
    return bands == 3 and fetch.current().defers_tensors and tensor.is_supported


def defers_resize_of_sample(record: Record) -> bool:
    """Unless a device may take it, waiting would keep the full-sized image."""
    return record.source.is_file or fetch.current().is_for_device


def after_sample_step(sample: Waiting, record: Record, own_bytes: int) -> None:
    """Waiting for the batch would keep a larger image, or file, for each sample."""
    source = record.source
    is_larger = source.picture and (source.is_file or source.nbytes > own_bytes)
    if (is_larger or fetch.current().joins_fields_apart) and compiled(record).pixel_steps:
        materialize([sample])
    elif source.is_file and source.nbytes > own_bytes:
        _wait_for_next_file(sample, source)


def _wait_for_next_file(sample: Waiting, source: Source) -> None:
    """The sample may take more steps for now. It is materialized when another file's turn comes."""
    batch = fetch.current()
    # The id may have been that of a source that is gone.
    samples = batch.waiting.get(id(source)) or batch.waiting_for_device.get(id(source))
    if not samples:
        if batch.is_for_device:
            _keep_for_device_if_there_is_room(batch)
        if batch.threads == 1 or batch.waiting_bytes > _MOST_WAITING_BYTES:
            _materialize_waiting(batch)
        samples = batch.waiting[id(source)] = weakref.WeakValueDictionary()
        batch.waiting_bytes += source.nbytes
    samples[id(sample)] = sample


def _waiting(batch: fetch.Fetch) -> list[Any]:
    return [sample for by_id in batch.waiting.values() for sample in by_id.values()]


def _keep_for_device_if_there_is_room(batch: fetch.Fetch) -> None:
    if waiting := _waiting(batch):
        on_stock = sum(each.nbytes for each in waiting if isinstance(each, tensor.Contents))
        batch.room_for_files -= batch.waiting_bytes - on_stock
    if batch.room_for_files < 0:
        batch.is_for_device, batch.is_out_of_room = False, True
    else:
        batch.waiting_for_device.update(batch.waiting)
        batch.waiting, batch.waiting_bytes = {}, 0


def _materialize_waiting(batch: fetch.Fetch) -> None:
    waiting, batch.waiting, batch.waiting_bytes = _waiting(batch), {}, 0
    materialize(waiting, batch.threads)


def let_go_of_files(batch: fetch.Fetch) -> None:
    """At the end of a fetch, when whatever is still alive is in a user's cache."""
    batch.waiting.update((key, samples) for key, samples in batch.waiting_for_device.items() if samples)
    batch.waiting_for_device = {}
    _materialize_waiting(batch)


def before_own_collate() -> None:
    """Runs the fetch's deferred samples together, and makes them ordinary tensors."""
    due = [(each, it) for each in tensor.existing.values() if (it := tensor.contents_of(each)) and it.pending]
    whole = dict.fromkeys(contents for _, contents in due if not contents.base)
    for is_inference in {contents.is_inference for contents in whole}:
        alike = [(it, record) for it in whole if it.is_inference == is_inference and (record := it.pending)]
        with tensor.outside_modes(is_inference):
            values = tensors_of([record for _, record in alike], fetch.current().threads)
        for (contents, _), value in zip(alike, values):
            contents.fill(value)
    for each, _ in due:
        tensor.computed(each)
