"""`decode_image`, `decode_jpeg` and `read_image` on the CPU.

All three end in two operators, and those are replaced. So the functions' checks and warnings are stock's,
and it does not matter when a script imported them.
"""

from __future__ import annotations

import ctypes
from typing import Any

import torch

from .. import report, settings
from ..deferred import cached
from ..engines import Declined
from ..engines.host import engine
from ..engines.host.tensor.decoder import CHANNELS, decode
from ..reasons import Cure, Reason, cure_of
from ..sources import jpeg_header as jpeg
from . import tensors
from .arguments import require
from .mechanics import Patch, is_compiling

_SMALLEST_FILE = 6000  # in bytes; below it, reading the header in Python costs more than the core saves


def bytes_of(data: torch.Tensor, count: int | None = None) -> bytes:
    """Of a contiguous uint8 CPU tensor. After `numpy()` the script could never resize it."""
    require(data.data_ptr() and data.numel() < 1 << 31 and not data.is_neg())  # `string_at` takes a C int
    return ctypes.string_at(data.data_ptr(), count or data.numel())


def _is_large_file(data: Any) -> bool:
    return (
        type(data) is torch.Tensor
        and data.numel() >= _SMALLEST_FILE
        and (data.dtype, data.ndim, data.layout) == (torch.uint8, 1, torch.strided)
        and data.is_cpu
        and data.is_contiguous()
        and not (tensors.is_in_mode() or tensors.is_being_traced(data))
    )


class _Decoder:
    """Passes for the operator, to TorchScript too."""

    def __init__(self, operator: Any) -> None:
        self.__wrapped__ = operator
        torch.jit._builtins._register_builtin(self, operator._qualified_op_name)
        _registered.append(self)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or settings.backend() != "npu" or kwargs or not (args and _is_large_file(args[0])):
            return self.__wrapped__(*args, **kwargs)
        try:
            return self._decode(*args)
        except Declined as declined:
            is_cached = cure_of(declined.reason) is Cure.CACHE
            reason = Reason(
                f"{declined}, given to torchvision.io",
                Cure.PILLOW_AND_CACHE if is_cached else cure_of(declined.reason),
            )
        with report.declined("decode", reason):
            return self.__wrapped__(*args)

    def _decode(self, data: torch.Tensor, *options: Any) -> torch.Tensor:
        require(list(map(type, options)) in ([int], [int, bool]))
        require(options[0] in CHANNELS, "a mode with alpha")
        engine.require_core()
        start = bytes_of(data, 4)
        require(
            start[:3] == jpeg.SIGNATURE, cached.UNCACHED if start in (b"\x89PNG", b"RIFF") else jpeg.NOT_JPEG
        )
        file = jpeg.parse(bytes_of(data), "<bytes>")
        require(not file.is_progressive, Reason("a progressive JPEG", Cure.CACHE))
        require(not any(options[1:]) or not file.has_exif, "the EXIF orientation is to be applied")
        return decode(file, options[0], self.__wrapped__)


_registered: list[_Decoder] = []  # TorchScript knows them by their ids, which nothing else may get

PATCHES = [
    Patch(
        f"torch.ops.image.{name}",
        _Decoder,
        "Decodes a baseline JPEG on the host engine",
        needs=(
            f"torch.ops.image.{name}._qualified_op_name",
            "torch.jit._builtins._register_builtin",
            *tensors.NEEDS,
        ),
    )
    for name in ("decode_image", "decode_jpeg")
]
