"""The DVPP engine: decoding, steps and encoding, as launches on the current stream."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from time import perf_counter
from typing import Any, Callable

import torch

from ... import report
from ...records.jpeg import DAMAGED, END_OF_IMAGE, Jpeg
from ...records.steps import Size, Steps
from .. import Compressed, Declined, host
from . import binding, kernels, limits, runtime

_START_OF_IMAGE = b"\xff\xd8"


def _require_unit_range(tensor: torch.Tensor) -> None:
    """Costs a wait for the device, but DVPP may clip a normalised image, and nothing else tells one apart."""
    if not ((tensor.amin() >= 0) & (tensor.amax() <= 1)).item():
        raise Declined(limits.OUTSIDE_UNIT_RANGE)


class DvppEngine:
    name = "dvpp"
    device_type = runtime.DEVICE_TYPE
    lanes = 8  # a stream feeds one of the chip's decoders at a time
    runtime: Any = runtime

    def __init__(self) -> None:
        self.require_decodable: Callable[[Jpeg], None] = limits.require_decodable
        self._created_in = os.getpid()

    def is_open_to_this_process(self) -> bool:
        """A forked child counts as a process of its own only once its own code has opened the device."""
        return not runtime.is_in_bad_fork() and (os.getpid() == self._created_in or runtime.is_initialized())

    def _launch_decode(self, data: torch.Tensor, channels: int, size: Size) -> torch.Tensor:
        out = torch.empty((1, channels, *size), dtype=torch.uint8, device=data.device)
        return binding.launch("DecodeJpeg", data, (channels, True), out)

    def decode(self, jpeg: Jpeg, channels: int = 3) -> torch.Tensor:
        self.require_decodable(jpeg)
        started = perf_counter()
        device = torch.device(self.device_type, runtime.current_device())
        data = torch.frombuffer(bytearray(jpeg.without_trailer), dtype=torch.uint8).to(device)
        try:
            image = self._launch_decode(data, channels, jpeg.size)
            # Otherwise a damaged file would fail some later call, which could not name it.
            runtime.current_stream(device.index).synchronize()
        except RuntimeError as error:
            if host.engine.is_damaged(jpeg):
                raise Declined(DAMAGED) from None
            raise binding.DvppError(f"{error}, while decoding {jpeg.name!r}") from error
        report.note("decode", self.name, started)
        return image

    def decode_all(self, files: Sequence[Compressed]) -> Iterator[torch.Tensor]:
        for file in files:
            started = perf_counter()
            image = self._launch_decode(file.on_device, 3, file.size)
            report.note("decode", self.name, started)
            yield image[0]

    def encode(self, image: torch.Tensor, quality: int) -> torch.Tensor:
        """Returns the file for uint8 [C, H, W], on the image's device, or declines."""
        job = limits.Encoding(image.shape[0], (image.shape[1], image.shape[2]), quality)
        limits.require(limits.ENCODE.limits, job)
        binding.require_operator("EncodeJpeg")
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
        count = tensor.numel() // (channels * height * width)
        launches = kernels.plan(steps, count, channels, (height, width), tensor.dtype)
        for launch in launches:
            binding.require_operator(launch.operator)
        if tensor.is_floating_point() and any(limits.STEPS[type(step)].needs_unit_range for step in steps):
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
