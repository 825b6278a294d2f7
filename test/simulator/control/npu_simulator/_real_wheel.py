"""Importing this puts the detection kernels behind the real torch_npu's schemas. `aclInit` does so."""

import warnings

import torch

from . import _detection

_library = torch.library.Library("npu", "IMPL")
with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # torch warns that a kernel is replaced
    _library.impl("npu_roi_align", _detection.roi_align, "PrivateUse1")
    _library.impl("npu_roi_alignbk", _detection.roi_alignbk, "PrivateUse1")
    # Autograd then differentiates the kernel itself. The wheel's formula needs the sampled columns.
    for _key in "PrivateUse1", "AutogradPrivateUse1":
        _library.impl("npu_deformable_conv2d", _detection.deformable_conv2d, _key)
