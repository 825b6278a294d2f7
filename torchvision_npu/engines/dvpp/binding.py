"""Calls a DVPP operator: describe the arguments, plan, launch on torch's current stream, clean up."""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Sequence
from ctypes import POINTER, byref, c_float, c_int64, c_uint64, c_void_p
from functools import lru_cache
from typing import Any

import torch

from .. import Declined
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

_Made = list[tuple[Any, Any]]  # each descriptor, after the function that destroys it

_initialising = threading.Lock()
_initialised_in: int | None = None  # a process id


class DvppError(RuntimeError):
    """A CANN function has failed."""


def _failure(function: str, status: int) -> DvppError:
    """CANN keeps its text for the failing thread, and only until that thread's next call."""
    text = (cann.libraries().recent_error() or b"CANN gave no message").decode(errors="replace").strip()
    return DvppError(f"{function} failed with status {status} ({_STATUSES.get(status, 'internal')}): {text}")


def _initialise() -> None:
    global _initialised_in
    with _initialising:
        if _initialised_in is None:
            status = cann.libraries().initialise(None)
            if status not in (0, _ALREADY_INITIALISED):
                raise _failure("acldvppInit", status)
            _initialised_in = os.getpid()


def require_operator(name: str) -> None:
    if name not in cann.libraries().operators:
        raise Declined("this release of CANN lacks the operator")


@lru_cache(maxsize=1024)
def _layout(shape: tuple[int, ...]) -> tuple[Any, int, Any, int]:
    """Strides come from the shape, because torch may report any for a dimension of size 1."""
    dims = (1, *shape) if len(shape) == 3 else shape
    strides = [math.prod(dims[axis + 1 :]) for axis in range(len(dims))]
    array = c_int64 * len(dims)
    return array(*dims), len(dims), array(*strides), _NCHW if len(dims) == 4 else _ND


def _describe_tensor(tensor: torch.Tensor, api: cann.Libraries, made: _Made) -> int:
    dims, rank, strides, tag = _layout(tensor.shape)
    handle = api.create_tensor(
        dims, rank, _DTYPES[tensor.dtype], strides, 0, tag, dims, rank, tensor.data_ptr()
    )
    if not handle:
        raise DvppError("aclCreateTensor failed")
    made.append((api.destroy_tensor, handle))
    return handle


def _describe_array(kind: type, values: Sequence[Any], api: cann.Libraries, made: _Made) -> Any:
    if kind is cann.IntArray:
        destroy, handle = api.destroy_ints, api.create_ints((c_int64 * len(values))(*values), len(values))
    else:
        destroy, handle = api.destroy_floats, api.create_floats((c_float * len(values))(*values), len(values))
    if not handle:
        raise DvppError(f"aclCreate{kind.__name__} failed")
    made.append((destroy, handle))
    return handle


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


def launch(name: str, source: torch.Tensor, arguments: Sequence[Any], out: torch.Tensor) -> torch.Tensor:
    """Queues one operator from one image, or one file's bytes, into `out`. Either may be any view.

    Returns `out`; for EncodeJpeg, which is waited for, the part of it that was written.
    """
    if _initialised_in not in (None, os.getpid()):  # torch_npu cannot guard a raw C call, which may hang
        raise DvppError("DVPP cannot be used in a process that was forked after its parent had used it")
    api = cann.libraries()
    plan, start = api.operators[name]
    device = out.device
    made: _Made = []
    with runtime.device(device.index):
        stream = runtime.current_stream(device.index)  # also gives this thread the device's context
        if _initialised_in is None:
            _initialise()
        source = runtime.in_base_format(source)
        if not _is_addressable(source):
            source = _fresh_like(source).copy_(source)
        target = out if _is_addressable(out) else _fresh_like(out)
        try:
            values = [
                _describe_array(kind, value, api, made) if isinstance(value, tuple) else value
                for kind, value in zip(cann.OPERATORS[name], arguments)
            ]
            size, executor = c_uint64(), c_void_p()
            described = _describe_tensor(target, api, made)
            if status := plan(_describe_tensor(source, api, made), *values, described, size, executor):
                raise _failure(f"acldvpp{name}GetWorkspaceSize", status)
            # Temporaries belong to this stream, so torch reuses them only for work queued behind ours.
            workspace = torch.empty(size.value, dtype=torch.uint8, device=device) if size.value else None
            raw_stream = runtime.raw_stream(stream)
            if not raw_stream:
                raise DvppError(f"acldvpp{name} was not launched: torch_npu could not drain its task queue")
            if status := start(
                None if workspace is None else workspace.data_ptr(), size, executor, raw_stream
            ):
                raise _failure(f"acldvpp{name}", status)
            if name == "EncodeJpeg":  # it reports the file's length by rewriting this very descriptor
                stream.synchronize()
                return target[: _length_of(described, api)]
        finally:
            for destroy, handle in made:
                destroy(handle)
        return out if target is out else out.copy_(target)
