"""The host engine on the C core."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image

from ...records import Declined
from ...records.jpeg import Jpeg
from ...records.record import Record
from ...records.source import Region, Source
from ...records.steps import Size, Step, Steps, ToTensor
from . import batching, pillow_memory, selfcheck, tensor_decoder, tensor_kernels, tensors
from .kernels import KERNELS
from .native import core, from_pillow
from .pillow_engine import PillowEngine
from .rendering import detached, render
from .sources import JpegSource, PixelSource

_DIFFERS = "the installed Pillow computes it differently"


def _require_size(size: tuple[int, ...]) -> None:
    if not 0 < min(size) <= max(size) <= core.LONGEST_SIDE:
        raise Declined("the image is empty or too long")


class CoreEngine(PillowEngine):
    has_core = True

    def __init__(self) -> None:
        super().__init__(tensors.NO_TENSOR_KERNEL)

    def shortfall(self) -> str:
        return ""

    def describe(self) -> dict[str, str]:
        withdrawn = ", ".join(sorted(selfcheck.withdrawn()))
        return {
            "vector path": core.VECTORS,
            "libjpeg-turbo": core.LIBJPEG_TURBO,
            "kernels": f"left to Pillow, whose results differ: {withdrawn}"
            if withdrawn
            else "all agree with Pillow",
        }

    def prepare(self) -> None:
        selfcheck.withdrawn()

    def checked(self, jpeg: Jpeg) -> Jpeg:
        if not selfcheck.decodes_alike(jpeg):
            raise Declined(_DIFFERS)
        try:
            return jpeg.cut_at(core.check_jpeg(jpeg.data))
        except core.JpegError:
            raise Declined("the JPEG is damaged, cut short or laid out unusually") from None

    def is_damaged(self, jpeg: Jpeg) -> bool:
        try:
            core.check_scan(jpeg.data)
        except core.JpegError:
            return True
        return False

    def require_runnable(self, step: Step, size: Size) -> None:
        kernel = KERNELS.get(type(step))
        if kernel is None:
            raise Declined("the host engine has no kernel for it")
        if step.operation in selfcheck.withdrawn():
            raise Declined(_DIFFERS)
        for reason, holds in kernel.limits:
            if not holds(step, size):
                raise Declined(reason)

    def snapshot(self, image: Image.Image, region: Region | None = None) -> Source:
        _require_size(image.size)
        return PixelSource(from_pillow(image, region))

    def snapshot_array(self, array: np.ndarray) -> Source:
        _require_size(array.shape[:2])
        return PixelSource(core.load(array.ctypes.data, array.shape, array.strides))

    def settled(self, record: Record) -> Record:
        source, image_steps, tensor_steps = record
        if isinstance(source, PixelSource) and not image_steps:
            return record
        return Record(detached(source, image_steps), (), tensor_steps)

    def pillow_core(self, record: Record, mode: str) -> Any:
        source, image_steps, _ = record
        if isinstance(source, JpegSource) and not (image_steps or source.is_decoded):
            return source.decode_for_pillow(mode)
        picture = render(source, image_steps)
        pixels, rows = pillow_memory.allocate(mode, picture.size)
        picture.store_pixels(rows)
        return pixels

    def rgb_bytes(self, record: Record) -> bytes:
        return render(record.source, record.image_steps).rgb_bytes()

    def histogram(self, record: Record) -> list[int]:
        return render(record.source, record.image_steps).histogram()

    def _channels_last(self, record: Record) -> torch.Tensor:
        return tensors.channels_last(render(record.source, record.image_steps))

    def compute(self, record: Record, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        if not (record.tensor_steps and isinstance(record.tensor_steps[0], ToTensor)):
            return self._compute_stepwise(record)
        plane = (
            shape[1] * shape[2] if shape[0] > 1 else 1
        )  # stock's one channel stays last, being contiguous so
        out = torch.empty_strided(shape, (plane, shape[2], 1), dtype=dtype, device="cpu")
        self.write(record, out)
        return out

    def write(self, record: Record, out: torch.Tensor) -> None:
        per_sample, per_value, erasures = record.stages()
        if per_sample:
            return super().write(record, out)
        tensors.store(render(record.source, record.image_steps), per_value, out)
        tensors.erase(out, erasures)

    def write_together(self, records: Mapping[int, Record], out: torch.Tensor, threads: int) -> set[int]:
        return batching.write(records, out, threads)

    def expand(self, pixels: torch.Tensor, per_value: Steps, out: torch.Tensor) -> None:
        tensors.expand(pixels, per_value, out)

    def run(self, tensor: torch.Tensor, step: Step) -> torch.Tensor:
        return tensor_kernels.run(tensor, step)

    def decode(self, jpeg: Jpeg, mode: int, stock_decoder: tensor_decoder.StockDecoder) -> torch.Tensor:
        return tensor_decoder.decode(jpeg, mode, stock_decoder)
