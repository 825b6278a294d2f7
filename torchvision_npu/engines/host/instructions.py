"""Spells a compiled program as the core's instructions, which `csrc/program.c` lists."""

from __future__ import annotations

from array import array
from typing import Any, Callable, NamedTuple

from ... import settings
from ...native import FILTERS
from ...records import steps
from ...records.destination import Destination
from ...records.geometry import Geometry, axis_of_box, is_vertical_first
from ...records.program import Program, Stage
from ...records.source import Instruction, Instructions, Region
from ...records.steps import Resize, ResizeBox, Step
from .kernels import KERNELS
from .tables import tables_of

_SUPPORTS = {"nearest": 1, "box": 1, "bilinear": 1, "hamming": 1, "bicubic": 2, "lanczos": 3}
_KEEP_SPARE = _OWN_GRAY = -1
_STORES = "scale_bytes", "normalize", "store_grays"


def _mixing(step: Any, gray: float, fused: bool) -> Instruction:
    return "mix_with_gray", step.factor, 1 - step.factor, gray, fused


def _statistics(step: steps.Normalize) -> bytes:
    return array("f", [value for pair in zip(step.mean, step.std) for value in pair]).tobytes()


# For steps with torch's arithmetic. `tensor/kernels.py` says when each applies, and finds its `rounding`.
_WITH_TORCHS_ARITHMETIC: dict[type[Step], Callable[[Any], Instruction]] = {
    Resize: lambda step: (
        "resize_tensor",
        step.width,
        step.height,
        FILTERS[step.interpolation],
        *step.rounding,
    ),
    steps.ToDtype: lambda step: ("scale_bytes", *step.rounding),
    steps.Normalize: lambda step: ("normalize", _statistics(step)),
    steps.Pad: lambda step: ("pad", step.left, step.top, step.right, step.bottom, 0, *map(int, step.fill), 0),
    steps.Grayscale: lambda step: ("store_grays", step.rounding),
    steps.Brightness: lambda step: _mixing(step, 0, False),
    steps.Contrast: lambda step: _mixing(step, *step.rounding),
    steps.Saturation: lambda step: _mixing(step, _OWN_GRAY, step.rounding),
    steps.Hue: lambda step: ("shift_hue", step.factor),
}


class Spelled(NamedTuple):
    region: Region  # to read
    shrink: int
    instructions: Instructions  # from that reading on


def _axis(geometry: Geometry, index: int, outputs: int, shrink: int) -> tuple[int, int, tuple[Any, ...]]:
    """Along x (0) or y (1): the first pixel to read, how many, and the instruction's arguments."""
    resize: Any = geometry.resize
    start, length = geometry.box[index], geometry.box[index + 2]
    first = start // shrink
    inputs = -(-(start + length) // shrink) - first
    if isinstance(resize, ResizeBox):
        origin, extent = axis_of_box(resize.box, index)
    else:
        origin, extent = start / shrink - first, length / shrink
    kept, count, scale = geometry.window[index], geometry.window[index + 2], extent / outputs
    reach = _SUPPORTS[resize.interpolation] * max(scale, 1) + 1
    low = max(int(origin + (kept + 0.5) * scale - reach), 0)
    high = min(int(origin + (kept + count - 0.5) * scale + reach + 1), inputs)
    return first + low, high - low, (low, inputs, origin, extent, outputs, kept, count)


def _shrink_for(geometry: Geometry) -> int:
    """The most at which the resize still need not enlarge."""
    if not isinstance(resize := geometry.resize, Resize):
        return 1
    factor = min(geometry.box[2] // resize.width, geometry.box[3] // resize.height)
    return min(8, 1 << factor.bit_length() - 1) if factor > 1 and settings.precision() == "fast" else 1


def _moves(stage: Stage, shrink: int) -> tuple[Region, list[Instruction]]:
    geometry, region = stage.geometry, stage.geometry.window
    moves: list[Instruction] = []
    if resize := geometry.resize:
        left, width, x = _axis(geometry, 0, resize.width, shrink)
        top, height, y = _axis(geometry, 1, resize.height, shrink)
        order = is_vertical_first((y[1], x[1]), (resize.height, resize.width))
        region, filter = (left, top, width, height), FILTERS[resize.interpolation]
        moves.append(("resize", *x, *y, filter, order, geometry.mirrored, stage.premultiplies))
    elif geometry.mirrored:
        moves.append(("hflip",))
    if geometry.upside_down:
        moves.append(("vflip",))
    if geometry.transposed:
        moves.append(("transpose",))
    return region, moves


def _spare_after(step: Step) -> int | None:
    return None if step.has_alpha else KERNELS[type(step)].spare(step)


def _pixel_steps(program: Program, shows_spare: bool) -> tuple[Region, int, list[Instruction], int | None]:
    """With what the spare byte has yet to be set to. Pillow reads it, so it gets Pillow's value."""
    first, *later = program.stages()
    shrink = _shrink_for(first.geometry) if program.source.can_shrink else 1
    region, instructions = _moves(first, shrink)
    spare = None
    for stage in first, *later:
        if stage is not first:
            part, moves = _moves(stage, 1)
            instructions += ("crop", *part), *moves
        resize = stage.geometry.resize
        if shows_spare and resize and not resize.keeps_values:
            spare = _spare_after(resize)
        for step in stage.following:
            before, spare = spare, _spare_after(step) if shows_spare else None
            if spare is None and before is not None:
                instructions.append(("set_spare", before))
            instruction = KERNELS[type(step)].instruction(step)
            if isinstance(step, steps.Reduce):
                instruction += stage.premultiplies and not resize, shows_spare and not step.has_alpha
            if instruction:
                instructions.append(instruction)
    return region, shrink, instructions, spare


def spelled(program: Program, destination: Destination | None) -> Spelled:
    """Without a destination, the result is a picture of the core's."""
    region, shrink, spare = program.source.whole, 1, None
    instructions: list[Instruction] = []
    if program.pixel_steps:
        shows_spare = destination is None or destination.shape[-3] == 4
        region, shrink, instructions, spare = _pixel_steps(program, shows_spare)
    instructions += [_WITH_TORCHS_ARITHMETIC[type(step)](step) for step in program.per_sample]
    if destination is None:
        if spare is not None:
            instructions.append(("set_spare", spare))
        return Spelled(region, shrink, (*instructions, ("picture",)))
    address, dtype, shape, strides = destination
    store: Instruction = "store", _KEEP_SPARE if spare is None else spare
    if program.per_value:
        store = "look_up", tables_of(program.per_value, shape[-3])
    elif instructions and instructions[-1][0] in _STORES:
        store = instructions.pop()
    size, (plane, row, pixel) = dtype.itemsize, strides[-3:]
    place = address, size, *shape[-3:], plane * size, row * size, pixel * size
    return Spelled(region, shrink, (*instructions, (store[0], *place, *store[1:])))
