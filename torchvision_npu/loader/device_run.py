"""Turns packed batches into tensors on the device, beside the training stream.

    lead stream    upload --+--> decode, own steps --+--> join, flip, convert, normalise, erase
    up to 3 lanes           +--> decode, own steps --+                                        |
    host                       (the model's previous step)                        waits for the lead --> batch

None of these streams waits for the training stream. The host's one wait makes the batch safe to read on any
stream, and is the last moment at which a fault can be traced to a file.

A fault is permanent, and after an error in torch_npu's task queue later work is dropped in silence. So an
error is raised at once and again for every later batch. The wait is for a stream, because waiting for an
event whose record was dropped never ends.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from ..engines import DAMAGE_AND_CURE, DeviceEngine, Refused, host, selection
from ..records import jpeg
from . import script_streams
from .device_launch import Launcher
from .device_pack import PackedBatches

_NAMES_SHOWN = 3
_FILES_PER_STREAM = 2  # fewer do not repay a lane's events


def _listed(names: list[str]) -> str:
    return f"[{', '.join([*map(repr, names[:_NAMES_SHOWN]), *['...'] * (len(names) > _NAMES_SHOWN)])}]"


def _describe(packed: PackedBatches) -> str:
    if not packed.files:
        return "a batch that the host had decoded"
    damaged = [
        name
        for data, name, _ in packed.files
        if host.engine.is_damaged(jpeg.parse(data.within(packed.payload).numpy().tobytes(), name))
    ]
    cure = f". {_listed(damaged)} has {DAMAGE_AND_CURE}"
    return f"the batch of {_listed([file.name for file in packed.files])}{cure if damaged else ''}"


def _is_fatal(error: BaseException) -> bool:
    """Batch-size finders go on after running out of memory."""
    is_harmless = isinstance(error, Refused) or "out of memory" in str(error)
    return isinstance(error, RuntimeError) and not is_harmless


class _Device:
    """Our streams on one device, and what is known of its health."""

    def __init__(self, engine: DeviceEngine, index: int) -> None:
        self.engine, self.index = engine, index
        self.lock = threading.RLock()
        self.lead = engine.runtime.Stream(index)
        self._lanes: list[Any] = []
        self._in_flight: PackedBatches | None = None
        self._abandoned: Launcher | None = None
        self.failure = ""

    def _lanes_for(self, files: int) -> list[Any]:
        """The pool may hold only 8 streams, and HCCL draws on it too, so each is taken only when needed."""
        count = max(min(self.engine.streams, files // _FILES_PER_STREAM) - 1, 0)
        while len(self._lanes) < count:
            self._lanes.append(self.engine.runtime.Stream(self.index))
        return self._lanes[:count]

    @contextmanager
    def _naming(self, packed: PackedBatches) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            message = f"{error}, while building {_describe(packed)}"
            if _is_fatal(error):
                self.failure = message
            raise type(error)(message) from error

    def wait(self, only_for: PackedBatches | None = None) -> None:
        with self.lock:
            if self.failure:
                raise RuntimeError(f"the device cannot be used again in this process, after: {self.failure}")
            if (packed := self._in_flight) and (only_for is None or only_for is packed):
                with self._naming(packed):
                    self.lead.synchronize()
                self._in_flight = None

    def _order(self, first: Any, then: list[Any]) -> None:
        if then:
            event = first.record_event()
            for stream in then:
                stream.wait_event(event)

    def _queue(self, packed: PackedBatches, device: torch.device) -> list[torch.Tensor]:
        launcher = Launcher(self.engine, packed, packed.payload.to(device, non_blocking=True))
        lanes = self._lanes_for(len(packed.files))
        self._order(self.lead, lanes)
        try:
            for number, stream in enumerate([*lanes, self.lead] if packed.files else []):
                with self.engine.runtime.stream(stream):
                    launcher.decode(packed.files[number :: len(lanes) + 1])
            for lane in lanes:
                self._order(lane, [self.lead])
            batches = [launcher.join(layout) for layout in packed.layouts]
            self._order(self.lead, lanes)  # a lane must not reuse its samples' memory while they are joined
        except BaseException as error:
            if _is_fatal(error):  # nothing can be waited for, so the memory in use is never freed
                self._abandoned = launcher
            else:
                for stream in *lanes, self.lead:
                    stream.synchronize()
            raise
        return batches

    def build(self, packed: PackedBatches) -> list[torch.Tensor]:
        runtime, device = self.engine.runtime, torch.device(self.engine.device_type, self.index)
        # The step that takes this batch may not be in the modes of the step that is running now.
        no_autocast, no_inference = torch.autocast(device.type, enabled=False), torch.inference_mode(False)
        with self.lock, script_streams.ignored(), runtime.device(self.index), no_autocast, no_inference:
            self.wait()  # so that another batch's fault is never taken for this one's
            self._in_flight = packed
            with self._naming(packed), runtime.stream(self.lead):
                return self._queue(packed, device)

    def hand_over(self, batch: torch.Tensor) -> torch.Tensor:
        return script_streams.hand_over(batch, self.engine.runtime.current_stream(self.index))


_devices: dict[tuple[DeviceEngine, int], _Device] = {}


def wait_for_all() -> None:
    """Names the files behind a fault, before a device-wide wait can report or swallow it."""
    for device in list(_devices.values()):
        if not device.failure:
            device.wait()


def _device(index: int | None) -> _Device:
    engine = selection.choice().device_engine
    assert engine, "batches are packed only for a process that has a device engine"
    key = engine, selection.training_device(engine) if index is None else index
    return _devices.get(key) or _devices.setdefault(key, _Device(*key))


def upload(batch: torch.Tensor, device_index: int | None) -> torch.Tensor:
    """For a batch that is finished on the CPU."""
    device = _device(device_index)
    return device.hand_over(batch.to(torch.device(device.engine.device_type, device.index)))


class DeviceBuild:
    """Made in a worker around packed batches, and started and finished in the training process."""

    def __init__(self, packed: PackedBatches) -> None:
        self.packed = packed
        self._is_pinned = False
        self._device: _Device | None = None
        self._batches: list[torch.Tensor] = []

    def pin(self) -> None:
        if not self._is_pinned:
            self.packed.payload, self._is_pinned = self.packed.payload.pin_memory(), True

    def start(self) -> _Device:
        if self._device is None:
            device = _device(self.packed.device_index)
            with device.engine.runtime.device(device.index):  # pinning opens the thread's current device
                self.pin()
            self._batches, self._device = device.build(self.packed), device
        return self._device

    def finish(self, number: int) -> torch.Tensor:
        device = self.start()
        device.wait(only_for=self.packed)
        return device.hand_over(self._batches[number])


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
