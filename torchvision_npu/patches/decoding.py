"""The image decoders of `torchvision.io` and of TorchCodec, on the CPU.

Each ends in an operator, and that is replaced. So the functions' checks and warnings are stock's,
and it does not matter when a script imported them.
"""

from __future__ import annotations

import ctypes
from typing import Any, Callable

import torch

from .. import report, settings
from ..engines import Declined
from ..engines.host import engine
from ..engines.host.tensor import decoder
from ..modes import is_compiling
from . import tensors
from .arguments import require
from .mechanics import Patch, PatchOrGroup
from .on_import import OnImport

_PURPOSE = "Decodes a JPEG or a PNG on the host engine"
_UINT8, _AS_IN_FILE = 0, 2  # TorchCodec's codes for a PNG's dtype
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
    """Passes for the operator."""

    def __init__(self, operator: Any) -> None:
        self.__wrapped__ = operator

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or settings.backend() != "npu" or kwargs or not (args and _is_large_file(args[0])):
            return self.__wrapped__(*args, **kwargs)
        data, *options = args
        try:
            turns, stock = self._understand(*options)
            engine.require_core()
            decoder.require_format(bytes_of(data, 3))
            return decoder.decode(bytes_of(data), options[0], turns, stock)
        except Declined as declined:
            reason = declined.reason
        with report.declined("decode", reason):
            return self.__wrapped__(*args)

    def _understand(self, *options: Any) -> tuple[bool, Callable[..., Any]]:
        """Whether the orientation is to be applied, and stock as a function of a file and a mode."""
        raise NotImplementedError


class _TorchvisionDecoder(_Decoder):
    """Passes for the operator to TorchScript too."""

    def __init__(self, operator: Any) -> None:
        super().__init__(operator)
        torch.jit._builtins._register_builtin(self, operator._qualified_op_name)
        _registered.append(self)

    def _understand(self, *options: Any) -> tuple[bool, Callable[..., Any]]:
        require(list(map(type, options)) in ([int], [int, bool]))
        return any(options[1:]), self.__wrapped__


class _TorchCodecDecoder(_Decoder):
    def _understand(self, *options: Any) -> tuple[bool, Callable[..., Any]]:
        require(options and type(options[0]) is int)
        require(options[1:] in ((), (_UINT8,), (_AS_IN_FILE,)), "16 bits a value are asked for")
        return True, self._to_uint8 if options[1:] else self.__wrapped__

    def _to_uint8(self, data: torch.Tensor, mode: int) -> Any:
        return self.__wrapped__(data, mode, _UINT8)


_registered: list[_Decoder] = []  # TorchScript knows them by their ids, which nothing else may get

PATCHES: list[PatchOrGroup] = [
    Patch(
        f"torch.ops.image.{name}",
        _TorchvisionDecoder,
        _PURPOSE,
        needs=(
            f"torch.ops.image.{name}._qualified_op_name",
            "torch.jit._builtins._register_builtin",
            *tensors.NEEDS,
        ),
    )
    for name in ("decode_image", "decode_jpeg", "decode_png")
]
PATCHES.append(
    OnImport(
        [
            Patch(f"torchcodec.decoders._image_decoders.{name}", _TorchCodecDecoder, _PURPOSE)
            for name in ("_decode_jpeg", "_decode_png")
        ],
        tensors.NEEDS,
        feature="torchcodec.decoders.decode_jpeg",
    )
)
