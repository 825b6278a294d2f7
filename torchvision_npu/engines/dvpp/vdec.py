"""Decodes H.264 and H.265 packets into an NPU tensor as RGB, or for the host as NV12.

The decoder is on no stream, and stalls unless its frames are fetched. One thread does both jobs:

    for each batch:  upload packets, allocate outputs, wait for torch's stream
                     offer each packet; while the queue is full, fetch
    then:            offer the end, stop, fetch until drained
    on each fetch:   queue a copy from that packet's output to its places in the result, or download it

Frames return late and in any order, so a packet and its output are held by ticket until they do.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import count, islice
from time import monotonic
from typing import Any, Callable, NamedTuple

import numpy as np
import torch

from .. import Declined
from . import runtime, vdec_channel
from .binding import DvppError
from .vdec_abi import NV12, FrameInfo, PicInfo
from .vdec_limits import Format

PATIENCE_SECONDS = 5.0

_BATCH = 16  # packets for each upload and wait
_ALIGNMENT = 128
_NV12_ALIGNMENT = 16  # of a row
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


class _Outputs(NamedTuple):
    device: torch.device
    picture: PicInfo
    size: int  # of one, in bytes
    deliver: Callable[[torch.Tensor, Sequence[int]], None]


def decode(video: Format, runs: Iterable[Iterable[Packet]], result: torch.Tensor) -> None:
    """Fills uint8 [T, 3, H, W] of any strides, or declines. Each run starts at a key frame."""

    def deliver(output: torch.Tensor, slots: Sequence[int]) -> None:
        for slot in slots:
            result[slot].copy_(output.view(3, video.height, video.width))

    with runtime.device(result.device.index):
        _pump(video, runs, _Outputs(result.device, vdec_channel.DENSE_RGB, result[0].numel(), deliver))


def decode_to_host(
    video: Format,
    runs: Iterable[Iterable[Packet]],
    index: int,
    take: Callable[[np.ndarray, np.ndarray, Sequence[int]], None],
) -> None:
    """Gives `take` each frame's luma, its rows of alternating U and V, and its slots."""
    width, height, stride = video.width, video.height, video.width + -video.width % _NV12_ALIGNMENT

    def deliver(output: torch.Tensor, slots: Sequence[int]) -> None:
        rows = output.cpu().numpy().reshape(-1, stride)[:, :width]
        take(rows[:height], rows[height:], slots)

    device, picture = torch.device(runtime.DEVICE_TYPE, index), PicInfo(width, height, stride, height, NV12)
    with runtime.device(index), runtime.stream(_own_stream(index)):
        _pump(video, runs, _Outputs(device, picture, stride * height * 3 // 2, deliver))


@cache
def _own_stream(index: int) -> Any:
    """On the script's, each upload and download would wait for the training step."""
    return runtime.Stream(index)


def device_in_use() -> int | None:
    """A device on which the script has had a tensor, its current one first. Asking opens none."""
    if not runtime.is_initialized():
        return None
    indices = runtime.current_device(), *range(runtime.device_count())
    return next(filter(runtime.max_memory_allocated, indices), None)


def _pump(video: Format, runs: Iterable[Iterable[Packet]], outputs: _Outputs) -> None:
    jobs: dict[int, _Job] = {}
    runtime.current_stream(outputs.device.index)  # binds this thread to the device
    with vdec_channel.opened(video, jobs, outputs.picture) as channel:
        pump = _Pump(channel, jobs, video, outputs)
        for run in runs:
            pump.run(iter(run))


class _Pump:
    def __init__(
        self, channel: vdec_channel.Channel, jobs: dict[int, _Job], video: Format, outputs: _Outputs
    ) -> None:
        self._channel, self._jobs, self._video, self._outputs = channel, jobs, video, outputs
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
        device, joined, starts = self._outputs.device, bytearray(), []
        for packet in batch:
            starts.append(len(joined))
            joined += packet.data + bytes(-len(packet.data) % _ALIGNMENT)
        uploaded = torch.frombuffer(joined, dtype=torch.uint8).to(device)
        # One dimension keeps the memory out of torch_npu's tiled formats.
        size = self._outputs.size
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
        width, height = self._video.width, self._video.height
        stride = self._outputs.picture.width_stride or width
        if (frame.width, frame.height) != (width, height) or frame.width_stride[0] not in (0, stride):
            raise Declined("DVPP gave a frame of another size or with padded rows")
        self._outputs.deliver(output, slots)
