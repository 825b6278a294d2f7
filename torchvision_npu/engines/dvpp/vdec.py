"""Decodes H.264 and H.265 packets into a tensor.

The decoder is on no stream, and stalls unless its frames are fetched. One thread does both jobs:

    for each batch:  upload packets, allocate outputs, wait for torch's stream
                     offer each packet; while the queue is full, fetch
    then:            offer the end, stop, fetch until drained
    on each fetch:   queue a copy from that packet's output to its places in the result

Frames return late and in any order, so a packet and its output are held by ticket until they do.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import count, islice
from time import monotonic
from typing import Callable, NamedTuple

import torch

from .. import Declined
from . import runtime, vdec_channel
from .binding import DvppError
from .vdec_abi import FrameInfo
from .vdec_limits import Format

PATIENCE_SECONDS = 5.0

_BATCH = 16  # packets for each upload and wait
_ALIGNMENT = 128
_POLL_MILLISECONDS = 10
_NO_PICTURE = 2  # a frame flag: the second field of a frame


class Packet(NamedTuple):
    data: bytes  # one frame in Annex B
    slots: Sequence[int]  # the frame's places in the result, if any
    must_decode: bool  # false for a frame that leans on packets before its run


class _Job(NamedTuple):
    packet: Packet
    on_device: torch.Tensor
    output: torch.Tensor | None


def decode(video: Format, runs: Iterable[Iterable[Packet]], result: torch.Tensor) -> None:
    """Fills uint8 [T, 3, H, W] of any strides, or declines. Each run starts at a key frame."""
    jobs: dict[int, _Job] = {}
    with runtime.device(result.device.index):
        runtime.current_stream(result.device.index)  # binds this thread to the device
        with vdec_channel.opened(video, jobs) as channel:
            pump = _Pump(channel, jobs, result)
            for run in runs:
                pump.run(iter(run))


class _Pump:
    def __init__(self, channel: vdec_channel.Channel, jobs: dict[int, _Job], result: torch.Tensor) -> None:
        self._channel, self._jobs, self._result = channel, jobs, result
        self._tickets = count(1)

    def run(self, packets: Iterator[Packet]) -> None:
        channel = self._channel
        channel.begin()
        self._jobs.clear()
        while batch := list(islice(packets, _BATCH)):
            for job, ticket in zip(self._stage(batch), self._tickets):
                self._jobs[ticket] = job
                self._fetch_until(channel.offer, ticket, job.on_device, job.output)
        self._fetch_until(channel.offer_end)
        channel.stop()
        self._fetch_until(channel.is_drained)
        while self._fetch(0):
            pass
        if any(job.packet.slots for job in self._jobs.values()):
            raise Declined("DVPP gave no frame for a packet")

    def _stage(self, batch: list[Packet]) -> list[_Job]:
        device, joined, starts = self._result.device, bytearray(), []
        for packet in batch:
            starts.append(len(joined))
            joined += packet.data + bytes(-len(packet.data) % _ALIGNMENT)
        uploaded = torch.frombuffer(joined, dtype=torch.uint8).to(device)
        # One dimension keeps the memory out of torch_npu's tiled formats.
        size = self._result[0].numel()
        jobs = [
            _Job(
                packet,
                uploaded[start : start + len(packet.data)],
                torch.empty(size, dtype=torch.uint8, device=device) if packet.slots else None,
            )
            for packet, start in zip(batch, starts)
        ]
        # The new outputs may be memory that queued copies are still reading.
        runtime.current_stream(device.index).synchronize()
        return jobs

    def _fetch_until(self, succeeds: Callable[..., bool], *arguments: object) -> None:
        deadline = monotonic() + PATIENCE_SECONDS
        while not succeeds(*arguments):
            if self._fetch(_POLL_MILLISECONDS):
                deadline = monotonic() + PATIENCE_SECONDS
            elif monotonic() > deadline:
                raise DvppError(f"DVPP's video decoder made no progress for {PATIENCE_SECONDS:g} s")

    def _fetch(self, milliseconds: int) -> bool:
        """Whether a job came back."""
        frame = self._channel.fetch(milliseconds)
        job = None if frame is None else self._jobs.pop(frame.pts, None)
        if frame is None or job is None:
            return False
        is_spare_field = frame.frame_flag == _NO_PICTURE and job.output is None
        if frame.frame_flag and job.packet.must_decode and not is_spare_field:
            raise Declined("DVPP failed to decode a frame")
        if job.output is not None:
            self._deliver(frame, job.output, job.packet.slots)
        return True

    def _deliver(self, frame: FrameInfo, output: torch.Tensor, slots: Sequence[int]) -> None:
        _, _, height, width = self._result.shape
        if (frame.width, frame.height) != (width, height) or frame.width_stride[0] not in (0, width):
            raise Declined("DVPP gave a frame of another size or with padded rows")
        for slot in slots:
            self._result[slot].copy_(output.view(3, height, width))
