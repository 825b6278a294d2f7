"""Folds crops, one resize, flips and turns into one read and one resampling of only the pixels kept."""

from __future__ import annotations

from array import array
from time import perf_counter

import PIL

from ... import report, settings
from ...records.source import Source
from ...records.steps import Crop, Resize, ResizeBox, Size, Step, Transpose
from .native import FILTERS, core

Axis = tuple[int, float, float, int, int, int]  # inputs, origin, extent, outputs, the first kept, how many
Resampling = tuple[int, int, Axis, Axis, int, bool, bool]  # left, top, x, y, filter, vertical first, mirrored

_PILLOW_ORDERS_PASSES = int(PIL.__version__.partition(".")[0]) >= 13


def is_vertical_first(before: Size, after: Size) -> bool:
    """Rounding between the passes makes their order part of the result."""
    lost_rows, lost_columns = before[0] - after[0], before[1] - after[1]
    return _PILLOW_ORDERS_PASSES and lost_rows > 0 and lost_rows > 2 * lost_columns


def axis_of_box(box: tuple[float, ...], index: int) -> tuple[float, float]:
    """Its origin and extent along x (0) or y (1). Pillow works them out in single precision."""
    start, stop = array("f", box[index::2])
    return start, array("f", [stop - start])[0]


class Geometry:
    """Crop to `box`, resize, crop to `window`, flip, then transpose. Without a resize there is no box."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.window = self.box = (0, 0, source.size[1], source.size[0])
        self.resize: Resize | ResizeBox | None = None
        self.mirrored = self.upside_down = self.transposed = False

    def absorb(self, step: Step) -> bool:
        if isinstance(step, Crop):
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
        elif isinstance(step, Transpose):
            self.transposed = not self.transposed
        # Pillow's weights are not quite symmetric, so a flip cannot move behind a resize.
        elif isinstance(step, (Resize, ResizeBox)) and not (
            self.resize or self.mirrored or self.upside_down or self.transposed
        ):
            self.resize, self.box, self.window = step, self.window, (0, 0, step.width, step.height)
        else:
            return False
        return True

    def render(self) -> core.Picture:
        if self.resize:
            picture = self._resampled(self.resize)
        else:
            picture = self.source.read(self.window, 1)
            if self.mirrored:
                picture = picture.mirror()
        if self.upside_down:
            picture = picture.upside_down()
        return picture.transpose() if self.transposed else picture

    def _shrink(self, resize: Resize | ResizeBox) -> int:
        """The smallest scale that libjpeg can decode at and that the resize still need not enlarge."""
        spare = min(self.box[2] // resize.width, self.box[3] // resize.height)
        if (
            spare < 2
            or not self.source.jpeg
            or isinstance(resize, ResizeBox)
            or settings.precision() != "fast"
        ):
            return 1
        return 8 if spare >= 8 else 4 if spare >= 4 else 2

    def resampling(self, resize: Resize | ResizeBox) -> tuple[int, Resampling]:
        """The scale to decode at, and what to do with the pixels."""
        shrink = self._shrink(resize)
        left, x = self._axis(resize, 0, resize.width, shrink)
        top, y = self._axis(resize, 1, resize.height, shrink)
        vertical_first = is_vertical_first((y[0], x[0]), (resize.height, resize.width))
        return shrink, (left, top, x, y, FILTERS[resize.interpolation], vertical_first, self.mirrored)

    def _axis(self, resize: Resize | ResizeBox, index: int, out_size: int, shrink: int) -> tuple[int, Axis]:
        start, length = self.box[index], self.box[index + 2]
        first, stop = start // shrink, -(-(start + length) // shrink)
        if isinstance(resize, ResizeBox):
            origin, extent = axis_of_box(resize.box, index)
        else:
            origin, extent = start / shrink - first, length / shrink
        return first, (stop - first, origin, extent, out_size, self.window[index], self.window[index + 2])

    def _resampled(self, resize: Resize | ResizeBox) -> core.Picture:
        shrink, (left, top, x, y, filter, vertical_first, mirrored) = self.resampling(resize)
        (across, width), (down, height) = core.needed_span(x, filter), core.needed_span(y, filter)
        picture = self.source.read((left + across, top + down, width, height), shrink)
        started = perf_counter()
        picture = picture.resample(x, y, filter, vertical_first, mirrored)
        report.note(resize.operation, "host", started)
        return picture
