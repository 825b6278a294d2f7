"""The host engine without the C core: Pillow and torch do the work, at stock speed.

It still records the steps that a device can take over. `CoreEngine` overrides what it does faster.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image

from ... import report
from ...records import Declined
from ...records.jpeg import Jpeg, decode_with_pillow
from ...records.record import Record
from ...records.source import Region, Source
from ...records.steps import Size, Step, Steps
from .. import stock
from .kernels import KERNELS
from .native import CURE
from .tensor_decoder import StockDecoder


class PillowEngine:
    has_core = False

    def __init__(self, reason: str) -> None:
        self.reason = reason  # why torch runs a tensor step

    def shortfall(self) -> str:
        """What the user should be warned of, or ''."""
        return f"Pillow does the host's work, because {self.reason}. {CURE}"

    def describe(self) -> dict[str, str]:
        return {"C core": f"{self.reason}, so Pillow does the work. {CURE}"}

    def prepare(self) -> None:
        """Does once what every forked worker of every epoch would otherwise repeat."""

    def checked(self, jpeg: Jpeg) -> Jpeg:
        """The file up to its picture's end. Declines one that might fail later, outside the user's `try`."""
        return jpeg.cut_at(jpeg.find_end())

    def is_damaged(self, jpeg: Jpeg) -> bool:
        """Tells a damaged file from a failing device. Pillow notices only the worst damage."""
        try:
            decode_with_pillow(jpeg)
        except OSError:
            return True
        return False

    def require_runnable(self, step: Step, size: Size) -> None:
        if type(step) not in KERNELS or not step.is_recorded_on_tensors:
            raise Declined(self.reason)

    def snapshot(self, image: Image.Image, region: Region | None = None) -> Source:
        """A copy of a loaded RGB, L or P image, or of a region in it."""
        raise Declined(self.reason)

    def snapshot_array(self, array: np.ndarray) -> Source:
        """A copy of uint8 [H, W, 3], with any strides."""
        raise Declined(self.reason)

    def settled(self, record: Record) -> Record:
        """The same record with its image steps done, which frees the source."""
        return record

    def _image(self, record: Record) -> Image.Image:
        assert record.source.jpeg, "every other source needs the core"
        with report.declined("decode", self.reason):
            image = decode_with_pillow(record.source.jpeg, record.source.channels)
        for step in record.image_steps:
            with report.declined(step.operation, self.reason):
                image = stock.call(KERNELS[type(step)].with_pillow, image, step)
        return image

    def pillow_core(self, record: Record, mode: str) -> Any:
        """A value for `Image.im`, without a palette."""
        return self._image(record).im

    def rgb_bytes(self, record: Record) -> bytes:
        return self._image(record).tobytes()

    def histogram(self, record: Record) -> list[int]:
        return self._image(record).histogram()

    def _channels_last(self, record: Record) -> torch.Tensor:
        return torch.from_numpy(np.atleast_3d(np.array(self._image(record))))

    def _compute_stepwise(self, record: Record) -> torch.Tensor:
        """Starts channels-last like `pil_to_tensor`, because torch's rounding depends on the layout."""
        tensor = self._channels_last(record).permute(2, 0, 1)
        for step in record.tensor_steps:
            tensor = self._run_somehow(tensor, step)
        return tensor

    def _run_somehow(self, tensor: torch.Tensor, step: Step) -> torch.Tensor:
        try:
            return self.run(tensor, step)
        except Declined as declined:
            reason = str(declined)
        with report.declined(step.operation, reason):
            return stock.run(tensor, step)

    def compute(self, record: Record, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """The tensor that stock code would give, strides included."""
        return self._compute_stepwise(record)

    def write(self, record: Record, out: torch.Tensor) -> None:
        """Computes a record into contiguous [C, H, W] of its own dtype."""
        out.copy_(self._compute_stepwise(record))

    def write_together(self, records: Mapping[int, Record], out: torch.Tensor, threads: int) -> set[int]:
        """Writes those records, by their places in a batch, that gain by it. Returns their places."""
        return set()

    def expand(self, pixels: torch.Tensor, per_value: Steps, out: torch.Tensor) -> None:
        """Runs steps that convert values, on contiguous uint8 [N, 3, H, W]."""
        for step in per_value:
            with report.declined(step.operation, self.reason):
                pixels = stock.run(pixels, step)
        out.copy_(pixels)

    def run(self, tensor: torch.Tensor, step: Step) -> torch.Tensor:
        """Runs a step with its tensor meaning on a plain CPU tensor, or declines before changing anything."""
        raise Declined(self.reason)

    def decode(self, jpeg: Jpeg, mode: int, stock_decoder: StockDecoder) -> torch.Tensor:
        """What torchvision's decoder gives in that `ImageReadMode`."""
        raise Declined(self.reason)
