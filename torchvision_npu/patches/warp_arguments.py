"""Turns the arguments of `affine`, `rotate` and `perspective` on tensors into a `Warp` step.

The translators follow the rules of `arguments`. v1's receive a finished matrix; v2's must ask for one.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torchvision import transforms
from torchvision.transforms import functional as v1

from ..records.steps import Size, Steps, Warp
from .arguments import fill_color, interpolation_name, is_number, numbers, require

NEEDS = (
    "torchvision.transforms._functional_tensor._compute_affine_output_size",
    "torchvision.transforms.functional._get_inverse_affine_matrix",
    "torchvision.transforms.functional._get_perspective_coeffs",
)


def _exactly(values: Any, count: int) -> list[float]:
    require(isinstance(values, (tuple, list)) and len(values) == count)
    return [float(value) for value in numbers(values, count)]


def _warp(tensor: torch.Tensor, size: Size, matrix: Sequence[float], interpolation: Any, fill: Any) -> Steps:
    mode = interpolation_name(interpolation)
    require(mode in ("nearest", "bilinear"))
    return (Warp(*size, tuple(matrix), mode, fill_color(tensor, fill)),)


def rotate_v1(
    tensor: torch.Tensor, matrix: Any, interpolation: Any = "nearest", expand: Any = False, fill: Any = None
) -> Steps:
    """On tensors torchvision measures from the centres of both images, and a step from their corners."""
    a, b, c, d, e, f = matrix = _exactly(matrix, 6)
    height, width = tensor.shape[-2:]
    new_width, new_height = width, height
    if expand:
        new_width, new_height = transforms._functional_tensor._compute_affine_output_size(
            matrix, width, height
        )
    c += (width - a * new_width - b * new_height) / 2
    f += (height - d * new_width - e * new_height) / 2
    return _warp(tensor, (new_height, new_width), (a, b, c, d, e, f), interpolation, fill)


def affine_v1(tensor: torch.Tensor, matrix: Any, interpolation: Any = "nearest", fill: Any = None) -> Steps:
    return rotate_v1(tensor, matrix, interpolation, False, fill)


def perspective_v1(
    tensor: torch.Tensor, perspective_coeffs: Any, interpolation: Any = "bilinear", fill: Any = None
) -> Steps:
    size = tensor.shape[-2], tensor.shape[-1]
    return _warp(tensor, size, _exactly(perspective_coeffs, 8), interpolation, fill)


def _from_centre(tensor: torch.Tensor, center: Any) -> list[float]:
    if center is None:
        return [0.0, 0.0]
    x, y = _exactly(center, 2)
    return [x - tensor.shape[-1] / 2, y - tensor.shape[-2] / 2]


def affine_v2(
    tensor: torch.Tensor,
    angle: Any,
    translate: Any,
    scale: Any,
    shear: Any,
    interpolation: Any = "nearest",
    fill: Any = None,
    center: Any = None,
) -> Steps:
    require(is_number(angle) and is_number(scale) and scale > 0)
    shears = [shear, 0.0] if is_number(shear) else list(numbers(shear, 2))
    matrix = v1._get_inverse_affine_matrix(
        _from_centre(tensor, center), angle, _exactly(translate, 2), scale, shears
    )
    return affine_v1(tensor, matrix, interpolation, fill)


def rotate_v2(
    tensor: torch.Tensor,
    angle: Any,
    interpolation: Any = "nearest",
    expand: Any = False,
    center: Any = None,
    fill: Any = None,
) -> Steps:
    require(is_number(angle))
    require(angle % 90 or center is not None, "quarter turns, which torch does exactly")
    matrix = v1._get_inverse_affine_matrix(_from_centre(tensor, center), -angle, [0.0, 0.0], 1.0, [0.0, 0.0])
    return rotate_v1(tensor, matrix, interpolation, expand, fill)


def perspective_v2(
    tensor: torch.Tensor,
    startpoints: Any,
    endpoints: Any,
    interpolation: Any = "bilinear",
    fill: Any = None,
    coefficients: Any = None,
) -> Steps:
    if coefficients is None:
        require(len(startpoints) == len(endpoints) == 4)
        coefficients = v1._get_perspective_coeffs(startpoints, endpoints)
    else:
        require(startpoints is None and endpoints is None)
    return perspective_v1(tensor, coefficients, interpolation, fill)
