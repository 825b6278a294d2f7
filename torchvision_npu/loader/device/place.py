"""Places each JPEG file on the host or on the device.

A launch costs the training thread time, and that thread also has to feed the model. So the device gets a file
only if that spares the workers more, shared among them, than its launches and its decoding there take. The
rule reads no clock, so that under `fast` too the same seed and settings give the same pixels on every run.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Callable, NamedTuple

import torch

from ... import report, settings
from ...deferred import fetch
from ...engines import Declined, DeviceEngine, Planner
from ...engines.host import engine as host
from ...engines.host.threads import available, spread
from ...records.program import Program
from ...records.steps import Resize, ResizeBox, Size, Steps
from ...sources.jpeg import DAMAGED
from ...sources.jpeg_header import Jpeg
from ..record_batch import RecordBatch
from . import chunks
from .plan import SamplePlan, plan_sample
from .resize import ExactResize, StackShape

# In nanoseconds. `benchmarks/placement.py` measures the first four: these are for one Zen 3 core and ImageNet
# photographs. None was measured on an Ascend host.
_HUFFMAN_PER_BYTE = 3.7
_CHECK_PER_BYTE = 2.9  # the same Huffman codes, read for damage and thrown away
_DECODE_PER_PIXEL = 1.0  # the rest of decoding a training crop, over the whole file's pixels
_STEP_PER_PIXEL = 1.6  # a resize, over its input's pixels
# A judgement, since no cost of torch_npu's own is published: a third of the 200 us that
# `benchmarks/dvpp_overhead.py FOLDER` allows the training thread for a decode, a crop and a resize.
_LAUNCH = 67_000
# CANN's manual gives 512 frames a second at 1080p for one decoder, and a stream feeds one at a time.
_DVPP_PER_PIXEL = 0.94
# Assumes 75 TFLOPS in float32, which no document or chip has confirmed. About half of a stack is padding.
_PER_FLOP = 2 / 75_000
_LAUNCHES_PER_CHUNK = 27  # with its events

SPARE_BYTES = 10**9  # that a loader's waiting batches may take beyond stock's
_NO_ROOM = "the files that wait for the device would take too much memory"
_NOT_A_FILE = "it is no baseline JPEG, or other code needed its pixels"


def device_wins(nbytes: int, size: Size, crops: list[Steps], workers: float, streams: int) -> bool:
    """For a file, the steps of each sample that comes from it, and the number of workers or host threads."""
    spared = nbytes * (_HUFFMAN_PER_BYTE - _CHECK_PER_BYTE) + size[0] * size[1] * _DECODE_PER_PIXEL
    launches, flops = 1.0, 0
    for steps in crops:
        height, width = size
        for step in steps:
            spared += 0 if step.selects_pixels else height * width * _STEP_PER_PIXEL
            launches += not step.flipped_axis  # the whole batch is flipped at once
            if isinstance(step, (Resize, ResizeBox)):
                stack = StackShape(1, height, width, step.height, step.width)
                flops += stack.flops
                launches += max(_LAUNCHES_PER_CHUNK * stack.nbytes / chunks.MOST_BYTES - 1, 0)
            height, width = step.size_after((height, width))
    on_device = size[0] * size[1] * _DVPP_PER_PIXEL / streams + flops * _PER_FLOP
    return spared / workers > launches * _LAUNCH + on_device


class Destination(NamedTuple):
    """What a worker is told about the training process's engine."""

    engine: str
    require_decodable: Callable[[Jpeg], None]
    plan: Planner
    streams: int
    is_fast: bool
    checks_files: bool
    workers: float | None  # for the rule; None sends the engine all that it can take
    situation: str  # the same in words, for the profile
    why_host: str  # if the host is to compute every sample
    differing: frozenset[str]  # what the chip got wrong in its trial
    share: int  # of `SPARE_BYTES`, for this batch

    @classmethod
    def of(
        cls, engine: DeviceEngine, workers: int, why_host: str, differing: frozenset[str], share: int
    ) -> Destination:
        requested, threads = settings.requested_engine(), available()
        count, noun = (workers, "worker") if workers else (threads, "host thread")
        return cls(
            engine.name,
            engine.require_decodable,
            engine.plan,
            engine.streams,
            is_fast=settings.precision() == "fast",
            checks_files=requested != "dvpp",
            workers=count if requested == "auto" else None,
            situation=f"with {count} {noun}{'s' * (count > 1)}",
            why_host=why_host,
            differing=differing,
            share=share,
        )

    @property
    def why_device(self) -> str:
        if self.workers is None:
            return f"TORCHVISION_NPU_ENGINE is {self.engine}"
        return f"{self.situation}, the device is quicker for files of this size"


