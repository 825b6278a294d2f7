"""Enough of `torch.autocast("npu")` for a small network to compute in half precision."""

from functools import partial

import torch

_LOWER_PRECISION = ("addmm", "bmm", "conv1d", "conv2d", "conv3d", "linear", "matmul", "mm")
_FULL_PRECISION = ("cross_entropy_loss", "l1_loss", "mse_loss", "nll_loss", "smooth_l1_loss")

_library = torch.library.Library("aten", "IMPL")


def _cast(value, dtype):
    eligible = isinstance(value, torch.Tensor) and value.is_floating_point() and value.dtype != torch.float64
    return value.to(dtype) if eligible and value.device.type == "npu" else value


def _run_cast(name, *args, **kwargs):
    dtype = torch.get_autocast_dtype("npu") if name in _LOWER_PRECISION else torch.float32
    with torch.autocast("npu", enabled=False):
        return getattr(torch.ops.aten, name).default(*(_cast(value, dtype) for value in args), **kwargs)


def install() -> None:
    for name in _LOWER_PRECISION + _FULL_PRECISION:
        _library.impl(name, partial(_run_cast, name), "AutocastPrivateUse1")
