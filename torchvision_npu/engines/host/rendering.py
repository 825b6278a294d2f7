"""Runs a record's image steps on the C core, fusing those that it can."""

from __future__ import annotations

import math
from time import perf_counter

from ... import report
from ...records.source import Source
from ...records.steps import Step, Steps
from .geometry import Geometry
from .kernels import KERNELS
from .native import copied, core
from .sources import PixelSource


def _chain(first: bytes | None, second: bytes) -> bytes:
    if first is None:
        return second
    return b"".join(first[at : at + 256].translate(second[at : at + 256]) for at in (0, 256, 512))


def render(source: Source, image_steps: Steps) -> core.Picture:
    """Geometry and table lookups are held back until a step needs pixels, so that runs of them fuse."""
    geometry = Geometry(source)
    tables: bytes | None = None  # to be applied after the geometry

    def flush() -> core.Picture:
        picture = geometry.render()
        return picture if tables is None else picture.map_values(tables)

    def absorb(step: Step) -> bool:
        is_absorbed = geometry.absorb(step)
        if is_absorbed and step.selects_pixels:  # a resize is counted when it runs
            report.note(step.operation, "host")
        return is_absorbed

    for step in image_steps:
        if (tables is None or step.selects_pixels) and absorb(step):
            continue
        kernel = KERNELS[type(step)]
        if kernel.tables:
            tables = _chain(tables, kernel.tables(step))
            report.note(step.operation, "host")
            continue
        picture, tables = flush(), None
        started = perf_counter()
        if kernel.measured_tables:
            tables = kernel.measured_tables(picture, step)
        elif kernel.run:
            picture = kernel.run(picture, step)
        geometry = Geometry(PixelSource(picture))
        if kernel.measured_tables or kernel.run:
            report.note(step.operation, "host", started)
        elif not absorb(step):
            raise NotImplementedError(f"the row of {step} has no kernel")
    return flush()


def detached(source: Source, image_steps: Steps) -> PixelSource:
    """The result in memory of its own. A crop alone may be a view that keeps the whole source."""
    picture = render(source, image_steps)
    is_view = source.is_decoded and all(step.selects_pixels for step in image_steps)
    if is_view and picture.size[0] * picture.size[1] < math.prod(source.size):
        picture = copied(picture)
    return PixelSource(picture)
