"""Calls a DVPP operator: describe the arguments, plan, launch on torch's current stream, clean up."""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Sequence
from ctypes import POINTER, byref, c_float, c_int64, c_uint64, c_void_p
from typing import Any

import torch

from .. import Refused
from . import cann, runtime

ALIGNMENT = 32  # bytes, for every tensor's address

_DTYPES = {torch.float32: 0, torch.uint8: 4}
_NCHW, _ND = 0, 2
_ALREADY_INITIALISED = 106102
_STATUSES = {
    106001: "a null argument",
    106002: "an invalid argument",
    106101: "not initialised",
    206001: "unsupported; check that CANN and the driver match",
    306001: "a runtime failure",
}

_OneDim, _FourDims = c_int64 * 1, c_int64 * 4

_initialising = threading.Lock()
_initialised_in: int | None = None  # a process id


class DvppError(RuntimeError):
    """A CANN function has failed."""


class _PlanningError(DvppError, Refused):
    pass


def _failure(function: str, status: int, kind: type[DvppError] = DvppError) -> DvppError:
    """CANN keeps its text for the failing thread, and only until that thread's next call."""
    text = (cann.libraries().recent_error() or b"CANN gave no message").decode(errors="replace").strip()
    return kind(f"{function} failed with status {status} ({_STATUSES.get(status, 'internal')}): {text}")


def _require_unforked() -> None:
    if _initialised_in not in (None, os.getpid()):  # torch_npu cannot guard a raw C call, which may hang
        raise DvppError("DVPP cannot be used in a process that was forked after its parent had used it")


def _initialise() -> None:
    global _initialised_in
    with _initialising:
        if _initialised_in is None:
            status = cann.libraries().initialise(None)
            if status not in (0, _ALREADY_INITIALISED):
                raise _failure("acldvppInit", status)
            _initialised_in = os.getpid()


def _length_of(descriptor: int, api: cann.Libraries) -> int:
    dims, rank = POINTER(c_int64)(), c_uint64()
    if status := api.view_shape(descriptor, byref(dims), byref(rank)):
        raise _failure("aclGetViewShape", status)
    try:
        return math.prod(dims[: rank.value])
    finally:
        api.delete_array(dims)


def _is_addressable(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and not tensor.data_ptr() % ALIGNMENT


def _fresh_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)


def addressable(source: torch.Tensor) -> torch.Tensor:
    source = runtime.in_base_format(source)
    return source if _is_addressable(source) else _fresh_like(source).copy_(source)


class Session:
    """Launches from one thread on the current stream of a device, which must be the current device.

    Its descriptors and its workspace serve every launch that they fit, until it ends.
    """

    def __init__(self, device: torch.device) -> None:
        _require_unforked()
        self.api, self.device = cann.libraries(), device
        self.stream = runtime.current_stream(device.index)  # also gives this thread the device's context
        if _initialised_in is None:
            _initialise()
        self._descriptors: dict[tuple[Any, ...], Any] = {}  # by their kind, then their contents
        self._workspace: torch.Tensor | None = None
        self._needed, self._executor = c_uint64(), c_void_p()

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *error: object) -> None:
        api = self.api
        destroy = {
            "Tensor": api.destroy_tensor,
            "IntArray": api.destroy_ints,
            "FloatArray": api.destroy_floats,
        }
        for key, handle in self._descriptors.items():
            destroy[key[0]](handle)

    def _keep(self, key: tuple[Any, ...], handle: Any) -> Any:
        if not handle:
            raise DvppError(f"aclCreate{key[0]} failed")
        self._descriptors[key] = handle
        return handle

    def describe(self, address: int, shape: tuple[int, ...], dtype: torch.dtype) -> int:
        """For a file's bytes, or one dense image. torch may report any stride for a dimension of size 1."""
        key = "Tensor", address, shape, dtype
        if key in self._descriptors:
            return self._descriptors[key]
        dims: Any
        strides: Any
        if len(shape) == 1:
            dims, rank, strides, tag = _OneDim(*shape), 1, _OneDim(1), _ND
        else:
            channels, height, width = shape[-3:]
            dims, rank, tag = _FourDims(1, channels, height, width), 4, _NCHW
            strides = _FourDims(channels * height * width, height * width, width, 1)
        handle = self.api.create_tensor(dims, rank, _DTYPES[dtype], strides, 0, tag, dims, rank, address)
        return self._keep(key, handle)

    def describe_tensor(self, tensor: torch.Tensor) -> int:
        return self.describe(tensor.data_ptr(), tensor.shape, tensor.dtype)

    def _describe_array(self, kind: type, values: tuple[Any, ...]) -> Any:
        key = kind.__name__, values
        if key in self._descriptors:
            return self._descriptors[key]
        if kind is cann.IntArray:
            return self._keep(key, self.api.create_ints((c_int64 * len(values))(*values), len(values)))
        return self._keep(key, self.api.create_floats((c_float * len(values))(*values), len(values)))

    def _workspace_address(self, size: int) -> int:
        # It belongs to this stream, so torch reuses it only for work queued behind ours.
        if self._workspace is None or self._workspace.numel() < size:
            self._workspace = torch.empty(size, dtype=torch.uint8, device=self.device)
        return self._workspace.data_ptr()

    def launch(self, name: str, source: int, arguments: Sequence[Any], out: int) -> None:
        """`source` and `out` are descriptors."""
        plan, start = self.api.operators[name]
        values = [
            self._describe_array(kind, value) if isinstance(value, tuple) else value
            for kind, value in zip(cann.OPERATORS[name], arguments)
        ]
        if status := plan(source, *values, out, self._needed, self._executor):
            raise _failure(f"acldvpp{name}GetWorkspaceSize", status, _PlanningError)
        workspace = self._workspace_address(self._needed.value) if self._needed.value else None
        raw_stream = runtime.raw_stream(self.stream)
        if not raw_stream:
            raise DvppError(f"acldvpp{name} was not launched: torch_npu could not drain its task queue")
        if status := start(workspace, self._needed, self._executor, raw_stream):
            raise _failure(f"acldvpp{name}", status)


def launch(name: str, source: torch.Tensor, arguments: Sequence[Any], out: torch.Tensor) -> torch.Tensor:
    """Queues one operator from one image, or one file's bytes, into `out`. Either may be any view.

    Returns `out`; for EncodeJpeg, which is waited for, the part of it that was written.
    """
    _require_unforked()
    device = out.device
    with runtime.device(device.index), Session(device) as session:
        source, target = addressable(source), out if _is_addressable(out) else _fresh_like(out)
        described = session.describe_tensor(target)
        session.launch(name, session.describe_tensor(source), arguments, described)
        if name == "EncodeJpeg":  # it reports the file's length by rewriting this very descriptor
            session.stream.synchronize()
            return target[: _length_of(described, session.api)]
        return out if target is out else out.copy_(target)
