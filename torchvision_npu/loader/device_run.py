"""Turns packed batches into tensors on the device, beside the training stream.

    lead stream    upload --+                       +--> stack, flip, convert, normalise, erase --> done
    lane 1..n               +--> decode, own steps -+
    training       (the previous step of the model)                              waits for done --> batch

Neither the lead stream nor a lane ever waits for the training stream. The host waits once per collation,
for `done`, because that is the last moment at which a fault can be traced to a file.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from .. import report
from ..engines import Compressed, Declined, DeviceEngine, host, selection, stock
from ..records import jpeg
from ..records.jpeg import DAMAGED
from ..records.steps import Crop, Erase, Normalize, Resize, Step, Steps
from .device_pack import BatchLayout, PackedBatches, PackedFile, SampleGroup

_WHOLE_BATCH = "torch does it once for the whole batch"
_NAMES_SHOWN = 3

_queueing = threading.RLock()


@dataclass
class _Completion:
    """How one build ended. It holds no memory, so it can outlive an abandoned batch."""

    done: Any = None
    error: RuntimeError | None = None
    is_settled: bool = False

    def fail(self, error: RuntimeError) -> None:
        self.error = self.error or error.with_traceback(None)  # its frames would keep the workers alive

    def settle(self) -> None:
        if self.done is not None and not self.is_settled:
            try:
                self.done.synchronize()
            except RuntimeError as error:
                self.fail(error)
            self.is_settled = True


class _Streams:
    def __init__(self, engine: DeviceEngine, index: int) -> None:
        self.lead = engine.runtime.Stream(index)
        self.lanes = [engine.runtime.Stream(index) for _ in range(engine.lanes)]
        self.latest = _Completion()


_streams: dict[tuple[DeviceEngine, int], _Streams] = {}


def settle_all() -> None:
    """Takes any fault of a batch being built ahead, before a device-wide wait can report or swallow it."""
    with _queueing:
        for streams in _streams.values():
            streams.latest.settle()


def _runs(own_steps: Steps) -> Iterator[Steps]:
    """Each step alone, except that an engine may fuse a crop with the resize after it."""
    at = 0
    while at < len(own_steps):
        length = 2 if tuple(map(type, own_steps[at : at + 2])) == (Crop, Resize) else 1
        yield own_steps[at : at + length]
        at += length


class _Launcher:
    """Queues packed batches, whose payload is already on its way to the device."""

    def __init__(self, engine: DeviceEngine, packed: PackedBatches, payload: torch.Tensor) -> None:
        self.engine, self.packed, self.payload = engine, packed, payload
        self.samples = {sample: piece.within(payload) for sample, piece in packed.computed.items()}

    def with_torch(self, tensor: torch.Tensor, step: Step) -> torch.Tensor:
        if isinstance(step, Normalize):
            mean, std = self.packed.constants[step].within(self.payload).to(tensor.dtype)
            return tensor.sub(mean).div_(std)
        if isinstance(step, Erase):
            return self.erase(tensor.clone(), step)
        return stock.run(tensor, step)

    def erase(self, image: torch.Tensor, step: Erase) -> torch.Tensor:
        box = image[:, step.top : step.top + step.height, step.left : step.left + step.width]
        box.copy_(self.packed.constants[step].within(self.payload))
        return image

    def run(self, image: torch.Tensor, run: Steps) -> torch.Tensor:
        try:
            if image.is_floating_point() or isinstance(run[0], Erase):
                raise Declined("the engine would make the host wait for the values")
            return self.engine.run(image, run)
        except Declined as declined:
            reason = str(declined)
        for step in run:
            with report.declined(step.operation, reason):
                image = self.with_torch(image, step)
        return image

    def crop(self, file: PackedFile, image: torch.Tensor, reader: Any) -> None:
        for sample, own_steps in file.crops:
            result = image
            for run in _runs(own_steps):
                result = self.run(result, run)
            result.record_stream(reader)
            self.samples[sample] = result

    def decode(self, files: list[PackedFile], reader: Any) -> None:
        on_host = self.packed.payload
        compressed = [
            Compressed(file.data.within(on_host), file.data.within(self.payload), file.size) for file in files
        ]
        for file, image in zip(files, self.engine.decode_all(compressed)):
            self.crop(file, image, reader)

    def join_group(self, group: SampleGroup) -> torch.Tensor:
        batch = torch.stack([self.samples.pop(sample) for sample in group.samples])
        for axis, mask in group.flips:
            with report.declined("hflip" if axis == -1 else "vflip", _WHOLE_BATCH):
                batch = torch.where(mask.within(self.payload).view(-1, 1, 1, 1), batch.flip(axis), batch)
        for step in group.per_value:
            with report.declined(step.operation, _WHOLE_BATCH):
                batch = self.with_torch(batch, step)
        return batch

    def join(self, layout: BatchLayout) -> torch.Tensor:
        parts = [self.join_group(group) for group in layout.groups]
        if len(parts) == 1:
            batch = parts[0].contiguous()
        else:
            rows = {
                n: row for group, part in zip(layout.groups, parts) for n, row in zip(group.samples, part)
            }
            batch = torch.stack([rows[sample] for sample in layout.samples]).contiguous()
        for position, sample in enumerate(layout.samples):
            for step in self.packed.erasures.get(sample, ()):
                assert isinstance(step, Erase)
                with report.declined(step.operation, "torch writes only the box"):
                    self.erase(batch[position], step)
        return batch


class DeviceBuild:
    """Made in a worker around packed batches, and started and finished in the training process."""

    def __init__(self, packed: PackedBatches) -> None:
        self.packed = packed
        self._is_pinned = False
        self._completion: _Completion | None = None
        self._batches: list[torch.Tensor] = []
        self._from_host: dict[int, torch.Tensor] = {}  # the pixels of damaged files, by their index

    def pin(self) -> None:
        if not self._is_pinned:
            self.packed.payload, self._is_pinned = self.packed.payload.pin_memory(), True

    def _queue(self, engine: DeviceEngine, device: torch.device, streams: _Streams) -> None:
        self.pin()
        lead, files = streams.lead, self.packed.files
        launcher = _Launcher(engine, self.packed, self.packed.payload.to(device, non_blocking=True))
        for index, pixels in self._from_host.items():
            launcher.crop(files[index], pixels.to(device), lead)
        files = [file for index, file in enumerate(files) if index not in self._from_host]
        lanes = streams.lanes[: len(files)]
        uploaded = lead.record_event()
        try:
            for number, lane in enumerate(lanes):
                lane.wait_event(uploaded)
                with engine.runtime.stream(lane):
                    launcher.decode(files[number :: len(lanes)], lead)
        finally:  # the payload belongs to the lead stream, which must not reuse it under a lane
            for lane in lanes:
                lead.wait_event(lane.record_event())
        self._batches = [launcher.join(layout) for layout in self.packed.layouts]

    def start(self) -> _Completion:
        """Queues the work. A failure is kept for `finish`, since this may be a step ahead of the loop."""
        if self._completion:
            return self._completion
        engine = _engine()
        runtime, index = engine.runtime, self.packed.device_index
        device = torch.device(engine.device_type, runtime.current_device() if index is None else index)
        # The step that takes this batch may not be in the modes of the step that is running now.
        no_autocast, no_inference = torch.autocast(device.type, enabled=False), torch.inference_mode(False)
        with _queueing, runtime.device(device.index), no_autocast, no_inference:
            if (engine, device.index) not in _streams:
                _streams[engine, device.index] = _Streams(engine, device.index)
            streams = _streams[engine, device.index]
            streams.latest.settle()  # so that another batch's fault is never taken for this one's
            completion = streams.latest = _Completion()
            try:
                with runtime.stream(streams.lead):
                    self._queue(engine, device, streams)
            except RuntimeError as error:
                completion.fail(error)
            completion.done = streams.lead.record_event()
        self._completion = completion
        return completion

    def _decode_damaged_files_on_host(self) -> bool:
        """Pillow then gives its picture, or raises its error with the file's name."""
        for index, file in enumerate(self.packed.files):
            data = file.data.within(self.packed.payload).numpy().tobytes()
            if host.engine.is_damaged(jpeg.parse(data, file.name)):
                with report.declined("decode", DAMAGED):
                    pixels = np.array(jpeg.open_with_pillow(data, file.name))
                self._from_host[index] = torch.from_numpy(pixels).permute(2, 0, 1).contiguous()
        return bool(self._from_host)

    def finish(self, number: int) -> torch.Tensor:
        completion = self.start()
        with _queueing:
            completion.settle()
        if error := completion.error:
            self._completion, self._batches = None, []
            if not self._from_host and self._decode_damaged_files_on_host():
                return self.finish(number)
            names = [repr(file.name) for file in self.packed.files]
            shown = ", ".join(names[:_NAMES_SHOWN] + ["..."] * (len(names) > _NAMES_SHOWN))
            raise type(error)(f"{error}, while building the batch of [{shown}]") from error
        batch = self._batches[number]
        training = _engine().runtime.current_stream(batch.device.index)
        training.wait_event(completion.done)
        batch.record_stream(training)
        return batch


def _engine() -> DeviceEngine:
    engine = selection.choice().device_engine
    assert engine, "batches are packed only for a process that has a device engine"
    return engine


@dataclass
class PendingBatch:
    """One of a build's batches, in the place that its tensor will take."""

    build: DeviceBuild
    number: int

    def start(self) -> None:
        self.build.start()

    def finish(self) -> torch.Tensor:
        return self.build.finish(self.number)

    def pin_memory(self) -> PendingBatch:
        self.build.pin()
        return self


def pending_batches(packed: PackedBatches) -> list[PendingBatch]:
    build = DeviceBuild(packed)
    return [PendingBatch(build, number) for number in range(len(packed.layouts))]
