"""A batch packed for a device, by a process that never touches one.

Everything that the device needs lies in one payload, so that a batch costs one upload: JPEG files, pixels
that the host had to compute, flip masks, and the constants of `Normalize` and `Erase`.
"""

from __future__ import annotations

import math
import os
from dataclasses import dataclass, field, replace
from typing import Callable, NamedTuple

import numpy as np
import torch

from .. import report
from ..engines import Declined
from ..records import steps
from ..records.jpeg import Jpeg
from ..records.record import Record
from ..records.steps import Size, Step, Steps
from . import host_batch, place
from .record_batch import RecordBatch

_ALIGNMENT = 64  # DVPP needs 32
_IN_PAYLOAD = np.empty(0, np.float32)


class Destination(NamedTuple):
    """What a worker is told about the training process's engine."""

    require_decodable: Callable[[Jpeg], None]
    is_fast: bool


class PayloadSlice(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape) * self.dtype.itemsize

    def within(self, payload: torch.Tensor) -> torch.Tensor:
        return payload[self.offset : self.end].view(self.dtype).view(self.shape)


class PackedFile(NamedTuple):
    data: PayloadSlice
    name: str
    size: Size
    crops: list[tuple[int, Steps]]  # each sample that comes from it: its number, and its own steps


class SampleGroup(NamedTuple):
    """The samples of a batch that end in the same steps. Nearly always a batch is one group."""

    samples: list[int]
    flips: list[tuple[int, PayloadSlice]]  # an axis, and which samples are flipped along it
    per_value: Steps


class BatchLayout(NamedTuple):
    samples: range  # samples are numbered through all the batches
    groups: list[SampleGroup]


@dataclass
class PackedBatches:
    """The batches of one collation. They travel together, so that a file with many crops is decoded once."""

    device_index: int | None
    payload: torch.Tensor = field(init=False)
    layouts: list[BatchLayout] = field(default_factory=list)
    files: list[PackedFile] = field(default_factory=list)
    computed: dict[int, PayloadSlice] = field(default_factory=dict)  # by sample
    erasures: dict[int, Steps] = field(default_factory=dict)
    constants: dict[Step, PayloadSlice] = field(default_factory=dict)


def _without_last_flips(own_steps: Steps) -> tuple[Steps, set[int]]:
    kept: list[Step] = []
    axes: set[int] = set()
    can_move = True
    for step in reversed(own_steps):
        if can_move and step.flipped_axis:
            axes ^= {step.flipped_axis}
        else:
            can_move &= step.commutes_with_flip
            kept.append(step)
    return tuple(reversed(kept)), axes


def _write(data: memoryview, payload: torch.Tensor, offset: int, is_shared: bool) -> None:
    """Writing to shared memory's file spares a fault for each page, which would cost more than the copy."""
    written = 0
    if is_shared and torch.multiprocessing.get_sharing_strategy() == "file_descriptor":
        written = os.pwrite(payload.untyped_storage()._get_shared_fd(), data, offset)  # type: ignore[attr-defined]
    if written < len(data):
        payload.numpy().data[offset + written : offset + len(data)] = data[written:]


