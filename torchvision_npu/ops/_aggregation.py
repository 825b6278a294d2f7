"""The `deformable_aggregation` operator: its checks, routes and autograd."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor

from ..engines.dvpp import native_ops
from . import _aggregation_kernels as kernels
from ._arguments import Arguments
from ._library import define
from ._routes import Native, noise, routed

native_ops.driving_sdk()  # at the first call, the NPU is open and it would be too late

_NAMES = "mc_ms_feat", "spatial_shape", "scale_start_index", "sampling_location", "weights"
_PARAMETERS = ", ".join(f"Tensor {name}" for name in _NAMES)


def deformable_aggregation(
    mc_ms_feat: Tensor,
    spatial_shape: Tensor,
    scale_start_index: Tensor,
    sampling_location: Tensor,
    weights: Tensor,
) -> Tensor:
    """Sums weighted bilinear samples over P points, K cameras and S scales, for each of A anchors.

    Args:
        mc_ms_feat: [B, N, C], every map flattened row by row, and all of them joined.
        spatial_shape: [K, S, 2], each map's height and width.
        scale_start_index: [K, S], each map's first row in N.
        sampling_location: [B, A, P, K, 2] as (x, y). A point counts if both lie strictly between 0 and 1.
        weights: [B, A, P, K, S, G], one for each of G equal runs of channels.

    Returns:
        [B, A, C], in the dtype of `mc_ms_feat`.
    """
    return _forward(mc_ms_feat, spatial_shape, scale_start_index, sampling_location, weights)


def _check(inputs: tuple[Tensor, ...], grad_output: Tensor | None = None) -> Arguments:
    features, shapes, _, locations, weights = inputs
    operator = "deformable_aggregation" if grad_output is None else "deformable_aggregation_backward"
    check = Arguments(operator, **dict(zip(_NAMES, inputs)), grad_output=grad_output)
    check.not_empty()
    check.floating("mc_ms_feat", "sampling_location", "weights")
    check.shape("mc_ms_feat", "BNC")
    check.shape("spatial_shape", ["K", "S", 2])
    (batch, _, channels), (cameras, scales, _) = features.shape, shapes.shape
    check.shape("scale_start_index", [cameras, scales])
    check.shape("sampling_location", [batch, "A", "P", cameras, 2])
    check.shape("weights", [*locations.shape[:4], scales, "G"])
    if channels % weights.shape[5]:
        raise check.error(f"weights has {weights.shape[5]} groups, which do not divide {channels} channels")
    if grad_output is not None:
        check.floating("grad_output")
        check.shape("grad_output", [batch, locations.shape[1], channels])
    return check


def _check_with_maps(inputs: tuple[Tensor, ...], grad_output: Tensor | None = None) -> None:
    """A map that overruns would read another sample's pixels, or past the end."""
    check = _check(inputs, grad_output)
    features, shapes, starts, *_ = inputs
    for height, width, start in (
        torch.cat([shapes.long(), starts.long()[..., None]], 2).flatten(0, 1).tolist()
    ):
        if min(height, width) < 1:
            raise check.error(f"spatial_shape must be positive, got a map of {height}x{width}")
        if not 0 <= start <= features.shape[1] - height * width:
            raise check.error(
                f"spatial_shape and scale_start_index put a {height}x{width} map at row {start}, "
                f"but mc_ms_feat has {features.shape[1]} rows"
            )


def _trial() -> tuple[Tensor, ...]:
    shapes = torch.tensor([[[4, 6], [2, 3]], [[5, 4], [3, 2]]], device="cpu")
    starts = shapes.new_tensor([[0, 24], [30, 50]])
    return noise(2, 56, 64), shapes, starts, 1.2 * noise(2, 3, 4, 2, 2) - 0.1, noise(2, 3, 4, 2, 2, 8)


_route_forward = routed(
    "deformable_aggregation",
    kernels.forward,
    Native(native_ops.aggregation, native_ops.aggregation_declines, lambda *_: (), _trial),
)
_route_backward = routed(
    "deformable_aggregation_backward",
    kernels.backward,
    Native(
        native_ops.aggregation_backward,
        lambda _, *inputs: native_ops.aggregation_declines(*inputs),
        lambda *_: (),
        lambda: (noise(2, 3, 64), *_trial()),
    ),
)


def _forward_kernel(*inputs: Tensor) -> Tensor:
    _check_with_maps(inputs)
    return _route_forward(*inputs)


def _backward_kernel(grad_output: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    _check_with_maps(inputs, grad_output)
    return _route_backward(grad_output, *inputs)


def _forward_meta(*inputs: Tensor) -> Tensor:
    _check(inputs)
    features, *_, weights = inputs
    return features.new_empty(*weights.shape[:2], features.shape[2])


def _backward_meta(grad_output: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    _check(inputs, grad_output)
    features, _, _, locations, weights = inputs
    return tuple(tensor.new_empty(tensor.shape) for tensor in (features, locations, weights))


class _Aggregation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        return _forward(*inputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        grad_features, grad_locations, grad_weights = _backward(*grads, *ctx.saved_tensors)
        return grad_features, None, None, grad_locations, grad_weights


class _Gradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Tensor) -> tuple[Tensor, ...]:
        return _backward(*args)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> None:
        raise RuntimeError("deformable_aggregation has first derivatives only")


_forward = define(
    f"deformable_aggregation({_PARAMETERS}) -> Tensor", _forward_kernel, _forward_meta, _Aggregation.apply
)
_backward = define(
    f"deformable_aggregation_backward(Tensor grad_output, {_PARAMETERS}) -> (Tensor, Tensor, Tensor)",
    _backward_kernel,
    _backward_meta,
    _Gradients.apply,
)
PORTABLE: dict[Any, Callable[..., Any]] = {_forward: kernels.forward, _backward: kernels.backward}
