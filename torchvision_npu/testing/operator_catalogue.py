"""The package's eight operators, described for the checker."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any, Callable

import torch
import torchvision
from torch import Tensor

from .. import ops
from ..ops import _aggregation, _detection, _swiglu
from . import operator_references as references
from .operator_case import OperatorCase, Sample

Samples = Iterator[Sample]
BadInputs = Iterator[tuple[Sample, str]]


def _normal(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.randn(shape).to(dtype)


def _nms(dtype: torch.dtype) -> Samples:
    corner = 20 * torch.rand(120, 2)
    boxes = torch.cat([corner, corner + 4 + 8 * torch.rand(120, 2)], 1).to(dtype)
    yield {"boxes": boxes, "scores": _normal(dtype, 120), "iou_threshold": 0.4}
    yield {"boxes": boxes.round(), "scores": -torch.randint(1, 4, (120,)).to(dtype), "iou_threshold": 0.1}
    # No empty sample: torchvision's meta kernel promises the compiler at least two boxes.
    yield {"boxes": boxes[:9], "scores": _normal(dtype, 9), "iou_threshold": 1.0}


def _bad_nms(dtype: torch.dtype) -> BadInputs:
    good = next(_nms(dtype))
    yield {**good, "boxes": good["boxes"][:, :3]}, "boxes"
    yield {**good, "scores": good["scores"][1:]}, "scores"


def _regions(channels: int, options: tuple[Sample, Sample], dtype: torch.dtype) -> Samples:
    input = _normal(dtype, 2, channels, 9, 11)
    inside = torch.tensor([[0, 0.4, 0.7, 18.1, 14.3], [1, 3.3, 1.7, 14.9, 12.2], [1, 8.2, 6.4, 10.9, 9.6]])
    outside = torch.tensor([[-7, -5, 9, 7], [13, 9, 41, 37], [50, 50, 61, 58], [-60, -60, 90, 90]])
    common = {"input": input, "output_size": (2, 3), "spatial_scale": 0.5}
    yield {**common, "boxes": inside.to(dtype), **options[0]}
    yield {**common, "boxes": [outside.to(dtype), inside[:, 1:].to(dtype)], **options[1]}
    yield {**common, "boxes": inside[:0].to(dtype)}


def _bad_regions(channels: int, dtype: torch.dtype) -> BadInputs:
    good = next(_regions(channels, ({}, {}), dtype))
    other = torch.float16 if dtype == torch.float32 else torch.float32
    yield {**good, "boxes": good["boxes"].to(other)}, "type"
    if channels % 6 == 0:
        yield {**good, "output_size": (5, 1)}, "multiple"


def _convolutions(dtype: torch.dtype) -> Samples:
    grouped: Sample = {
        "input": _normal(dtype, 2, 4, 5, 6),
        "offset": _normal(dtype, 2, 24, 3, 4),
        "weight": _normal(dtype, 6, 2, 3, 2),
        "bias": _normal(dtype, 6),
        "mask": torch.rand(2, 12, 3, 4).to(dtype),
        "stride": (2, 1),
        "padding": (1, 0),
        "dilation": (1, 2),
    }
    yield grouped
    offset = (3 * _normal(dtype, 1, 8, 3, 3)).round()
    yield {"input": _normal(dtype, 1, 3, 4, 4), "offset": offset, "weight": _normal(dtype, 2, 3, 2, 2)}
    yield {**grouped, **{name: grouped[name][:0] for name in ("input", "offset", "mask")}}
    # Only this one is wide enough for Ascend's kernel.
    yield {
        **grouped,
        "input": _normal(dtype, 1, 104, 5, 6) / 4,
        "offset": grouped["offset"][:1, :12],
        "weight": _normal(dtype, 2, 52, 3, 2) / 4,
        "bias": grouped["bias"][:2],
        "mask": grouped["mask"][:1, :6],
    }


def _bad_convolutions(dtype: torch.dtype) -> BadInputs:
    good = next(_convolutions(dtype))
    yield {**good, "offset": good["offset"][:, :, 1:]}, "offset"
    yield {**good, "mask": good["mask"][:, 1:]}, "mask"
    yield {**good, "stride": (1, -1)}, "stride"


def _aggregations(dtype: torch.dtype) -> Samples:
    for batch, channels, groups, sizes in (
        (2, 64, 8, [[[4, 6], [2, 3]], [[5, 3], [1, 2]]]),
        (1, 6, 3, [[[3, 5]]]),
    ):
        shapes = torch.tensor(sizes)
        areas = shapes.prod(2)
        locations = 1.2 * torch.rand(batch, 3, 4, len(sizes), 2) - 0.1
        if batch == 1:
            locations[0, 0, :, 0] = torch.tensor([[0, 0.5], [0.5, 1], [float("nan"), 0.5], [0.01, 0.99]])
        yield {
            "mc_ms_feat": _normal(dtype, batch, int(areas.sum()), channels),
            "spatial_shape": shapes,
            "scale_start_index": areas.flatten().cumsum(0).view_as(areas) - areas,
            "sampling_location": locations.to(dtype),
            "weights": (torch.rand(batch, 3, 4, *areas.shape, groups) / 4).to(dtype),
        }


def _bad_aggregations(dtype: torch.dtype) -> BadInputs:
    good = next(_aggregations(dtype))
    for name, tensor in good.items():
        yield {**good, name: tensor[:0]}, f"{name} must not be empty"
        yield {**good, name: tensor[None]}, f"{name} must have shape"
    yield {**good, "weights": good["weights"][..., :7]}, "weights has 7 groups"
    yield {**good, "weights": good["weights"][:, 1:]}, "weights must have shape"
    yield {**good, "sampling_location": good["sampling_location"].long()}, "sampling_location must be float"
    yield {**good, "mc_ms_feat": good["mc_ms_feat"][:, 1:]}, "mc_ms_feat has 46 rows"
    yield {**good, "scale_start_index": good["scale_start_index"] - 1}, "scale_start_index .* at row -1"
    yield {**good, "spatial_shape": good["spatial_shape"] - 1}, "spatial_shape must be positive"


def _swiglus(dtype: torch.dtype) -> Samples:
    x, weight = 2 * _normal(dtype, 2, 3, 16), _normal(torch.promote_types(dtype, torch.float32), 3, 2)
    yield {"x": x, "weight": weight, "group_index": torch.tensor([1, 0, 3]), "clamp_limit": 2.0}
    yield {"x": x.round().transpose(0, 1), "group_index": torch.tensor([9]), "clamp_limit": 1.0}
    yield {"x": x[0, 0], "weight": weight[0, 0]}
    yield {"x": x[:0], "weight": weight[:0], "clamp_limit": 0.0}


def _bad_swiglus(dtype: torch.dtype) -> BadInputs:
    good = next(_swiglus(dtype))
    yield {**good, "weight": torch.ones(5)}, "weight has 5 elements, but x has 6 rows"
    yield {**good, "weight": good["weight"].half()}, "weight must be float32"
    for x in good["x"].int(), good["x"][..., :0], good["x"][..., 1:]:
        yield {**good, "x": x}, "x must be"
    for group_index in torch.tensor([[1]]), torch.tensor([1]).int(), torch.tensor([1])[:0]:
        yield {**good, "group_index": group_index}, "group_index must be"
    for limit in -2.0, float("nan"):
        yield {**good, "clamp_limit": limit}, "clamp_limit must be"


def _torchvision(name: str, samples: Callable[..., Any], bad_inputs: Callable[..., Any]) -> OperatorCase:
    """The reference is the same function on the CPU, where torchvision's own kernel runs."""
    function = getattr(torchvision.ops, name)
    decompositions = {
        getattr(torch.ops.torchvision, operator).default: kernel
        for operator, kernel in _detection.PORTABLE.items()
    }
    return OperatorCase(
        name,
        function,
        function,
        samples,
        bad_inputs,
        no_grad=("boxes", "scores"),
        decompositions=decompositions,
    )


def _pooling(name: str, first: Sample, second: Sample) -> OperatorCase:
    channels = 12 if name.startswith("ps_") else 4
    return _torchvision(name, partial(_regions, channels, (first, second)), partial(_bad_regions, channels))


DETECTION = (
    _torchvision("nms", _nms, _bad_nms),
    _pooling("roi_align", {"sampling_ratio": 2}, {"aligned": True}),
    _pooling("roi_pool", {}, {}),
    _pooling("ps_roi_align", {"sampling_ratio": 2}, {}),
    _pooling("ps_roi_pool", {}, {}),
    _torchvision("deform_conv2d", _convolutions, _bad_convolutions),
)
FUSED = (
    OperatorCase(
        "deformable_aggregation",
        ops.deformable_aggregation,
        references.deformable_aggregation,
        _aggregations,
        _bad_aggregations,
        decompositions=_aggregation.PORTABLE,
    ),
    OperatorCase(
        "swiglu_group",
        ops.swiglu_group,
        references.swiglu_group,
        _swiglus,
        _bad_swiglus,
        decompositions=_swiglu.PORTABLE,
    ),
)
