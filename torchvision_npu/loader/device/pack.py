"""Packs batches for a device, in a process that never touches one.

Everything that the device needs lies in one payload, so that a batch costs one upload: JPEG files, the crops
that the host has computed, the weights of resizes, flip masks, and the constants of steps.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Union

import numpy as np
import torch

from ...engines import Compressed, Launch, stock
from ...pool import Pool, tensor_over
from ...records.program import Program
from ...records.steps import Erase, Step, Steps, StepT
from ...sources.jpeg_header import Jpeg, parse
from .. import host_batch
from ..record_batch import RecordBatch
from . import chunks, place
from .plan import SamplePlan, TorchStep
from .resize import ExactResize, Slot, StackShape, Weights, overshoots

_ALIGNMENT = 64  # DVPP needs 32
_IN_PAYLOAD = np.empty(0, np.float32)

_Item = Union[Program, torch.Tensor]
PackedOperation = Union[Launch, TorchStep, Slot]


class PayloadSlice(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape) * self.dtype.itemsize

    def within(self, payload: torch.Tensor) -> torch.Tensor:
        return payload[self.offset : self.end].view(self.dtype).view(self.shape)


class PackedSample(NamedTuple):
    number: int
    operations: list[PackedOperation]  # for the device
    steps: tuple[Steps, Steps]  # its program's pixel steps and per-sample steps, for the host


class PackedFile(NamedTuple):
    data: Compressed
    name: str
    samples: list[PackedSample]


class PackedStack(NamedTuple):
    shape: StackShape
    weights: list[PayloadSlice]  # the fields of `Weights`
    clips: bool


class Chunk(NamedTuple):
    files: list[PackedFile]
    stacks: list[PackedStack]


class SampleGroup(NamedTuple):
    """The samples of a batch that end in the same steps. Nearly always a batch is one group."""

    dtype: torch.dtype  # before those steps
    per_value: Steps
    is_decoded: list[bool]  # for each sample, in order: whether the device computes it
    computed: PayloadSlice | None  # the host's samples, already stacked
    decoded: list[int]  # the numbers of the others
    flips: list[tuple[int, PayloadSlice | None]]  # an axis, and which of those are flipped; None is all


class BatchLayout(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    cls: type
    groups: list[SampleGroup]
    group_of: list[int]  # for each sample
    erasures: list[tuple[int, Step]]  # after the sample's position in the batch


@dataclass
class PackedBatches:
    """The batches of one collation. They travel together, so that a file with many crops is decoded once."""

    device_index: int | None  # from `set_accelerate_npu`
    why_device: str
    stock_bytes: int  # that the finished batches take
    payload: torch.Tensor = field(init=False)
    layouts: list[BatchLayout] = field(default_factory=list)
    files: list[PackedFile] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)  # of the same files
    constants: dict[Step, PayloadSlice] = field(default_factory=dict)
    operators: set[str] = field(default_factory=set)  # they are planned before the chip is known
    relies_on: set[str] = field(default_factory=set)  # and before its trial
    is_pinned: bool = False

    def pin(self, *args: Any, **kwargs: Any) -> None:
        if not self.is_pinned:
            self.payload, self.is_pinned = self.payload.pin_memory(*args, **kwargs), True

    def jpeg(self, file: PackedFile) -> Jpeg:
        return parse(file.data.within(self.payload).numpy().tobytes(), file.name)


class _Packer:
    def __init__(self, plans: dict[int, SamplePlan], packed: PackedBatches) -> None:
        self.plans, self.packed = plans, packed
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

    def with_constants_placed(self, step: StepT, dtype: torch.dtype | None = None) -> StepT:
        """With `dtype`, the host casts them, as it does on stock."""
        constant = stock.ROWS[type(step)].constant
        if constant and step not in self.packed.constants:
            value = self.add_constant(constant.make(step).to(dtype))
            if isinstance(step, Erase):  # its value may be as large as the image, so it is sent only once
                step = step.replace(value=_IN_PAYLOAD)
            self.packed.constants[step] = value
        return step

    def add_sample(self, sample: int, program: Program) -> None:
        jpeg = program.source.jpeg
        assert jpeg
        if id(jpeg) not in self.files:
            data = memoryview(jpeg.data)
            offset = self.reserve((len(data),), torch.uint8).offset
            self.compressed.append((offset, data))
            self.files[id(jpeg)] = PackedFile(Compressed(offset, len(data), jpeg.size), jpeg.name, [])
        self.files[id(jpeg)].samples.append(
            PackedSample(sample, [], (program.pixel_steps, program.per_sample))
        )
        self.packed.relies_on |= self.plans[sample].relies_on

    def add_chunk(self, files: list[PackedFile]) -> None:
        """Gives their samples their operations."""
        samples = [sample for file in files for sample in file.samples]
        shapes = self.stacks_of(samples)
        members: list[list[ExactResize]] = [[] for _ in shapes]
        for sample in samples:
            stacks = iter(members)
            for each in self.plans[sample.number].operations:
                if isinstance(each, ExactResize):
                    (stack := next(stacks)).append(each)
                    sample.operations.append(each.slot(len(stack) - 1))
                elif isinstance(each, TorchStep):
                    sample.operations.append(each._replace(step=self.with_constants_placed(each.step)))
                else:
                    sample.operations.append(each)
                    self.packed.operators.add(each.operator)
        packed_stacks = [
            PackedStack(shape, [self.add_constant(it) for it in Weights.of(stack, shape)], overshoots(stack))
            for stack, shape in zip(members, shapes)
        ]
        self.packed.chunks.append(Chunk(files, packed_stacks))

    def stacks_of(self, samples: list[PackedSample]) -> chunks.Stacks:
        return chunks.stacks_of(self.plans[sample.number].operations for sample in samples)

    def add_chunks(self) -> None:
        files = self.packed.files = list(self.files.values())
        for numbers in chunks.chunked([self.stacks_of(file.samples) for file in files]):
            self.add_chunk([files[number] for number in numbers])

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
        layout = BatchLayout((len(batch.items), *batch.shape), batch.dtype, batch.cls, [], [], [])
        for position, item in enumerate(batch.items):
            if isinstance(item, Program):
                for step in item.erasures:
                    layout.erasures.append((position, self.with_constants_placed(step, batch.dtype)))
                if item.dtype_before_tail != torch.uint8 and first + position not in self.plans:
                    # No table can show that a device converts these values as the host does.
                    item = Program(item.source, item.pixel_steps, item.per_sample + item.per_value)
                kind, item = (item.dtype_before_tail, item.per_value), item.without_tail()
                if first + position in self.plans:
                    self.add_sample(first + position, item)
            else:
                kind = item.dtype, ()
            number, members = alike.setdefault(kind, (len(alike), {}))
            members[first + position] = item
            layout.group_of.append(number)
        layout.groups.extend(self.add_group(items, batch.shape, *kind) for kind, (_, items) in alike.items())
        self.packed.layouts.append(layout)

    def seal(self, sender: Pool | None) -> PackedBatches:
        """Whole files may be larger than stock's batch, so they stay out of /dev/shm under any strategy."""
        storage = sender.shared(self.length) if sender else None
        if storage is None:
            storage = torch.UntypedStorage(self.length, device="cpu")
        payload = tensor_over(storage, (self.length,), (1,), torch.uint8)
        for offset, data in self.compressed:
            payload.numpy().data[offset : offset + len(data)] = data
        host_batch.fill([(items, piece.within(payload)) for piece, items in self.for_host])
        self.packed.payload = payload
        return self.packed


def can_pack(batches: list[RecordBatch]) -> bool:
    """An NPU has no float64."""
    return not any(
        step.dtype_after(torch.uint8) is torch.float64
        for batch in batches
        for item in batch.items
        if isinstance(item, Program)
        for step in item.tensor_steps
    )


def pack(
    batches: list[RecordBatch], destination: place.Destination, device_index: int | None, sender: Pool | None
) -> PackedBatches:
    """Samples are numbered through all the batches."""
    packed = PackedBatches(device_index, destination.why_device, sum(batch.nbytes for batch in batches))
    packer, first = _Packer(place.place(batches, destination, host_batch.threads()), packed), 0
    for batch in batches:
        packer.add_batch(batch, first)
        first += len(batch.items)
    packer.add_chunks()
    return packer.seal(sender)
