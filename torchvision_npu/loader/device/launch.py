"""Queues the work that a worker has planned. It runs in the training thread, so it decides nothing."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from time import perf_counter

import torch

from ... import report
from ...engines import DeviceEngine, Launch, Queue, stock
from ...reasons import Cure, Reason
from ...records.steps import Erase, Step, Steps
from .conversions import Conversions
from .pack import BatchLayout, Chunk, PackedBatches, PackedFile, PackedOperation, PackedStack, SampleGroup
from .resize import Slot, Stack, Weights, taken_from

_WHOLE_BATCH = Reason("torch does it once for the whole batch", Cure.NONE_NEEDED)
_ONLY_THE_BOX = Reason("torch writes only the box", Cure.NONE_NEEDED)
_MOST_DECODED_PIXELS = 32 << 20  # at once, on one stream


def interleaved(tensors: Sequence[torch.Tensor], source_of: Sequence[int]) -> torch.Tensor:
    """Joins the tensors' rows, each from the tensor that `source_of` names, in one copy."""
    if len(tensors) == 1:
        return tensors[0]
    runs, taken = [], [0] * len(tensors)
    for source, run in groupby(source_of):
        start = taken[source]
        taken[source] += len(list(run))
        runs.append(tensors[source][start : taken[source]])
    return torch.cat(runs)


def _waves(files: list[PackedFile]) -> list[list[PackedFile]]:
    """A launch waits for torch_npu to pass on every earlier operation, so files are decoded in runs."""
    waves: list[list[PackedFile]] = []
    room = 0
    for file in files:
        pixels = file.data.size[0] * file.data.size[1]
        if pixels > room:
            waves.append([])
            room = _MOST_DECODED_PIXELS
        waves[-1].append(file)
        room -= pixels
    return waves


class Launcher:
    """For packed batches whose payload is already on its way to the device. Samples are [1, C, H, W]."""

    def __init__(
        self, engine: DeviceEngine, packed: PackedBatches, payload: torch.Tensor, conversions: Conversions
    ) -> None:
        self.engine, self.packed, self.payload, self.conversions = engine, packed, payload, conversions
        self.samples: dict[int, torch.Tensor] = {}
        self.has_unresized = False  # such a sample is in the memory of the stream that decoded it
        self._stack: Stack | None = None
        self._in_stack: list[tuple[int, Slot, list[PackedOperation]]] = []  # with what follows the resize

    def _constant(self, step: Step) -> torch.Tensor:
        return self.packed.constants[step].within(self.payload)

    def _with_torch(self, tensor: torch.Tensor, step: Step) -> torch.Tensor:
        if constant := stock.ROWS[type(step)].constant:
            return constant.kernel(tensor, step, self._constant(step))
        return stock.run(tensor, step)

    def _advance(
        self, queue: Queue, sample: int, image: torch.Tensor, operations: list[PackedOperation]
    ) -> None:
        """As far as the sample's next resize, which waits for those of the chunk's other samples."""
        for at, operation in enumerate(operations):
            if isinstance(operation, Slot):
                assert self._stack
                self._stack.put(image, operation)
                self._in_stack.append((sample, operation, operations[at + 1 :]))
                return
            if isinstance(operation, Launch):
                image = queue.run(image, operation)
            else:
                with report.declined(operation.step.operation, operation.reason):
                    image = self._with_torch(image, operation.step)
        self.samples[sample] = image

    def _open(self, stacks: list[PackedStack]) -> None:
        self._stack = Stack(stacks[0].shape, self.payload.device) if stacks else None

    def begin(self, chunk: Chunk) -> None:
        self._open(chunk.stacks)

    def decode(self, files: list[PackedFile]) -> None:
        """Queues some of the chunk's files, and their samples' first steps, on the current stream."""
        with self.engine.queue(self.packed.payload, self.payload) as queue:
            for wave in _waves(files):
                for file, image in zip(wave, queue.decode([file.data for file in wave])):
                    for sample, operations, _ in file.samples:
                        self._advance(queue, sample, image, operations)
                        if sample in self.samples:  # a view would keep the whole picture
                            self.samples[sample], self.has_unresized = self.samples[sample].contiguous(), True

    def finish(self, chunk: Chunk) -> None:
        """Queues its resizes, and the steps after them."""
        for number, (_, slices, clips) in enumerate(chunk.stacks, 1):
            assert self._stack
            started, due, self._in_stack = perf_counter(), self._in_stack, []
            resized = self._stack.resized(Weights(*(each.within(self.payload) for each in slices)), clips)
            report.note("resize", "torch", started, calls=len(due))
            self._open(chunk.stacks[number:])
            with self.engine.queue(self.packed.payload, self.payload) as queue:
                for sample, slot, operations in due:
                    self._advance(queue, sample, taken_from(resized, slot), operations)

    def _join_decoded(self, group: SampleGroup) -> torch.Tensor:
        batch = torch.cat([self.samples[sample] for sample in group.decoded])
        for axis, mask in group.flips:
            with report.declined("hflip" if axis == -1 else "vflip", _WHOLE_BATCH):
                batch = stock.quick_to_flip(batch)
                flipped = batch.flip(axis)
                batch = torch.where(mask.within(self.payload), flipped, batch) if mask else flipped
        return batch.to(group.dtype)

    def _convert(self, batch: torch.Tensor, steps: Steps) -> torch.Tensor:
        for step in steps:
            with report.declined(step.operation, _WHOLE_BATCH):
                batch = self._with_torch(batch, step)
        return batch

    def _join_group(self, group: SampleGroup) -> torch.Tensor:
        routes = [group.computed.within(self.payload)] if group.computed else []
        if group.decoded:
            routes.append(self._join_decoded(group))
        batch = interleaved(routes, group.is_decoded)
        if group.per_value and group.dtype == torch.uint8:
            return self.conversions.run(batch, group.per_value, self._convert)
        return self._convert(batch, group.per_value)  # only under `fast` do floats have steps left

    def join(self, layout: BatchLayout) -> torch.Tensor:
        batch = interleaved([self._join_group(group) for group in layout.groups], layout.group_of)
        first, *others = layout.groups
        is_in_payload = not (others or first.decoded or first.per_value)
        batch = batch.clone() if is_in_payload else batch.contiguous()
        for position, step in layout.erasures:
            assert isinstance(step, Erase)
            with report.declined(step.operation, _ONLY_THE_BOX):
                stock.erase_in_place(batch[position], step, self._constant(step))
        return batch
