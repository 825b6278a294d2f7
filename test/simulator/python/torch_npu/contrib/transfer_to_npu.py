"""Importing this makes a script that was written for CUDA use the NPU, for the rest of the process."""

import functools
import warnings

import torch
from torch.utils._device import _device_constructors

from .. import npu

_FUNCTIONS = (
    *("arange", "as_tensor", "eye", "linspace", "load", "logspace", "normal", "randperm", "scalar_tensor"),
    *("empty_strided", "frombuffer", "get_device_module", "set_default_device", "tensor"),
    *(
        name + suffix
        for name in ("empty", "full", "ones", "rand", "randint", "randn", "zeros")
        for suffix in ("", "_like")
    ),
)
_METHODS = ("new_empty", "new_empty_strided", "new_full", "new_ones", "new_tensor", "new_zeros", "pin_memory")
_CUDA_FUNCTIONS = (
    *("current_stream", "default_stream", "get_device_name", "set_device", "synchronize"),
    *("max_memory_allocated", "memory_allocated", "reset_peak_memory_stats"),
)
_DEVICE_KEYWORDS = ("device", "device_id", "device_type", "map_location")


def _renamed(value, number_is_device):
    if isinstance(value, str):
        return value.replace("cuda", "npu")
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device("npu", value.index)
    if isinstance(value, dict):
        return {_renamed(key, False): _renamed(item, False) for key, item in value.items()}
    return f"npu:{value}" if number_is_device and type(value) is int else value


def _redirect(owner, *names, number_is_device=False):
    def redirected(function):
        @functools.wraps(function)
        def decorated(*arguments, **keywords):
            devices = {key: _renamed(keywords[key], True) for key in _DEVICE_KEYWORDS if key in keywords}
            return function(*(_renamed(value, number_is_device) for value in arguments), **keywords | devices)

        return decorated

    for name in names:
        setattr(owner, name, redirected(getattr(owner, name)))


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls, _renamed(device, False))


def _install() -> None:
    warnings.warn("transfer_to_npu: CUDA's names now mean the NPU", ImportWarning, stacklevel=2)
    _device_constructors()  # torch remembers its factories by identity, and has to see the unwrapped ones
    for name in npu.__all__:
        if name != "amp" and not name.startswith("_"):
            setattr(torch.cuda, name, getattr(npu, name))
    torch.cuda.amp.autocast, torch.cuda.amp.GradScaler = npu.amp.autocast, npu.amp.GradScaler
    _redirect(torch.cuda, *_CUDA_FUNCTIONS)
    _redirect(torch.cuda.device, "__init__")
    _redirect(torch.autocast, "__init__")
    _redirect(torch, *_FUNCTIONS)
    _redirect(torch.Tensor, *_METHODS)
    _redirect(torch.Tensor, "to", number_is_device=True)
    _redirect(torch.nn.Module, "to", "to_empty", number_is_device=True)
    torch.Tensor.cuda, torch.Tensor.is_cuda = torch.Tensor.npu, torch.Tensor.is_npu
    torch.nn.Module.cuda = torch.nn.Module.npu
    torch.Generator = _Generator
    torch.jit.script = lambda function, *arguments, **keywords: function


_install()
