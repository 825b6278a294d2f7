"""Folds crops, one resize and flips into a single read and a single resampling of only the pixels kept."""

from __future__ import annotations

from time import perf_counter

import PIL

from ... import report, settings
from ...records.steps import Crop, HorizontalFlip, Resize, Size, Step, VerticalFlip
from .native import FILTERS, core
from .sources import JpegSource, Source

_PILLOW_ORDERS_PASSES = int(PIL.__version__.partition(".")[0]) >= 13


def is_vertical_first(before: Size, after: Size) -> bool:
    """Rounding between the passes makes their order part of the result."""
    lost_rows, lost_columns = before[0] - after[0], before[1] - after[1]
    return _PILLOW_ORDERS_PASSES and lost_rows > 0 and lost_rows > 2 * lost_columns


class Geometry:
    """Crop to `box`, resize, crop to `window`, then flip. Without a resize there is only the window."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.window = self.box = (0, 0, source.size[1], source.size[0])
        self.resize: Resize | None = None
        self.mirrored = self.upside_down = False

    def absorb(self, step: Step) -> bool:
        if isinstance(step, Crop):
            left, top, width, height = self.window
            left += width - step.left - step.width if self.mirrored else step.left
            top += height - step.top - step.height if self.upside_down else step.top
            self.window = left, top, step.width, step.height
        elif isinstance(step, HorizontalFlip):
            self.mirrored = not self.mirrored
        elif isinstance(step, VerticalFlip):
            self.upside_down = not self.upside_down
        # Pillow's weights are not quite symmetric, so a flip cannot move behind a resize.
        elif isinstance(step, Resize) and not (self.resize or self.mirrored or self.upside_down):
            self.resize, self.box, self.window = step, self.window, (0, 0, step.width, step.height)
            return True
        else:
            return False
        report.note(step.operation, "host")
        return True

    def render(self) -> core.Picture:
        if self.resize:
            picture = self._resampled(self.resize)
        else:
            picture = self.source.read(self.window, 1)
            if self.mirrored:
                picture = picture.mirror()
        return picture.upside_down() if self.upside_down else picture

    def _shrink(self, resize: Resize) -> int:
        """The smallest scale that libjpeg can decode at and that the resize still need not enlarge."""
        spare = min(self.box[2] // resize.width, self.box[3] // resize.height)
        if spare < 2 or not isinstance(self.source, JpegSource) or settings.precision() != "fast":
            return 1
        return 8 if spare >= 8 else 4 if spare >= 4 else 2

    def _resampled(self, resize: Resize) -> core.Picture:
        shrink, filter = self._shrink(resize), FILTERS[resize.interpolation]
        axes, spans = [], []
        for index, out_size in enumerate((resize.width, resize.height)):
            start, extent = self.box[index], self.box[index + 2]
            first, stop = start // shrink, -(-(start + extent) // shrink)
            kept = self.window[index], self.window[index + 2]
            axes.append((stop - first, start / shrink - first, extent / shrink, out_size, *kept))
            offset, length = core.needed_span(axes[-1], filter)
            spans.append((first + offset, length))
        (x, y), ((left, width), (top, height)) = axes, spans
        picture = self.source.read((left, top, width, height), shrink)
        started = perf_counter()
        vertical_first = is_vertical_first((y[0], x[0]), (resize.height, resize.width))
        picture = picture.resample(x, y, filter, vertical_first, self.mirrored)
        report.note(resize.operation, "host", started)
        return picture
