"""Deformable aggregation and its gradients in torch operations. Only visible points cost anything."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from ._chunks import chunks, working_dtype
from ._rows import Corners, blend, corners, spread


class _Points(NamedTuple):
    places: Tensor  # [m], in the flattened [B, A, P, K]
    anchors: Tensor  # [m], in the flattened [B, A]
    sizes: Tensor  # [m, S, 2]
    around: Corners  # [m, S, ...]
    weights: Tensor  # [m, S, G]


def _visible(
    features: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor
) -> Iterator[_Points]:
    _, pixels, channels = features.shape
    _, anchors, points, cameras, scales, groups = weights.shape
    dtype, shapes, starts = working_dtype(features), shapes.long(), starts.long()
    locations, weights = locations.reshape(-1, 2).to(dtype), weights.reshape(-1, scales, groups)
    visible = ((locations > 0) & (locations < 1)).all(1).nonzero()[:, 0]
    # Geometry is cheap per point but takes many operations, so it is worked out for several chunks at once.
    for batch in chunks(len(visible), 16 * scales + scales * groups, features.device):
        places = visible[batch]
        anchor, camera = places // (points * cameras), places % cameras
        sizes = shapes.index_select(0, camera)
        height, width = sizes.unbind(2)
        x, y = locations.index_select(0, places)[:, :, None].unbind(1)
        first_row = starts.index_select(0, camera) + (anchor // anchors * pixels)[:, None]
        around = corners(y * height - 0.5, x * width - 0.5, height, width, first_row)
        chosen = weights.index_select(0, places).to(dtype)
        for part in chunks(len(places), 4 * scales * channels, features.device):
            some = Corners(*(field[part] for field in around))
            yield _Points(places[part], anchor[part], sizes[part], some, chosen[part])


def forward(features: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
    batch, anchors, *_, groups = weights.shape
    table = features.flatten(0, 1).contiguous()
    output = table.new_zeros(batch, anchors, table.shape[1], dtype=working_dtype(table))
    for points in _visible(features, shapes, starts, locations, weights):
        samples = blend(points.around.values(table).to(output.dtype), points.around.weights())
        weighted = samples.unflatten(2, (groups, -1)).mul_(points.weights[..., None])
        output.flatten(0, 1).index_add_(0, points.anchors, weighted.sum(1).flatten(1))
    return output.to(features.dtype)


def backward(
    grad: Tensor, features: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    dtype, groups = working_dtype(features), weights.shape[-1]
    table, grad = features.flatten(0, 1).contiguous(), grad.flatten(0, 1).to(dtype).contiguous()
    grad_features = grad.new_zeros(features.shape)
    grad_locations, grad_weights = grad.new_zeros(locations.shape), grad.new_zeros(weights.shape)
    for points in _visible(features, shapes, starts, locations, weights):
        rows, bilinear = points.around.rows, points.around.weights()
        upstream = grad.index_select(0, points.anchors).unflatten(1, (1, groups, -1))
        spread(grad_features.flatten(0, 1), rows, bilinear, (upstream * points.weights[..., None]).flatten(2))
        values = points.around.values(table).to(dtype).unflatten(3, (groups, -1))
        by_group = values.mul_(upstream[:, None]).sum(4)
        grad_weights.flatten(0, 3)[points.places] = (by_group * bilinear[..., None]).sum(2)
        by_corner = (by_group * points.weights[:, :, None]).sum(3)
        by_axis = (by_corner[:, :, None] * points.around.derivatives()).sum(3) * points.sizes
        grad_locations.flatten(0, 3)[points.places] = by_axis.sum(1).flip(1)
    return (
        grad_features.to(features.dtype),
        grad_locations.to(locations.dtype),
        grad_weights.to(weights.dtype),
    )
