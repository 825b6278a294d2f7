"""The CUDA engine: the device batch path with nvJPEG and torch operations. It is used only when asked for."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from time import perf_counter
from typing import Any, Callable, NamedTuple

import torch
import torchvision

from .. import report
from ..records.steps import Size, Steps
from ..sources.jpeg import DAMAGED
from ..sources.jpeg_header import Jpeg
from . import Compressed, Declined, DeviceEngine, Launch, Planner, Unusable
from .host import engine as host

_ONLY_DECODES = "the CUDA engine only decodes"

Decoder = Callable[[list[torch.Tensor], str, torch.device], list[torch.Tensor]]  # files, mode, device


def _require_decodable(jpeg: Jpeg) -> None:
    if not jpeg.is_baseline or jpeg.may_be_rgb or any(factors != (1, 1) for factors in jpeg.sampling[1:]):
        raise Declined("not a baseline YCbCr or gray JPEG with the usual chroma sampling")


def _plan(steps: Steps, channels: int, size: Size, dtype: torch.dtype) -> list[Launch]:
    """It has no row for any step, so torch runs them all."""
    raise Declined(_ONLY_DECODES)


def _torchvision_decoder(files: list[torch.Tensor], mode: str, device: torch.device) -> list[torch.Tensor]:
    return [torchvision.io.decode_jpeg(file, torchvision.io.ImageReadMode[mode], device) for file in files]


def _torchvision_batch_decoder(
    files: list[torch.Tensor], mode: str, device: torch.device
) -> list[torch.Tensor]:
    return torchvision.io.decode_jpeg(files, torchvision.io.ImageReadMode[mode], device)


def find_decoder() -> Decoder:
    try:
        decode: Any = import_module("torchcodec.decoders").decode_jpeg
    except (ImportError, OSError, RuntimeError, AttributeError) as error:
        release = tuple(int(part) for part in torchvision.__version__.split(".")[:2])
        if release >= (0, 29):
            raise Unusable(
                f"torchvision's JPEG decoder is deprecated and TorchCodec's is unavailable ({error}); "
                "install it with: pip install 'torchcodec>=0.16'"
            ) from error
        return _torchvision_batch_decoder if release >= (0, 20) else _torchvision_decoder
    return lambda files, mode, device: decode(files, mode=mode, device=device)


class CudaEngine:
    name = device_type = "cuda"
    decodes_exactly = False
    streams = 1  # nvJPEG spreads a batch by itself
    runtime: Any = torch.cuda
    operators: frozenset[str] = frozenset()

    def __init__(self, decoder: Decoder) -> None:
        self.require_decodable: Callable[[Jpeg], None] = _require_decodable
        self.plan: Planner = _plan
        self._decoder = decoder
        self._created_in = os.getpid()

    def open(self, index: int | None) -> None:
        """Every GPU has nvJPEG."""

    def is_open_to_this_process(self) -> bool:
        is_in_bad_fork = getattr(self.runtime, "_is_in_bad_fork", bool)  # the process id tells most forks too
        return not is_in_bad_fork() and (os.getpid() == self._created_in or self.runtime.is_initialized())

    def _decode(self, files: list[torch.Tensor], mode: str) -> list[torch.Tensor]:
        started = perf_counter()
        images = self._decoder(files, mode, torch.device(self.device_type, self.runtime.current_device()))
        report.note("decode", self.name, started, calls=len(files))
        return images

    def decode(self, jpeg: Jpeg, channels: int = 3) -> torch.Tensor:
        self.require_decodable(jpeg)
        file = torch.frombuffer(bytearray(jpeg.data), dtype=torch.uint8)
        try:
            return self._decode([file], "RGB" if channels == 3 else "GRAY")[0].contiguous().unsqueeze(0)
        except RuntimeError as error:
            if host.is_damaged(jpeg):
                raise Declined(DAMAGED) from None
            raise RuntimeError(f"{error}, while decoding {jpeg.name!r}") from error

    @contextmanager
    def queue(self, on_host: torch.Tensor, on_device: torch.Tensor) -> Iterator[_Queue]:
        yield _Queue(self, on_host)

    def run(self, tensor: torch.Tensor, steps: Steps) -> torch.Tensor:
        raise Declined(_ONLY_DECODES)


class _Queue(NamedTuple):
    engine: CudaEngine
    payload: torch.Tensor

    def decode(self, files: Sequence[Compressed]) -> list[torch.Tensor]:
        images = self.engine._decode([file.within(self.payload) for file in files], "RGB")
        return [image.unsqueeze(0) for image in images]

    def run(self, image: torch.Tensor, launch: Launch) -> torch.Tensor:
        raise AssertionError("this engine plans no launches")


def create() -> DeviceEngine:
    if not torch.cuda.device_count():
        raise Unusable("torch finds no CUDA device; check `nvidia-smi`, and that torch is a CUDA build")
    return CudaEngine(find_decoder())
