"""The one way to pixels on the host. No other file has the core compute any."""

from __future__ import annotations

import os
from array import array
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch.utils.data import get_worker_info

from ... import report
from ...cache import HIT, MISS, Cache, Entry
from ...native import core
from ...records import Declined
from ...records.destination import Destination
from ...records.pieces import Piece
from ...records.program import Program
from ...records.source import Instructions, Reading, Region, Source
from ...records.steps import Step
from ...sources.file import FAULTY
from ...sources.pixels import PixelSource
from ...sources.tensor import TensorSource
from .instructions import Spelled, spelled
from .threads import within_memory

_BYTES_HELD = 6  # for each pixel read: its four, and the first pass of a resize


class Job(NamedTuple):
    """Steps with torch's arithmetic are in `per_value`, or have a kernel in `tensor/kernels.py`."""

    program: Program
    destination: Destination | None = None  # without one, the result is a picture of the core's


class _Group:
    """The jobs that share one reading of a source, as one program of the core's."""

    def __init__(self, source: Source, shrink: int, members: dict[int, Spelled]) -> None:
        self.source, self.numbers = source, list(members)
        self.keeps_picture = source.keeps_picture and source.is_file and shrink == 1
        first, *others = members.values()
        self.region = first.region
        if not (others or self.keeps_picture):
            self.reading = source.read(first.region, shrink)
            self.instructions = self.reading.instructions + first.instructions
            return
        self.region = shared = (
            source.whole if self.keeps_picture else _union([it.region for it in members.values()])
        )
        self.reading = source.read(shared, shrink)
        instructions = [*self.reading.instructions, *[("picture",)] * self.keeps_picture, ("mark",)]
        for (left, top, width, height), _, own in members.values():
            instructions += ("recall",), ("crop", left - shared[0], top - shared[1], width, height), *own
        self.instructions = tuple(instructions)


def _union(regions: list[Region]) -> Region:
    left, top = min(region[0] for region in regions), min(region[1] for region in regions)
    return left, top, max(x + w for x, _, w, _ in regions) - left, max(y + h for _, y, _, h in regions) - top


def _grouped(jobs: Sequence[Job]) -> list[_Group]:
    """Pixels in memory are read by each job alone, so that threads can share the jobs out."""
    groups: list[_Group] = []
    by_file: dict[tuple[Source, int], dict[int, Spelled]] = defaultdict(dict)
    for number, (program, destination) in enumerate(jobs):
        source, job = program.source, spelled(program, destination)
        if not source.is_file:
            groups.append(_Group(source, 1, {number: job}))
        elif job.shrink == 1 and (picture := source.picture):
            groups.append(_Group(PixelSource(picture), 1, {number: job}))
        else:
            by_file[source, job.shrink][number] = job
    return groups + [_Group(source, shrink, members) for (source, shrink), members in by_file.items()]


def _note(programs: list[Program], readings: list[Reading], seconds: dict[str, float]) -> None:
    calls = Counter(name for reading in readings for name in reading.operations)
    calls.update(step.operation for it in programs for step in it.pixel_steps + it.per_value)
    converting = next((it.per_value[0].operation for it in programs if it.per_value), "")
    for instruction, operation in ("read_entry", HIT), ("write_entry", MISS), ("look_up", converting):
        seconds[operation] = seconds.get(instruction, 0.0)
    report.note_all([(name, "host", "", count, seconds.get(name, 0.0)) for name, count in calls.items()])


def _has_spare_core_to_fill_cache(groups: list[_Group]) -> bool:
    fills = any(MISS in group.reading.operations for group in groups)
    return fills and get_worker_info() is None and len(os.sched_getaffinity(0)) > 1


