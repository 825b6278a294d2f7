"""Importing this puts the detection kernels behind the real torch_npu's schemas, and has the simulated
products follow its HF32 setting. `aclInit` does so.
"""

import warnings

import torch
import torch_npu

from . import _detection
from ._runtime import runtime

_library = torch.library.Library("npu", "IMPL")
with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # torch warns that a kernel is replaced
    _library.impl("npu_roi_align", _detection.roi_align, "PrivateUse1")
    _library.impl("npu_roi_alignbk", _detection.roi_alignbk, "PrivateUse1")
    # Autograd then differentiates the kernel itself. The wheel's formula needs the sampled columns.
    for _key in "PrivateUse1", "AutogradPrivateUse1":
        _library.impl("npu_deformable_conv2d", _detection.deformable_conv2d, _key)


def _set_option(options: dict[str, str], original=torch_npu._C._npu_setOption) -> None:
    original(options)
    _follow_hf32()


def _follow_hf32() -> None:
    runtime.sim_set_switch(b"hf32", torch_npu.npu.matmul.allow_hf32)


torch_npu._C._npu_setOption = _set_option
_follow_hf32()
