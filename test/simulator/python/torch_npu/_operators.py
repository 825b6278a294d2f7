"""The `npu_*` operators that the product calls."""

import torch
from npu_simulator import _detection

from ._formats import npu_format_cast

_NC1HWC0 = 3
_library = torch.library.Library("npu", "DEF")


def _in_private_format(kernel):
    return lambda *arguments: npu_format_cast(kernel(*arguments), _NC1HWC0)


def install() -> None:
    for schema, kernel, key in (
        (
            "npu_roi_align(Tensor self, Tensor rois, float spatial_scale, int pooled_height, "
            "int pooled_width, int sample_num, int roi_end_mode) -> Tensor",
            _in_private_format(_detection.roi_align),
            "PrivateUse1",
        ),
        (
            "npu_roi_alignbk(Tensor self, Tensor rois, int[] xdiff_shape, int pooled_width, "
            "int pooled_height, float spatial_scale, int sample_num, int? roi_end_mode=None) -> Tensor",
            _in_private_format(_detection.roi_alignbk),
            "PrivateUse1",
        ),
        (
            "npu_deformable_conv2d(Tensor input, Tensor weight, Tensor offset, Tensor? bias, "
            "int[2] kernel_size, int[] stride, int[] padding, int[] dilation=[1,1,1,1], int groups=1, "
            "int deformable_groups=1, bool modulated=True) -> (Tensor, Tensor)",
            _detection.deformable_conv2d,
            "CompositeImplicitAutograd",  # the only one of the three that has autograd
        ),
    ):
        _library.impl(_library.define(schema), kernel, key)
