"""Compiles steps to a flat program for the core.

Crops, one resize, flips and turns fold into one region to read and one resampling of only the pixels kept.
"""

from __future__ import annotations

from array import array
from collections.abc import Mapping
from typing import Any

import PIL

from .. import settings
from ..native import FILTERS
from .source import Instructions, Region, Source
from .steps import Crop, Reduce, Resize, ResizeBox, Size, Step, Steps, Transpose

Program = tuple[Region, int, Instructions]  # what to read, at which shrink, and what to do with it

PREMULTIPLY = "convert", 0  # a resampling that follows does it on the way, and only where it reads

_PILLOW_ORDERS_PASSES = int(PIL.__version__.partition(".")[0]) >= 13
_SUPPORTS = {"nearest": 1, "box": 1, "bilinear": 1, "hamming": 1, "bicubic": 2, "lanczos": 3}


def is_vertical_first(before: Size, after: Size) -> bool:
    """Rounding between the passes makes their order part of the result."""
    lost_rows, lost_columns = before[0] - after[0], before[1] - after[1]
    return _PILLOW_ORDERS_PASSES and lost_rows > 0 and lost_rows > 2 * lost_columns


def axis_of_box(box: tuple[float, ...], index: int) -> tuple[float, float]:
    """Its origin and extent along x (0) or y (1). Pillow works them out in single precision."""
    start, stop = array("f", box[index::2])
    return start, array("f", [stop - start])[0]


class _Geometry:
    """Crop to `box`, resize, crop to `window`, flip, then transpose. Without a resize there is no box."""

    resize: Any = None
    mirrored = upside_down = transposed = premultiplies = False

    def __init__(self, size: Size) -> None:
        self.window = self.box = (0, 0, size[1], size[0])

    @property
    def size(self) -> Size:
        return self.window[2:] if self.transposed else self.window[:1:-1]

    def absorb(self, step: Any) -> bool:
        kind = type(step)
        if kind is Crop:
            if self.transposed:
                step = Crop(step.width, step.height, step.left, step.top)
            left, top, width, height = self.window
            left += width - step.left - step.width if self.mirrored else step.left
            top += height - step.top - step.height if self.upside_down else step.top
            self.window = left, top, step.width, step.height
        elif step.flipped_axis:
            if (step.flipped_axis == -1) != self.transposed:
                self.mirrored = not self.mirrored
            else:
                self.upside_down = not self.upside_down
        elif kind is Transpose:
            self.transposed = not self.transposed
        # Pillow's weights are not quite symmetric, so a flip cannot move behind a resize.
        elif kind in (Resize, ResizeBox) and not (
            self.resize or self.mirrored or self.upside_down or self.transposed
        ):
            self.resize, self.box, self.window = step, self.window, (0, 0, step.width, step.height)
        else:
            return False
        return True

    def _axis(self, index: int, outputs: int, shrink: int) -> tuple[int, int, tuple[Any, ...]]:
        """The first pixel to read, how many, and the instruction's arguments."""
        start, length = self.box[index], self.box[index + 2]
        first = start // shrink
        inputs = -(-(start + length) // shrink) - first
        if type(self.resize) is ResizeBox:
            origin, extent = axis_of_box(self.resize.box, index)
        else:
            origin, extent = start / shrink - first, length / shrink
        kept, count, scale = self.window[index], self.window[index + 2], extent / outputs
        reach = _SUPPORTS[self.resize.interpolation] * (scale if scale > 1 else 1) + 1
        low, high = origin + (kept + 0.5) * scale - reach, origin + (kept + count - 0.5) * scale + reach + 1
        low, high = int(low) if low > 0 else 0, int(high) if high < inputs else inputs
        return first + low, high - low, (low, inputs, origin, extent, outputs, kept, count)

    def program(self, can_shrink: bool) -> Program:
        region, shrink, resize = self.window, 1, self.resize
        instructions: Instructions = (("hflip",),) if self.mirrored else ()
        if resize:
            across, down = self.box[2] // resize.width, self.box[3] // resize.height
            if can_shrink and across > 1 < down and type(resize) is Resize and settings.precision() == "fast":
                shrink = min(8, 1 << min(across, down).bit_length() - 1)  # the resize still need not enlarge
            left, width, x = self._axis(0, resize.width, shrink)
            top, height, y = self._axis(1, resize.height, shrink)
            order = is_vertical_first((y[1], x[1]), (resize.height, resize.width))
            region = left, top, width, height
            how = FILTERS[resize.interpolation], order, self.mirrored, self.premultiplies
            instructions = (("resize", *x, *y, *how),)
        if self.upside_down:
            instructions += (("vflip",),)
        return region, shrink, (*instructions, ("transpose",)) if self.transposed else instructions


def _averages(step: Step) -> bool:
    return type(step) in (Resize, ResizeBox, Reduce) and not step.keeps_values


def compiled(source: Source, steps: Steps, kernels: Mapping[type[Step], Any]) -> Program:
    """`kernels` gives the instruction of each step that is not geometry."""
    geometry = _Geometry(source.size)
    stages: list[tuple[_Geometry, Instructions]] = []
    following: Instructions = ()
    for step in steps:
        premultiplies = following[-1:] == (PREMULTIPLY,) and _averages(step)
        if premultiplies:
            following = following[:-1]
        if (not following or step.selects_pixels) and geometry.absorb(step):
            geometry.premultiplies |= premultiplies
            continue
        kernel = kernels[type(step)]
        if kernel.instruction:
            instruction = kernel.instruction(step)
            following += ((*instruction[:-1], True) if premultiplies else instruction,)
        if not kernel.is_pointwise:  # or a crop or a flip can still move in front of it
            stages.append((geometry, following))
            geometry = _Geometry(step.size_after(geometry.size) if kernel.instruction else geometry.size)
            following = ()
            if not kernel.instruction:
                geometry.absorb(step)
                geometry.premultiplies = premultiplies
    (geometry, following), *later = *stages, (geometry, following)
    region, shrink, instructions = geometry.program(source.can_shrink)
    instructions += following
    for geometry, following in later:
        crop, _, moves = geometry.program(False)
        instructions += (("crop", *crop), *moves, *following)
    return region, shrink, instructions