def _bytes_from_host(sample: Program | torch.Tensor, batch: RecordBatch) -> int:
    is_uint8 = isinstance(sample, Program) and sample.dtype_before_tail == torch.uint8
    return math.prod(batch.shape) * (1 if is_uint8 else batch.dtype.itemsize)


class _Placement:
    def __init__(self, destination: Destination, batches: Sequence[RecordBatch]) -> None:
        self.destination = destination
        self.host_bytes = [_bytes_from_host(item, batch) for batch in batches for item in batch.items]
        self.room = destination.share + sum(batch.nbytes for batch in batches) - sum(self.host_bytes)
        self.plans: dict[int, SamplePlan] = {}
        self.left_on_host: dict[int, str] = {}  # with the reason

    def _plan(self, program: Program) -> SamplePlan:
        plan = plan_sample(program, self.destination.plan, self.destination.is_fast)
        if differing := plan.relies_on & self.destination.differing:
            raise Declined(f"this device's {min(differing)} differs from stock's")
        return plan

    def _take(self, jpeg: Jpeg, plans: Mapping[int, SamplePlan]) -> None:
        if not chunks.fit(chunks.stacks_of(plan.operations for plan in plans.values())):
            raise Declined("its resize would take too much of the device's memory")
        weights = (
            it.nbytes for plan in plans.values() for it in plan.operations if isinstance(it, ExactResize)
        )
        added = len(jpeg.data) + sum(weights) - sum(self.host_bytes[sample] for sample in plans)
        if added > self.room:
            raise Declined(_NO_ROOM)
        self.room -= added
        self.plans.update(plans)

    def _require_a_win(self, jpeg: Jpeg, programs: Mapping[int, Program], workers: float) -> None:
        crops = [program.pixel_steps + program.per_sample for program in programs.values()]
        if not device_wins(len(jpeg.data), jpeg.size, crops, workers, self.destination.streams):
            raise Declined(f"{self.destination.situation}, the host is quicker for files of this size")

    def offer(self, jpeg: Jpeg, programs: Mapping[int, Program]) -> None:
        plans: dict[int, SamplePlan] = {}
        try:
            if self.destination.workers is None:
                self.destination.require_decodable(jpeg)
                for sample, program in programs.items():
                    try:
                        plans[sample] = self._plan(program)
                    except Declined as declined:
                        self.left_on_host[sample] = declined.reason
            else:  # all of its crops or none, because one would make the host decode the file anyway
                self._require_a_win(jpeg, programs, self.destination.workers)
                self.destination.require_decodable(jpeg)
                plans = {sample: self._plan(program) for sample, program in programs.items()}
            if plans:
                self._take(jpeg, plans)
        except Declined as declined:
            self.left_on_host.update(dict.fromkeys(programs, declined.reason))

    def withdraw_if_damaged(self, file: tuple[Jpeg, Mapping[int, Program]]) -> None:
        """Stock finishes a job despite such a file, and a device fault would end it."""
        jpeg, programs = file
        if any(sample in self.plans for sample in programs) and host.is_damaged(jpeg):
            for sample in programs:
                self.plans.pop(sample, None)
                self.left_on_host[sample] = DAMAGED


def place(batches: Sequence[RecordBatch], destination: Destination, threads: int) -> dict[int, SamplePlan]:
    """A plan for each sample that the device is to compute, by the sample's number."""
    samples = [item for batch in batches for item in batch.items]
    if destination.why_host:
        report.note("sample", "host", reason=destination.why_host, calls=len(samples))
        return {}
    placement = _Placement(destination, batches)
    files: dict[int, tuple[Jpeg, dict[int, Program]]] = {}
    for number, sample in enumerate(samples):
        if isinstance(sample, Program) and (jpeg := sample.source.jpeg):
            files.setdefault(id(jpeg), (jpeg, {}))[1][number] = sample
        else:
            placement.left_on_host[number] = _NO_ROOM if fetch.current().is_out_of_room else _NOT_A_FILE
    for jpeg, crops in files.values():
        placement.offer(jpeg, crops)
    if destination.checks_files and placement.plans:
        spread(placement.withdraw_if_damaged, list(files.values()), threads)
    for reason, count in Counter(placement.left_on_host.values()).items():
        report.note("sample", "host", reason=reason, calls=count)
    return placement.plans
