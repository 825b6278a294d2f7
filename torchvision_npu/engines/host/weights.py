"""The integer weights of a resize of uint8, Pillow's or torch's, for a device to multiply by."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ...native import FILTERS, core
from ...records import Declined
from ...records.geometry import axis_of_box
from ...records.steps import PILLOW, Crop, Resize, ResizeBox, Size
from .tensor import kernels


class AxisWeights(NamedTuple):
    start: int  # the first input that is read
    inputs: int
    outputs: int
    taps: int  # the most inputs of one output
    entries: np.ndarray  # rows of an output, an input from `start` on, and a weight in units of 2 ** -22


def _is_fused(step: Resize, size: Size) -> bool:
    """How the installed torch works out its 16-bit weights. Declines if it resizes in another way."""
    row = size[1] + step.reads_view
    layouts = (1, 3 * row, 3), (size[0] * row, row, 1)
    rounding, other = (kernels.rounding_of(step, (3, *size), strides) for strides in layouts)
    is_in_floats, is_fused, _ = rounding
    if is_in_floats or rounding != other or step.interpolation == "nearest":
        raise Declined("torch does this resize in floats, which a device may round differently")
    return is_fused


def weights_of(step: Resize | ResizeBox, size: Size, kept: Crop) -> tuple[AxisWeights, AxisWeights]:
    """Down and across, for the part of the result that is kept."""
    is_torchs = step.arithmetic != PILLOW
    is_fused = is_torchs and isinstance(step, Resize) and _is_fused(step, size)

    def along(index: int, inputs: int, outputs: int, first: int, count: int) -> AxisWeights:
        origin, extent = axis_of_box(step.box, index) if isinstance(step, ResizeBox) else (0, inputs)
        axis = inputs, origin, extent, outputs, first, count
        entries, start, read, taps = core.resize_weights(
            axis, FILTERS[step.interpolation], is_torchs, is_fused
        )
        return AxisWeights(start, read, count, taps, np.frombuffer(entries, np.int32).reshape(-1, 3))

    down = along(1, size[0], step.height, kept.top, kept.height)
    return down, along(0, size[1], step.width, kept.left, kept.width)
