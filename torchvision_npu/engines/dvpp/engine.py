"""The DVPP engine: decoding, steps and encoding, as launches on the current stream."""

from __future__ import annotations

import io
import os
from collections.abc import Iterable, Sequence
from functools import partial
from time import perf_counter
from typing import Any, Callable

import torch
from PIL import Image

from ... import report, settings
from ...records.steps import Crop, Steps
from ...sources.jpeg import DAMAGED
from ...sources.jpeg_header import END_OF_IMAGE, Jpeg
from .. import CANNOT_CHECK, DAMAGE_AND_CURE, Compressed, Declined, Launch, Planner, Unusable
from ..host import engine as host
from . import binding, cann, environment, limits, planning, runtime, table

_NAME = "dvpp"
_TRIAL_SIDE = 64
_START_OF_IMAGE = b"\xff\xd8"


def _require_unit_range(tensor: torch.Tensor) -> None:
    """Costs a wait for the device, but DVPP may clip a normalised image, and nothing else tells one apart."""
    if not ((tensor.amin() >= 0) & (tensor.amax() <= 1)).item():
        raise Declined(limits.OUTSIDE_UNIT_RANGE)


class _Queue(binding.Session):
    def __init__(self, payload: torch.Tensor) -> None:
        super().__init__(payload.device)
        self._payload = payload.data_ptr()

    def __enter__(self) -> _Queue:
        return self

    def decode(self, files: Sequence[Compressed]) -> list[torch.Tensor]:
        started, images = perf_counter(), []
        for offset, length, size in files:
            image = torch.empty(1, 3, *size, dtype=torch.uint8, device=self.device)
            data = self.describe(self._payload + offset, (length,), torch.uint8)
            self.launch("DecodeJpeg", data, (3, True), self.describe_tensor(image))
            images.append(image)
        report.note("decode", _NAME, started, calls=len(files))
        return images

    def run(self, image: torch.Tensor, launch: Launch) -> torch.Tensor:
        started: float | None = perf_counter()
        image = binding.addressable(image)
        out = torch.empty(1, *launch.shape, dtype=launch.dtype, device=self.device)
        self.launch(launch.operator, self.describe_tensor(image), launch.arguments, self.describe_tensor(out))
        for operation in launch.operations:
            report.note(operation, _NAME, started)
            started = None
        return out


def _require_undamaged(jpeg: Jpeg) -> None:
    if not host.has_core:
        raise Declined(CANNOT_CHECK)
    if host.is_damaged(jpeg):
        raise Declined(DAMAGED)


class DvppEngine:
    name = _NAME
    device_type = runtime.DEVICE_TYPE
    decodes_exactly = True
    streams = 4  # each feeds one of the chip's decoders at a time; HCCL and the script need the pool's others
    runtime: Any = runtime

    def __init__(self) -> None:
        self.require_decodable: Callable[[Jpeg], None] = limits.require_decodable
        self._allow(cann.OPERATORS)  # until the chip is known
        self._created_in = os.getpid()

    def _allow(self, operators: Iterable[str]) -> None:
        self.operators = frozenset(operators)
        self.plan: Planner = partial(planning.plan, self.operators)

    def open(self, index: int | None) -> None:
        """Only a trial tells, since a virtual NPU without DVPP has its chip's name."""
        environment.require_hardware()
        device = torch.device(self.device_type, runtime.current_device() if index is None else index)
        Image.new("RGB", (_TRIAL_SIDE, _TRIAL_SIDE)).save(file := io.BytesIO(), "JPEG")
        data = torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8).to(device)
        image = torch.empty((1, 3, _TRIAL_SIDE, _TRIAL_SIDE), dtype=torch.uint8, device=device)
        try:
            binding.launch("DecodeJpeg", data, (3, True), image)
        except binding.DvppError as error:
            raise Unusable(f"this {environment.chip()} has no JPEG decoder that works ({error})") from error
        finally:
            runtime.synchronize(device.index)  # a stopped device is an error, and no reason to decline
        self._allow(cann.libraries().operators if environment.is_known_chip() else ["DecodeJpeg"])

    def is_open_to_this_process(self) -> bool:
        """A forked child counts as a process of its own only once its own code has opened the device."""
        return not runtime.is_in_bad_fork() and (os.getpid() == self._created_in or runtime.is_initialized())

    def decode(self, jpeg: Jpeg, channels: int = 3) -> torch.Tensor:
        self.require_decodable(jpeg)
        if settings.requested_engine() != _NAME:
            _require_undamaged(jpeg)
        started = perf_counter()
        device = torch.device(self.device_type, runtime.current_device())
        data = torch.frombuffer(bytearray(jpeg.data), dtype=torch.uint8).to(device)
        image = torch.empty((1, channels, *jpeg.size), dtype=torch.uint8, device=device)
        try:
            binding.launch("DecodeJpeg", data, (channels, True), image)
            # Otherwise a fault would fail some later call, which could not name the file.
            runtime.current_stream(device.index).synchronize()
        except RuntimeError as error:
            cure = f". It has {DAMAGE_AND_CURE}" if host.is_damaged(jpeg) else ""
            raise binding.DvppError(f"{error}, while decoding {jpeg.name!r}{cure}") from error
        report.note("decode", self.name, started)
        return image

    def queue(self, on_host: torch.Tensor, on_device: torch.Tensor) -> _Queue:
        if not report.is_muted():  # it is given once
            runtime.warn_if_compiling()
        return _Queue(on_device)

    def encode(self, image: torch.Tensor, quality: int) -> torch.Tensor:
        """Returns the file for uint8 [C, H, W], on the image's device, or declines."""
        job = limits.Encoding(image.shape[0], (image.shape[1], image.shape[2]), quality)
        limits.require(limits.ENCODE.limits, job)
        planning.require_operator(self.operators, "EncodeJpeg")
        started = perf_counter()
        buffer = torch.empty(job.capacity, dtype=torch.uint8, device=image.device)
        file = binding.launch("EncodeJpeg", image, (quality,), buffer)
        if bytes(torch.cat((file[:2], file[-2:])).tolist()) != _START_OF_IMAGE + END_OF_IMAGE:
            raise binding.DvppError(
                f"acldvppEncodeJpeg reported {len(file)} bytes that are not a whole JPEG file"
            )
        report.note("encode", self.name, started)
        return file.clone()  # a view would keep the whole buffer

    def run(self, tensor: torch.Tensor, steps: Steps) -> torch.Tensor:
        started: float | None = perf_counter()
        *leading, channels, height, width = tensor.shape
        if all(type(step) is Crop for step in steps) and settings.requested_engine() != _NAME:
            raise Declined(limits.VIEW)
        count = tensor.numel() // (channels * height * width)
        launches = planning.plan(self.operators, steps, channels, (height, width), tensor.dtype, count)
        if tensor.is_floating_point() and any(table.ROWS[type(step)].needs_unit_range for step in steps):
            _require_unit_range(tensor)

        result, device = tensor, tensor.device
        for operations, operator, arguments, shape, dtype in launches:
            source, result = result, torch.empty((*leading, *shape), dtype=dtype, device=device)
            if count == 1 and len(leading) < 2:
                binding.launch(operator, source, arguments, result)
            else:
                sources = runtime.in_base_format(source).reshape(count, *source.shape[-3:])
                for image, out in zip(sources, result.view(count, *shape)):
                    binding.launch(operator, image, arguments, out)
            for operation in operations:
                report.note(operation, self.name, started)
                started = None
        return tensor.copy_(result) if getattr(steps[-1], "inplace", False) else result
