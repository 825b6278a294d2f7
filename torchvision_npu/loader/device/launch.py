"""Queues the work that a worker has planned. It runs in the training thread, so it decides nothing."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from time import perf_counter

import torch

from ... import report
from ...engines import DeviceEngine, Launch, Queue, stock
from ...reasons import Cure, Reason
from ...records.steps import Erase, Resize, Step
from .pack import BatchLayout, PackedBatches, PackedFile, SampleGroup
from .plan import Operation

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

    def __init__(self, engine: DeviceEngine, packed: PackedBatches, payload: torch.Tensor) -> None:
        self.engine, self.packed, self.payload = engine, packed, payload
        self.samples: dict[int, torch.Tensor] = {}
        self.may_overshoot = False

    def _constant(self, step: Step) -> torch.Tensor:
        return self.packed.constants[step].within(self.payload)

    def _with_torch(self, tensor: torch.Tensor, step: Step) -> torch.Tensor:
        if constant := stock.ROWS[type(step)].constant:
            return constant.kernel(tensor, step, self._constant(step))
        return stock.run(tensor, step)

    def _crop(self, queue: Queue, image: torch.Tensor, operations: list[Operation]) -> torch.Tensor:
        for operation in operations:
            if isinstance(operation, Launch):
                image = queue.run(image, operation)
                continue
            started, (step, reason, defers_rounding) = perf_counter(), operation
            if defers_rounding:
                assert isinstance(step, Resize)
                image = stock.resize_unrounded(image, step)
                self.may_overshoot |= step.interpolation == "bicubic"
            else:
                image = self._with_torch(image, step)
            report.note(step.operation, report.STOCK, started, reason)
        return image.contiguous()  # a view would keep the whole picture

    def decode(self, files: list[PackedFile]) -> None:
        """Queues the files, and their samples' own steps, on the current stream."""
        with self.engine.queue(self.packed.payload, self.payload) as queue:
            for wave in _waves(files):
                for file, image in zip(wave, queue.decode([file.data for file in wave])):
                    for sample, operations, _ in file.samples:
                        self.samples[sample] = self._crop(queue, image, operations)

    def _join_decoded(self, group: SampleGroup) -> torch.Tensor:
        samples = [self.samples[sample] for sample in group.decoded]
        if any(sample.dtype != group.dtype for sample in samples):
            batch = torch.cat([sample.float() for sample in samples]).round_()
            if self.may_overshoot:
                batch.clamp_(0, 255)
        else:
            batch = torch.cat(samples)
        for axis, mask in group.flips:
            with report.declined("hflip" if axis == -1 else "vflip", _WHOLE_BATCH):
                batch = stock.quick_to_flip(batch)
                flipped = batch.flip(axis)
                batch = torch.where(mask.within(self.payload), flipped, batch) if mask else flipped
        return batch.to(group.dtype)

    def _join_group(self, group: SampleGroup) -> torch.Tensor:
        routes = [group.computed.within(self.payload)] if group.computed else []
        if group.decoded:
            routes.append(self._join_decoded(group))
        batch = interleaved(routes, group.is_decoded)
        for step in group.per_value:
            with report.declined(step.operation, _WHOLE_BATCH):
                batch = self._with_torch(batch, step)
        return batch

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
