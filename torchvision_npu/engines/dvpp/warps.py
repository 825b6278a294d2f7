"""Restates a `Warp` step in the conventions of DVPP's three geometric operators.

A step maps output to input, with pixel centres on the halves. DVPP has them on whole numbers, and wants
the forward matrix for an affine warp but the inverse for a perspective.
"""

from __future__ import annotations

import math
from ctypes import c_float

import numpy as np

from ...records.steps import Size, Warp

_TO_HALVES = np.array([[1, 0, 0.5], [0, 1, 0.5], [0, 0, 1]])
_TO_WHOLES = np.linalg.inv(_TO_HALVES)
_TINY = 1e-9


def _inverse(step: Warp) -> np.ndarray:
    return _TO_WHOLES @ np.reshape((*(*step.matrix, 0, 0)[:8], 1), (3, 3)) @ _TO_HALVES


def affine_matrix(step: Warp) -> tuple[float, ...]:
    return tuple(np.linalg.inv(_inverse(step))[:2].flat)


def perspective_matrix(step: Warp) -> tuple[float, ...]:
    inverse = _inverse(step)
    return tuple((inverse / inverse[2, 2]).flat)


def angle(step: Warp) -> float:
    """Counter-clockwise, in degrees, as the C float that DVPP receives."""
    return c_float(math.degrees(math.atan2(step.matrix[3], step.matrix[0]))).value


def _is_expanding_rotation(step: Warp, size: Size) -> bool:
    """Only `Rotate` can change the size. It turns about the centre, and works the new size out itself."""
    turn = math.radians(angle(step))
    cos, sin = round(math.cos(turn), 15), round(math.sin(turn), 15)
    height, width = size
    reaches = abs(sin) * width + abs(cos) * height, abs(cos) * width + abs(sin) * height
    expanded = [
        math.ceil((side + reach) / 2) - math.floor((side - reach) / 2) for side, reach in zip(size, reaches)
    ]
    x, y = step.width / 2, step.height / 2
    centred = cos, -sin, width / 2 - cos * x + sin * y, sin, cos, height / 2 - sin * x - cos * y
    return expanded == [step.height, step.width] and np.allclose(step.matrix, centred, atol=1e-3)


def is_expressible(step: Warp, size: Size) -> bool:
    if step.size_after(size) != size:
        return len(step.matrix) == 6 and _is_expanding_rotation(step, size)
    inverse = _inverse(step)
    return abs(np.linalg.det(inverse)) > _TINY and abs(inverse[2, 2]) > _TINY
