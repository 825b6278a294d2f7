"""The one way from records to pixels on the host: they are compiled, and run in one call to the core."""

from __future__ import annotations

import os
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, Callable

from torch.utils.data import get_worker_info

from ... import report
from ...cache import HIT, MISS
from ...native import core
from ...records.program import Program, compiled
from ...records.source import Instruction, Instructions, Region, Source
from ...records.steps import Steps
from .kernels import KERNELS

# A source, its image steps, the instruction that stores the result, and the tensor steps in that store.
Job = tuple[Source, Steps, Instruction, Steps]
_Members = list[tuple[int, Program]]  # jobs, by their number, that share one reading of a source

AS_PICTURE = ("picture",)


class _Latest(threading.local):
    """Only a thread's latest file keeps its decoded pixels, so that images held in a list stay small."""

    source: Callable[[], Source | None] = staticmethod(lambda: None)  # a weak reference
    # A multi-crop transform finishes one crop before it asks for the next. The file before foretells that.
    was_read_again = False


_latest = _Latest()


def _union(regions: list[Region]) -> Region:
    left, top = min(region[0] for region in regions), min(region[1] for region in regions)
    return left, top, max(x + w for x, _, w, _ in regions) - left, max(y + h for _, y, _, h in regions) - top


def _assembled(jobs: Sequence[Job], members: _Members, picture: Any, keeps_whole: bool) -> Instructions:
    number, (region, shrink, instructions) = members[0]
    source, _, store, _ = jobs[number]
    if picture:
        return ("pixels", picture), ("crop", *region), *instructions, store
    if not (members[1:] or keeps_whole):
        return *source.read(region, shrink), *instructions, store
    shared = (0, 0, *source.size[::-1]) if keeps_whole else _union([program[0] for _, program in members])
    program = [*source.read(shared, shrink), *[AS_PICTURE] * keeps_whole, ("mark",)]
    for number, ((left, top, width, height), _, instructions) in members:
        crop = "crop", left - shared[0], top - shared[1], width, height
        program += ("recall",), crop, *instructions, jobs[number][2]
    return tuple(program)


def _make_latest(source: Source) -> None:
    previous = _latest.source()
    _latest.was_read_again, _latest.source = previous is source, weakref.ref(source)
    if previous and previous is not source:
        previous.picture, previous.would_decode_again = None, True


def _note(jobs: list[Job], reads: list[str], seconds: dict[str, float]) -> None:
    calls = Counter(reads + [step.operation for job in jobs for step in job[1] + job[3]])
    stored = next((job[3][0].operation for job in jobs if job[3]), "")
    for instruction, operation in ("read_entry", HIT), ("write_entry", MISS), ("store_planes", stored):
        seconds[operation] = seconds.get(instruction, 0.0)
    report.note_all([(name, "host", "", count, seconds.get(name, 0.0)) for name, count in calls.items()])


def run(jobs: Sequence[Job], threads: int = 1, may_keep: bool = True) -> list[Any]:
    """Gives each job's picture, if its store is `AS_PICTURE`. A file with several jobs is read once."""
    if not jobs:
        return []
    groups: dict[Any, _Members] = defaultdict(list)
    pictures = [job[0].picture for job in jobs]  # read once, since another thread may set or drop one
    for number, (source, steps, _, _) in enumerate(jobs):
        program = compiled(source, steps, KERNELS)
        key = number if pictures[number] and program[1] == 1 else (source, program[1])
        groups[key] += ((number, program),)
    only = next(iter(groups)) if may_keep and len(groups) == 1 else None
    is_alone = type(only) is tuple and only[1] == 1 and jobs[0][1]
    keeps_whole = bool(is_alone) and (
        jobs[0][0].has_many_crops or _latest.was_read_again or _latest.source() is jobs[0][0]
    )
    programs = tuple(
        [
            _assembled(jobs, members, type(key) is int and pictures[key], keeps_whole)
            for key, members in groups.items()
        ]
    )
    if threads == 1 < len(programs) and [
        key for key in groups if type(key) is tuple and MISS in key[0].operations
    ]:
        threads += (
            get_worker_info() is None and len(os.sched_getaffinity(0)) > 1
        )  # a spare core fills the cache
    outcomes, seconds = core.run(programs, threads)

    results: list[Any] = [None] * len(jobs)
    done: list[Job] = []
    reads: list[str] = []
    failed: list[int] = []
    for (key, members), outcome in zip(groups.items(), outcomes):
        source = jobs[members[0][0]][0]
        if type(outcome) is int:
            source.recover(outcome)
            failed += [number for number, _ in members]
            continue
        if type(key) is tuple:
            reads += source.operations
            if only:
                _make_latest(source)
                if keeps_whole:
                    source.picture = outcome.pop(0)
            else:
                source.would_decode_again = True
        for number, _ in members:
            done += (jobs[number],)
            results[number] = outcome.pop(0) if jobs[number][2] is AS_PICTURE else None
    if done and report.is_listening():
        _note(done, reads, seconds)
    if failed:
        for number, result in zip(failed, run([jobs[number] for number in failed], threads, bool(only))):
            results[number] = result
    return results
