"""Crops, one resize, flips and turns, folded into one region to read and one resampling of what is kept."""

from __future__ import annotations

from array import array

import PIL

from .steps import Crop, HorizontalFlip, Resize, ResizeBox, Size, Step, Transpose, VerticalFlip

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

    resize: Resize | ResizeBox | None = None
    mirrored = upside_down = transposed = False

    def __init__(self, size: Size) -> None:
        self.whole = self.window = self.box = (0, 0, size[1], size[0])

    @property
    def size(self) -> Size:
        _, _, width, height = self.window
        return (width, height) if self.transposed else (height, width)

    def absorb(self, step: Step) -> bool:
        """Takes a step that selects pixels, and a resize if it can."""
        if isinstance(step, Crop):
            crop = Crop(step.width, step.height, step.left, step.top) if self.transposed else step
            left, top, width, height = self.window
            left += width - crop.left - crop.width if self.mirrored else crop.left
            top += height - crop.top - crop.height if self.upside_down else crop.top
            self.window = left, top, crop.width, crop.height
        elif isinstance(step, (Resize, ResizeBox)):
            # Pillow's weights are not quite symmetric, so a flip cannot move behind a resize.
            if self.resize or self.mirrored or self.upside_down or self.transposed:
                return False
            self.resize, self.box, self.window = step, self.window, (0, 0, step.width, step.height)
        elif isinstance(step, Transpose):
            self.transposed = not self.transposed
        elif isinstance(step, HorizontalFlip) != self.transposed:
            self.mirrored = not self.mirrored
        else:
            self.upside_down = not self.upside_down
        return True

    def steps(self) -> list[Step]:
        """The fewest that do the same, with any flips last."""
        steps: list[Step] = []
        whole = self.whole
        if self.resize:
            steps += *_cropping(whole, self.box), self.resize
            whole = 0, 0, self.resize.width, self.resize.height
        steps += _cropping(whole, self.window)
        across, down = self.mirrored, self.upside_down
        if self.transposed:
            steps.append(Transpose())
            across, down = down, across
        return steps + [HorizontalFlip()] * across + [VerticalFlip()] * down


def _cropping(whole: tuple[int, ...], part: tuple[int, ...]) -> list[Step]:
    left, top, width, height = part
    return [] if part == whole else [Crop(height, width, top, left)]
