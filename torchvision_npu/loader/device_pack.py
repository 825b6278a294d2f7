"""Packs batches for a device, in a process that never touches one.

Everything that the device needs lies in one payload, so that a batch costs one upload: JPEG files, the crops
that the host has computed, flip masks, and the constants of steps.
"""

from __future__ import annotations

import math
import os
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar, Union

import numpy as np
import torch

from ..engines import Compressed, stock
from ..records import steps
from ..records.jpeg import Jpeg
from ..records.record import Record
from ..records.steps import Erase, Step, Steps
from . import host_batch, place, recycling
from .device_plan import Operation, SamplePlan, TorchStep
from .record_batch import RecordBatch

_ALIGNMENT = 64  # DVPP needs 32
_IN_PAYLOAD = np.empty(0, np.float32)

_Item = Union[Record, torch.Tensor]
StepT = TypeVar("StepT", bound=Step)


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
    data: Compressed
    name: str
    crops: list[tuple[int, list[Operation]]]  # each sample that comes from it, by its number


class SampleGroup(NamedTuple):
    """The samples of a batch that end in the same steps. Nearly always a batch is one group."""

    dtype: torch.dtype  # before those steps
    per_value: Steps
    is_decoded: list[bool]  # for each sample, in order: whether the device computes it
    computed: PayloadSlice | None  # the host's samples, already stacked
    decoded: list[int]  # the numbers of the others
    flips: list[tuple[int, PayloadSlice | None]]  # an axis, and which of those are flipped; None is all


class BatchLayout(NamedTuple):
    groups: list[SampleGroup]
    group_of: list[int]  # for each sample
    erasures: list[tuple[int, Step]]  # after the sample's position in the batch


@dataclass
class PackedBatches:
    """The batches of one collation. They travel together, so that a file with many crops is decoded once."""

    device_index: int | None
    payload: torch.Tensor = field(init=False)
    layouts: list[BatchLayout] = field(default_factory=list)
    files: list[PackedFile] = field(default_factory=list)
    constants: dict[Step, PayloadSlice] = field(default_factory=dict)


def _write(data: memoryview, payload: torch.Tensor, offset: int, is_shared: bool) -> None:
    """Writing to shared memory's file spares a fault for each page, which would cost more than the copy."""
    written = 0
    if is_shared and torch.multiprocessing.get_sharing_strategy() == "file_descriptor":
        written = os.pwrite(payload.untyped_storage()._get_shared_fd(), data, offset)  # type: ignore[attr-defined]
    if written < len(data):
        payload.numpy().data[offset + written : offset + len(data)] = data[written:]


class _Packer:
    def __init__(self, plans: dict[int, SamplePlan], device_index: int | None) -> None:
        self.plans = plans
        self.packed = PackedBatches(device_index)
        self.length = 0
        self.files: dict[int, PackedFile] = {}  # by the id of their Jpeg
        self.compressed: list[tuple[int, memoryview]] = []  # after their offset
        self.for_host: list[tuple[PayloadSlice, list[_Item]]] = []

    def reserve(self, shape: tuple[int, ...], dtype: torch.dtype) -> PayloadSlice:
        piece = PayloadSlice(self.length, shape, dtype)
        self.length = piece.end + -piece.end % _ALIGNMENT
        return piece

    def add_constant(self, value: torch.Tensor) -> PayloadSlice:
        piece = self.reserve(tuple(value.shape), value.dtype)
        self.for_host.append((piece._replace(shape=(1, *piece.shape)), [value]))
        return piece

    def with_constants_placed(self, step: StepT) -> StepT:
        constant = stock.ROWS[type(step)].constant
        if constant and step not in self.packed.constants:
            value = self.add_constant(constant.make(step))
            if isinstance(step, Erase):  # its value may be as large as the image, so it is sent only once
                step = replace(step, value=_IN_PAYLOAD)
            self.packed.constants[step] = value
        return step

    def add_crop(self, sample: int, jpeg: Jpeg) -> None:
        if id(jpeg) not in self.files:
            data = memoryview(jpeg.data)
            offset = self.reserve((len(data),), torch.uint8).offset
            self.compressed.append((offset, data))
            self.files[id(jpeg)] = PackedFile(Compressed(offset, len(data), jpeg.size), jpeg.name, [])
        operations = [
            each._replace(step=self.with_constants_placed(each.step)) if isinstance(each, TorchStep) else each
            for each in self.plans[sample].operations
        ]
        self.files[id(jpeg)].crops.append((sample, operations))

    def add_flips(self, decoded: list[int]) -> list[tuple[int, PayloadSlice | None]]:
        flips: list[tuple[int, PayloadSlice | None]] = []
        for axis in -1, -2:
            flipped = [axis in self.plans[sample].flipped_axes for sample in decoded]
            if any(flipped):
                mask = torch.tensor(flipped, device="cpu").view(-1, 1, 1, 1)
                flips.append((axis, None if all(flipped) else self.add_constant(mask)))
        return flips

    def add_group(
        self, items: dict[int, _Item], shape: tuple[int, ...], dtype: torch.dtype, per_value: Steps
    ) -> SampleGroup:
        decoded = [sample for sample in items if sample in self.plans]
        computed = None
        if for_host := [item for sample, item in items.items() if sample not in self.plans]:
            computed = self.reserve((len(for_host), *shape), dtype)
            self.for_host.append((computed, for_host))
        per_value = tuple(map(self.with_constants_placed, per_value))
        is_decoded = [sample in self.plans for sample in items]
        return SampleGroup(dtype, per_value, is_decoded, computed, decoded, self.add_flips(decoded))

    def add_batch(self, batch: RecordBatch, first: int) -> None:
        alike: dict[tuple[torch.dtype, Steps], tuple[int, dict[int, _Item]]] = {}
        layout = BatchLayout([], [], [])
        for position, item in enumerate(batch.items):
            if isinstance(item, Record):
                per_sample, per_value, erasures = item.stages()
                layout.erasures.extend((position, self.with_constants_placed(step)) for step in erasures)
                kind = steps.dtype_after(per_sample, torch.uint8), per_value
                if first + position in self.plans:
                    assert item.source.jpeg
                    self.add_crop(first + position, item.source.jpeg)
                item = item._replace(tensor_steps=per_sample)
            else:
                kind = item.dtype, ()
            number, members = alike.setdefault(kind, (len(alike), {}))
            members[first + position] = item
            layout.group_of.append(number)
        layout.groups.extend(self.add_group(items, batch.shape, *kind) for kind, (_, items) in alike.items())
        self.packed.layouts.append(layout)

    def seal(self, is_shared: bool) -> PackedBatches:
        if is_shared:
            payload = recycling.over(recycling.shared_storage(self.length), (self.length,), torch.uint8)
        else:
            payload = torch.empty(self.length, dtype=torch.uint8, device="cpu")
        for offset, data in self.compressed:
            _write(data, payload, offset, is_shared)
        host_batch.fill([(items, piece.within(payload)) for piece, items in self.for_host])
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
    batches: list[RecordBatch], destination: place.Destination, device_index: int | None, in_worker: bool
) -> PackedBatches:
    """Samples are numbered through all the batches."""
    items = [item for batch in batches for item in batch.items]
    packer, first = _Packer(place.place(items, destination, host_batch.threads()), device_index), 0
    for batch in batches:
        packer.add_batch(batch, first)
        first += len(batch.items)
    return packer.seal(in_worker)