class _Packer:
    def __init__(self, destination: Destination, device_index: int | None) -> None:
        self.destination = destination
        self.packed = PackedBatches(device_index)
        self.length = 0
        self.contents: list[tuple[PayloadSlice, torch.Tensor | memoryview]] = []
        self.files: dict[int, PackedFile] = {}  # by the id of their Jpeg
        self.for_host: dict[tuple[tuple[int, ...], torch.dtype], dict[int, Record]] = {}

    def add(self, content: torch.Tensor | memoryview) -> PayloadSlice:
        dtype = content.dtype if isinstance(content, torch.Tensor) else torch.uint8
        piece = PayloadSlice(self.length, tuple(content.shape or ()), dtype)
        self.length = piece.end + -piece.end % _ALIGNMENT
        self.contents.append((piece, content))
        return piece

    def with_constants_placed(self, to_ship: Steps) -> Steps:
        """Uploading a constant by itself would make the host wait for the device."""
        constants, shipped = self.packed.constants, []
        for step in to_ship:
            if isinstance(step, steps.Erase):
                value, step = step.value, replace(step, value=_IN_PAYLOAD)
                constants[step] = self.add(torch.from_numpy(value))
            elif isinstance(step, steps.Normalize) and step not in constants:
                statistics = torch.tensor((step.mean, step.std), dtype=torch.float32, device="cpu")
                constants[step] = self.add(statistics.view(2, -1, 1, 1))
            shipped.append(step)
        return tuple(shipped)

    def add_to_file(self, sample: int, jpeg: Jpeg, image_steps: Steps, per_sample: Steps) -> set[int]:
        """Returns the axes along which the sample is still to be flipped, or declines."""
        restated = place.for_device(jpeg.size, image_steps, per_sample, self.destination.is_fast)
        if id(jpeg) not in self.files:
            self.destination.require_decodable(jpeg)
            self.files[id(jpeg)] = PackedFile(self.add(jpeg.without_trailer), jpeg.name, jpeg.size, [])
        own_steps, axes = _without_last_flips(restated)
        self.files[id(jpeg)].crops.append((sample, self.with_constants_placed(own_steps)))
        return axes

    def add_record(self, sample: int, record: Record, shape: tuple[int, ...]) -> tuple[Steps, set[int]]:
        per_sample, per_value, erasures = record.stages()
        if erasures:
            self.packed.erasures[sample] = self.with_constants_placed(erasures)
        if jpeg := record.source.jpeg:
            try:
                return per_value, self.add_to_file(sample, jpeg, record.image_steps, per_sample)
            except Declined as declined:
                report.note("sample", "host", reason=str(declined))
        shortened = record._replace(tensor_steps=per_sample)
        self.for_host.setdefault((shape, steps.dtype_after(per_sample, torch.uint8)), {})[sample] = shortened
        return per_value, set()

    def add_batch(self, batch: RecordBatch, first: int) -> None:
        samples = range(first, first + len(batch.items))
        alike: dict[tuple[Steps, torch.dtype], dict[int, set[int]]] = {}
        for sample, item in zip(samples, batch.items):
            if isinstance(item, Record):
                per_value, axes = self.add_record(sample, item, batch.shape)
                dtype = steps.dtype_after(item.stages().per_sample, torch.uint8)
            else:
                self.packed.computed[sample] = self.add(item)
                per_value, axes, dtype = (), set(), item.dtype
            alike.setdefault((per_value, dtype), {})[sample] = axes
        groups = []
        for (per_value, _), members in alike.items():
            flips = [
                (axis, self.add(torch.tensor([axis in axes for axes in members.values()], device="cpu")))
                for axis in set().union(*members.values())
            ]
            groups.append(SampleGroup(list(members), flips, self.with_constants_placed(per_value)))
        self.packed.layouts.append(BatchLayout(samples, groups))

    def compute_on_host(self) -> None:
        batches = [RecordBatch(list(records.values()), *kind) for kind, records in self.for_host.items()]
        for records, pixels in zip(self.for_host.values(), host_batch.compute(batches)):
            self.packed.computed.update(zip(records, map(self.add, pixels)))

    def seal(self, is_shared: bool) -> PackedBatches:
        payload = torch.empty(0 if is_shared else self.length, dtype=torch.uint8, device="cpu")
        if is_shared:
            payload.set_(torch.UntypedStorage._new_shared(self.length))
        for piece, content in self.contents:
            if isinstance(content, torch.Tensor):
                piece.within(payload).copy_(content)
            else:
                _write(content, payload, piece.offset, is_shared)
        self.packed.payload, self.packed.files = payload, list(self.files.values())
        return self.packed


def can_pack(batches: list[RecordBatch]) -> bool:
    """An NPU has no float64."""
    return not any(
        step.dtype_after(torch.uint8) is torch.float64
        for batch in batches
        for item in batch.items
        if isinstance(item, Record)
        for step in item.tensor_steps
    )


def pack(
    batches: list[RecordBatch], destination: Destination, device_index: int | None, in_worker: bool
) -> PackedBatches:
    packer, first = _Packer(destination, device_index), 0
    for batch in batches:
        packer.add_batch(batch, first)
        first += len(batch.items)
    packer.compute_on_host()
    return packer.seal(is_shared=in_worker)
