"""Every name that this package takes from torch_npu. Importing this module imports it."""

from __future__ import annotations

import functools
import warnings

import torch
import torch_npu

DEVICE_TYPE = "npu"
VERSION: str = torch_npu.__version__

_NCHW, _ND = 0, 2  # every other format is tiled, although torch reports dense strides

Stream = torch_npu.npu.Stream
current_device = torch_npu.npu.current_device
current_stream = torch_npu.npu.current_stream
device = torch_npu.npu.device
device_count = torch_npu.npu.device_count
extension = torch_npu._C
get_device_name = torch_npu.npu.get_device_name
is_in_bad_fork = torch_npu.npu._is_in_bad_fork
is_initialized = torch_npu.npu.is_initialized
max_memory_allocated = torch_npu.npu.max_memory_allocated
stream = torch_npu.npu.stream
synchronize = torch_npu.npu.synchronize


def raw_stream(wrapper: Stream) -> int:  # type: ignore[valid-type]
    """Each read first drains the current device's host queue, so the value must never be kept."""
    return wrapper.npu_stream  # type: ignore[attr-defined]


def in_base_format(tensor: torch.Tensor) -> torch.Tensor:
    if int(torch_npu.get_npu_format(tensor)) in (_NCHW, _ND):
        return tensor
    return torch_npu.npu_format_cast(tensor, _ND)


@functools.cache
def warn_if_compiling() -> None:
    """Asking opens the device, so call this only on the way to using it."""
    if not torch_npu.npu.is_jit_compile_false():
        warnings.warn(
            "torchvision_npu: jit_compile is on, so the NPU compiles its operators again for each new size "
            "of image or number of boxes. Call torch.npu.set_compile_mode(jit_compile=False) first.",
            stacklevel=2,
        )
