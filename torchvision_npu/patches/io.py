"""JPEG coding to and from an NPU. Naming the device is the request, so no backend need be set."""

from __future__ import annotations

from enum import Enum
from typing import Any, Callable

import torch
import torchvision

from .. import report
from ..engines import Declined, selection
from ..engines.host.opening import Request, opened
from ..modes import is_compiling
from .arguments import require
from .decoding import bytes_of
from .mechanics import Group, Patch, resolve, standing_in

_CHANNELS = {"UNCHANGED": None, "GRAY": 1, "RGB": 3}


def _is_npu(device: Any) -> bool:
    return isinstance(device, (str, torch.device)) and str(device).partition(":")[0] == "npu"


def _is_on_npu(image: Any) -> bool:
    return isinstance(image, torch.Tensor) and _is_npu(image.device)


def _dvpp(device: torch.device) -> Any:
    choice = selection.opened(device.index)
    if choice.name != "dvpp":
        raise Declined(choice.passed_over["dvpp"])
    return choice.device_engine


def _decode_on_dvpp(data: Any, mode: Any, device: torch.device) -> torch.Tensor:
    engine = _dvpp(device)
    name = mode.name if isinstance(mode, Enum) else mode.upper() if isinstance(mode, str) else None
    require(name in _CHANNELS and data.dtype == torch.uint8 and data.ndim == 1 and data.is_contiguous())
    file = opened(bytes_of(data), Request()).source.jpeg
    with engine.runtime.device(engine.runtime.current_device() if device.index is None else device.index):
        return engine.decode(file, _CHANNELS[name or ""] or len(file.sampling))[0]


def _decoder(original: Any) -> Any:
    unchanged = resolve("torchvision.io.ImageReadMode.UNCHANGED")

    def decode_one(data: torch.Tensor, mode: Any, device: torch.device, **options: Any) -> torch.Tensor:
        try:
            return _decode_on_dvpp(data, mode, device)
        except Declined as declined:
            reason = declined.reason
        with report.declined("decode", reason):
            return original(data, mode, "cpu", **options).to(device)

    def decode_jpeg(input: Any, mode: Any = unchanged, device: Any = "cpu", *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or not _is_npu(device):
            return original(input, mode, device, *args, **kwargs)
        files = input if isinstance(input, list) else [input]
        options = {**dict(zip(["apply_exif_orientation"], args)), **kwargs}
        fits = len(options) == len(args) + len(kwargs) and set(options) <= {"apply_exif_orientation"}
        if not (fits and files and all(isinstance(file, torch.Tensor) and file.is_cpu for file in files)):
            return original(input, mode, "cpu", *args, **kwargs)  # for its error
        selection.choice()  # torch knows the device's name only once torch_npu is imported
        decoded = [decode_one(file, mode, torch.device(device), **options) for file in files]
        return decoded if files is input else decoded[0]

    return standing_in(original, decode_jpeg)


def _encoder(original: Any) -> Any:
    def encode_one(image: Any, quality: Any) -> torch.Tensor:
        if not _is_on_npu(image):
            return original(image, quality)
        if image.ndim == 4 and len(image) == 1:  # as the loader gives it
            image = image[0]
        try:
            require(image.dtype == torch.uint8 and image.ndim == 3 and len(image) in (1, 3))
            require(isinstance(quality, int) and 1 <= quality <= 100)
            return _dvpp(image.device).encode(image.as_subclass(torch.Tensor), quality)
        except Declined as declined:
            reason = declined.reason
        with report.declined("encode", reason):
            return original(image.cpu(), quality).to(image.device)

    def encode_jpeg(input: Any, quality: Any = 75) -> Any:
        pictures = input if isinstance(input, list) else [input]
        if is_compiling() or not any(map(_is_on_npu, pictures)):
            return original(input, quality)
        files = [encode_one(image, quality) for image in pictures]
        return files if pictures is input else files[0]

    return standing_in(original, encode_jpeg)


def _writer(original: Any) -> Any:
    def write_jpeg(input: Any, filename: Any, quality: Any = 75) -> Any:
        if is_compiling() or not _is_on_npu(input):
            return original(input, filename, quality)
        return torchvision.io.write_file(filename, torchvision.io.encode_jpeg(input, quality).cpu())

    return standing_in(original, write_jpeg)


def _in_both_modules(name: str, make: Callable[[Any], Any], purpose: str) -> list[Patch]:
    return [
        Patch(f"torchvision.io.image.{name}", make, purpose),
        Patch(f"torchvision.io.{name}", lambda _: getattr(torchvision.io.image, name), purpose),
    ]


PATCHES = [
    Group(_in_both_modules("decode_jpeg", _decoder, "Accepts `device='npu'`")),
    Group(
        _in_both_modules("encode_jpeg", _encoder, "Accepts NPU tensors")
        + _in_both_modules("write_jpeg", _writer, "Accepts an NPU tensor"),
        needs=("torchvision.io.write_file",),
    ),
]
