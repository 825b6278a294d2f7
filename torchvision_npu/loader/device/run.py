"""Turns packed batches into tensors on the device, beside the training stream.

                          <-------- for each chunk -------->
    lead stream    upload --+--> decode, steps --+--> resize --> join, flip, convert, erase
    up to 3 lanes           +--> decode, steps --+                                       |
    host                       (the model's previous step)                       waits for the lead
    script's stream                                                                      +--> copy

None of these streams waits for the training stream. The host's one wait makes the batch safe to read on any
stream, and is the last moment at which a fault can be traced to a file. The script gets a copy, because a
tensor that it has moved belongs to its own stream's memory, and it may count on that.

A fault lasts until the device is restarted, and after an error in torch_npu's task queue later work is
dropped in silence. So an error is raised at once, and every later batch is refused until then. The wait is
for a stream, because waiting for an event whose record was dropped never ends.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Callable

import torch

from ... import report
from ...engines import DAMAGE_AND_CURE, DeviceEngine, Refused
from ...engines.host import engine as host
from .conversions import Conversions
from .launch import Launcher
from .pack import Chunk, PackedBatches

Copy = Callable[[torch.Tensor], torch.Tensor]

_NAMES_SHOWN = 3
_FILES_PER_STREAM = 2  # fewer do not repay a lane's events


def _listed(names: list[str]) -> str:
    return f"[{', '.join([*map(repr, names[:_NAMES_SHOWN]), *['...'] * (len(names) > _NAMES_SHOWN)])}]"


def _describe(packed: PackedBatches) -> str:
    if not packed.files:
        return "a batch that the host had decoded"
    damaged = [file.name for file in packed.files if host.is_damaged(packed.jpeg(file))]
    cure = f". {_listed(damaged)} has {DAMAGE_AND_CURE}"
    return f"the batch of {_listed([file.name for file in packed.files])}{cure if damaged else ''}"


def _is_fatal(error: BaseException) -> bool:
    """Batch-size finders go on after running out of memory."""
    is_harmless = isinstance(error, Refused) or "out of memory" in str(error)
    return isinstance(error, RuntimeError) and not is_harmless


class Device:
    """Our streams on one device, and what is known of its health."""

    def __init__(self, engine: DeviceEngine, index: int) -> None:
        self.engine, self.index = engine, index
        self.lock = threading.RLock()
        self.lead = engine.runtime.Stream(index)
        self._lanes: list[Any] = []
        self._conversions = Conversions()
        self._in_flight: PackedBatches | None = None
        self._abandoned: Launcher | None = None
        self.failure = ""  # the batch that met it
        self.untold = ""  # its error, if the script may not have got it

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
            batch = _describe(packed)
            if _is_fatal(error):
                self.failure = batch
            raise type(error)(f"{error}, while building {batch}") from error

    def wait(self, only_for: PackedBatches | None = None) -> None:
        with self.lock:
            if untold := self.untold:
                self.untold = ""
                raise RuntimeError(untold)
            if self.failure:  # without the error's words, which would set off a cluster's handlers again
                raise RuntimeError(f"the device needs a restart, since it failed at {self.failure}")
            if (packed := self._in_flight) and (only_for is None or only_for is packed):
                with self._naming(packed):
                    self.lead.synchronize()
                self._in_flight = None

    def _order(self, first: Any, then: list[Any]) -> None:
        if then:
            event = first.record_event()
            for stream in then:
                stream.wait_event(event)

    def _queue_chunk(self, launcher: Launcher, chunk: Chunk) -> None:
        lanes = self._lanes_for(len(chunk.files))
        launcher.begin(chunk)
        self._order(self.lead, lanes)
        for number, stream in enumerate([*lanes, self.lead]):
            with self.engine.runtime.stream(stream):
                launcher.decode(chunk.files[number :: len(lanes) + 1])
        for lane in lanes:
            self._order(lane, [self.lead])
        launcher.finish(chunk)

    def _queue(self, packed: PackedBatches, device: torch.device) -> list[torch.Tensor]:
        payload = packed.payload.to(device, non_blocking=True)
        launcher = Launcher(self.engine, packed, payload, self._conversions)
        lanes = self._lanes_for(len(packed.files))
        try:
            for chunk in packed.chunks:
                self._queue_chunk(launcher, chunk)
            batches = [launcher.join(layout) for layout in packed.layouts]
            if launcher.has_unresized:  # a lane must not reuse their memory while they are joined
                self._order(self.lead, lanes)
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
        with self.lock, runtime.device(self.index), no_autocast, no_inference:
            self.wait()  # so that another batch's fault is never taken for this one's
            packed.pin()  # only here, since that opens the thread's current device
            self._in_flight = packed
            if samples := sum(len(file.samples) for file in packed.files):
                report.note("sample", self.engine.name, reason=packed.why_device, calls=samples)
            with self._naming(packed), runtime.stream(self.lead):
                return self._queue(packed, device)

    def hand_over(self, batch: torch.Tensor, copy: Copy, blocks: bool) -> torch.Tensor:
        try:
            return copy(batch)
        finally:  # a copy that raises may have queued some of its work
            self._keep_until_copied(batch, blocks)

    def _keep_until_copied(self, batch: torch.Tensor, blocks: bool) -> None:
        stream = self.engine.runtime.current_stream(self.index)
        try:
            if blocks:
                stream.synchronize()
            else:
                batch.record_stream(stream)
        except RuntimeError as error:
            if "external" not in str(error).lower():  # torch_npu refuses both for an ExternalStream
                raise
            self.engine.runtime.synchronize(self.index)


_devices: dict[tuple[DeviceEngine, int], Device] = {}


def wait_for_all() -> None:
    """Names the files behind a fault, before a device-wide wait can report or swallow it."""
    for device in list(_devices.values()):
        if not device.failure:
            try:
                device.wait()
            except RuntimeError as error:
                device.untold = str(error)  # torch_npu only prints an error of its wait before workers start
                raise


def forget(index: int) -> None:
    """Its streams, its tables and its failure."""
    for key in [key for key in _devices if key[1] == index]:
        del _devices[key]


def device_of(engine: DeviceEngine, index: int) -> Device:
    return _devices.get((engine, index)) or _devices.setdefault((engine, index), Device(engine, index))