def run(jobs: Sequence[Job], threads: int = 1) -> list[Any]:
    """Gives each job's picture, or None. A file is read once, and in another way if that fails."""
    groups = _grouped(jobs)
    if threads == 1 and len(groups) > 1 and _has_spare_core_to_fill_cache(groups):
        threads = 2
    if threads > 1:
        threads = within_memory(threads, [_BYTES_HELD * it.region[2] * it.region[3] for it in groups])
    started = perf_counter()
    outcomes, seconds = core.run(tuple(group.instructions for group in groups), threads)
    if threads > 1 and seconds:  # the profile gives the time that passed, and not the threads' sum
        share = min(1, (perf_counter() - started) / sum(seconds.values()))
        seconds = {name: share * each for name, each in seconds.items()}

    results: list[Any] = [None] * len(jobs)
    done: list[_Group] = []
    retried: dict[int, Job] = {}
    fallbacks: list[tuple[_Group, Source]] = []
    for group, outcome in zip(groups, outcomes):
        group.source.was_read = True
        if isinstance(outcome, int):
            assert group.reading.fallback
            fallback = group.reading.fallback(outcome)
            fallback.keeps_picture = group.keeps_picture
            fallbacks.append((group, fallback))
            for number in group.numbers:
                retried[number] = Job(
                    jobs[number].program._replace(source=fallback), jobs[number].destination
                )
            continue
        done.append(group)
        if group.keeps_picture:
            group.source.picture = outcome.pop(0)
        for number in group.numbers:
            if jobs[number].destination is None:
                results[number] = outcome.pop(0)
    if done and report.is_listening():
        programs = [jobs[number].program for group in done for number in group.numbers]
        _note(programs, [group.reading for group in done], seconds)
    if retried:
        for number, result in zip(retried, run(list(retried.values()), threads)):
            results[number] = result
    for group, fallback in fallbacks:
        if group.keeps_picture:
            group.source.picture = fallback.picture
            if fallback.is_file:  # the source may hold it, and only the source is told to let go
                fallback.picture = None
    return results


def _alone(program: Program, destination: Destination | None) -> Instructions:
    source = program.source
    region, shrink, instructions = spelled(program, destination)
    repeats: Instructions = ()
    if destination and source.leading_axes:
        size, axes = destination.dtype.itemsize, zip(source.leading_axes, destination.strides)
        repeats = tuple(("repeat", count, before, after * size) for (count, before), after in axes)
    return repeats + source.read(region, shrink).instructions + instructions


def run_alone(program: Program, destination: Destination | None = None) -> Any:
    """The same for one job, which declines if its reading fails. The caller notes it in the profile."""
    (outcome,), _ = core.run((_alone(program, destination),))
    if isinstance(outcome, int):
        raise Declined(FAULTY)
    return outcome[0] if outcome else None


@lru_cache(maxsize=16)
def _from_address_zero(step: Step, source: tuple[Any, ...], destination: tuple[Any, ...]) -> Instructions:
    return _alone(Program(TensorSource(0, *source), per_sample=(step,)), Destination(0, *destination))


def run_on_tensor(tensor: torch.Tensor, step: Step, out: torch.Tensor) -> None:
    """`run_alone` for a step with torch's arithmetic. On a small tensor, spelling it would take as long."""
    layouts = (tensor.dtype, tensor.shape, tensor.stride()), (out.dtype, out.shape, out.stride())
    core.run(((("offset", tensor.data_ptr(), out.data_ptr()), *_from_address_zero(step, *layouts)),))


def _scattering(
    piece: Piece, levels: torch.Tensor, table: torch.Tensor | None, out: torch.Tensor
) -> Instructions:
    size, axes = out.element_size(), array("q", chain.from_iterable(piece.axes)).tobytes()
    row = 0 if table is None else table.data_ptr() + 256 * piece.row * size
    return (
        (
            "scatter",
            levels.data_ptr() + piece.source_start,
            row,
            out.data_ptr() + piece.start * size,
            size,
            axes,
        ),
    )


def write_pieces(
    parts: Sequence[tuple[Piece, torch.Tensor, torch.Tensor | None, torch.Tensor]], threads: int
) -> None:
    """Each with its levels, its table unless they stay as they are, and the memory that it is part of."""
    core.run(tuple(_scattering(*part) for part in parts), threads)


def to_levels(floats: torch.Tensor, out: torch.Tensor) -> bool:
    """Whether every value is a whole level. Both tensors are dense."""
    (outcome,), _ = core.run(((("to_levels", floats.data_ptr(), out.data_ptr(), out.numel()),),))
    return not isinstance(outcome, int)


def picture_of(source: Source, *steps: Step) -> core.Picture | None:
    """None if the core cannot read it."""
    try:
        return run_alone(Program(source, steps))
    except Declined:
        return None


def fill_entry(cache: Cache, entry: Entry, source: PixelSource) -> None:
    """For an entry that has been reserved."""
    (outcome,), seconds = core.run(((*source.read(source.whole).instructions, cache.writing(entry)),))
    if isinstance(outcome, int):
        cache.abandon(entry, outcome)
    else:
        report.note_all([(MISS, "host", "", 1, seconds["write_entry"])])
