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

from .. import report, steps
from ..steps import Size, Step, Steps
from . import Declined, translation
from .host import batches as host
from .host.sources import JpegSource
from .jpeg import Jpeg
from .record import Batch, Record

_ALIGNMENT = 64  # DVPP needs 32
_FLIPPED_AXES: dict[type[Step], int] = {steps.HorizontalFlip: -1, steps.VerticalFlip: -2}
_PLACE_PIXELS = (
    steps.Crop,
    steps.Resize,
    steps.Pad,
    steps.Warp,
    steps.Erase,
)  # a flip commutes with the rest
_IN_PAYLOAD = np.empty(0, np.float32)


class Destination(NamedTuple):
    """What a worker is told about the training process's engine."""

    require_decodable: Callable[[Jpeg], None]
    is_fast: bool


class Piece(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape) * self.dtype.itemsize

    def within(self, payload: torch.Tensor) -> torch.Tensor:
        return payload[self.offset : self.end].view(self.dtype).view(self.shape)


class File(NamedTuple):
    data: Piece
    name: str
    size: Size
    crops: list[tuple[int, Steps]]  # each sample that comes from it: its number, and its own steps


class Group(NamedTuple):
    """The samples of a batch that end in the same steps. Nearly always a batch is one group."""

    samples: list[int]
    flips: list[tuple[int, Piece]]  # an axis, and which samples are flipped along it
    per_value: Steps


class Layout(NamedTuple):
    samples: range  # samples are numbered through the whole shipment
    groups: list[Group]


@dataclass
class Shipment:
    """The batches of one collation. They travel together, so that a file with many crops is decoded once."""

    device_index: int | None
    payload: torch.Tensor = field(init=False)
    layouts: list[Layout] = field(default_factory=list)
    files: list[File] = field(default_factory=list)
    computed: dict[int, Piece] = field(default_factory=dict)  # by sample
    erasures: dict[int, Steps] = field(default_factory=dict)
    constants: dict[Step, Piece] = field(default_factory=dict)


def _without_last_flips(own_steps: Steps) -> tuple[Steps, set[int]]:
    kept: list[Step] = []
    axes: set[int] = set()
    can_move = True
    for step in reversed(own_steps):
        if can_move and type(step) in _FLIPPED_AXES:
            axes ^= {_FLIPPED_AXES[type(step)]}
        else:
            can_move &= not isinstance(step, _PLACE_PIXELS)
            kept.append(step)
    return tuple(reversed(kept)), axes


def _dtype_after(tensor_steps: Steps) -> torch.dtype:
    dtype = torch.uint8
    for step in tensor_steps:
        dtype = getattr(step, "dtype", dtype)
    return dtype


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
        self.shipment = Shipment(device_index)
        self.length = 0
        self.contents: list[tuple[Piece, torch.Tensor | memoryview]] = []
        self.files: dict[int, File] = {}  # by the id of their source
        self.for_host: dict[tuple[tuple[int, ...], torch.dtype], dict[int, Record]] = {}

    def place(self, content: torch.Tensor | memoryview) -> Piece:
        dtype = content.dtype if isinstance(content, torch.Tensor) else torch.uint8
        piece = Piece(self.length, tuple(content.shape or ()), dtype)
        self.length = piece.end + -piece.end % _ALIGNMENT
        self.contents.append((piece, content))
        return piece

    def with_constants_placed(self, to_ship: Steps) -> Steps:
        """Uploading a constant by itself would make the host wait for the device."""
        constants, shipped = self.shipment.constants, []
        for step in to_ship:
            if isinstance(step, steps.Erase):
                value, step = step.value, replace(step, value=_IN_PAYLOAD)
                constants[step] = self.place(torch.from_numpy(value))
            elif isinstance(step, steps.Normalize) and step not in constants:
                statistics = torch.tensor((step.mean, step.std), dtype=torch.float32, device="cpu")
                constants[step] = self.place(statistics.view(2, -1, 1, 1))
            shipped.append(step)
        return tuple(shipped)

    def add_to_file(self, sample: int, source: JpegSource, image_steps: Steps, per_sample: Steps) -> set[int]:
        """Returns the axes along which the sample is still to be flipped, or declines."""
        restated = translation.for_device(source.size, image_steps, per_sample, self.destination.is_fast)
        if id(source) not in self.files:
            jpeg = source.jpeg
            self.destination.require_decodable(jpeg)
            self.files[id(source)] = File(self.place(jpeg.without_trailer), jpeg.name, jpeg.size, [])
        own_steps, axes = _without_last_flips(restated)
        self.files[id(source)].crops.append((sample, self.with_constants_placed(own_steps)))
        return axes

    def add_record(self, sample: int, record: Record, shape: tuple[int, ...]) -> tuple[Steps, set[int]]:
        per_sample, per_value, erasures = record.stages()
        if erasures:
            self.shipment.erasures[sample] = self.with_constants_placed(erasures)
        if isinstance(record.source, JpegSource):
            try:
                return per_value, self.add_to_file(sample, record.source, record.image_steps, per_sample)
            except Declined as declined:
                report.note("sample", "host", reason=str(declined))
        shortened = record._replace(tensor_steps=per_sample)
        self.for_host.setdefault((shape, _dtype_after(per_sample)), {})[sample] = shortened
        return per_value, set()

    def add_batch(self, batch: Batch, first: int) -> None:
        samples = range(first, first + len(batch.items))
        alike: dict[tuple[Steps, torch.dtype], dict[int, set[int]]] = {}
        for sample, item in zip(samples, batch.items):
            if isinstance(item, Record):
                per_value, axes = self.add_record(sample, item, batch.shape)
                dtype = _dtype_after(item.stages().per_sample)
            else:
                self.shipment.computed[sample] = self.place(item)
                per_value, axes, dtype = (), set(), item.dtype
            alike.setdefault((per_value, dtype), {})[sample] = axes
        groups = []
        for (per_value, _), members in alike.items():
            flips = [
                (axis, self.place(torch.tensor([axis in axes for axes in members.values()], device="cpu")))
                for axis in set().union(*members.values())
            ]
            groups.append(Group(list(members), flips, self.with_constants_placed(per_value)))
        self.shipment.layouts.append(Layout(samples, groups))

    def compute_on_host(self) -> None:
        batches = [Batch(list(records.values()), *kind) for kind, records in self.for_host.items()]
        for records, pixels in zip(self.for_host.values(), host.run(batches, in_worker=False, pinned=False)):
            assert isinstance(pixels, torch.Tensor)
            self.shipment.computed.update(zip(records, map(self.place, pixels)))

    def seal(self, is_shared: bool) -> Shipment:
        payload = torch.empty(0 if is_shared else self.length, dtype=torch.uint8, device="cpu")
        if is_shared:
            payload.set_(torch.UntypedStorage._new_shared(self.length))
        for piece, content in self.contents:
            if isinstance(content, torch.Tensor):
                piece.within(payload).copy_(content)
            else:
                _write(content, payload, piece.offset, is_shared)
        self.shipment.payload, self.shipment.files = payload, list(self.files.values())
        return self.shipment


def can_pack(batches: list[Batch]) -> bool:
    """An NPU has no float64."""
    return not any(
        getattr(step, "dtype", None) is torch.float64
        for batch in batches
        for item in batch.items
        if isinstance(item, Record)
        for step in item.tensor_steps
    )


def pack(
    batches: list[Batch], destination: Destination, device_index: int | None, in_worker: bool
) -> Shipment:
    packer, first = _Packer(destination, device_index), 0
    for batch in batches:
        packer.add_batch(batch, first)
        first += len(batch.items)
    packer.compute_on_host()
    return packer.seal(is_shared=in_worker)
