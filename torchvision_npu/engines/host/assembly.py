"""Writes pieces into tensors. Each picture is decoded, resized and stored by one thread, and then let go."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from time import perf_counter
from typing import Callable

import torch

from ... import report
from ...records import Declined
from ...records.pieces import Piece
from ...records.steps import Step
from .run import run_on_tensor, to_levels, write_pieces
from .threads import available, spread, within_memory

_VALUES_PER_THREAD = 1 << 18

with torch.inference_mode(False):
    UNCHANGED = torch.arange(256, dtype=torch.uint8, device="cpu")[None]


class Levels:
    """uint8 values that nothing will change, computed when they are first needed."""

    def __init__(
        self, compute: Callable[[], torch.Tensor], size: int, made_from: Levels | None = None
    ) -> None:
        self._compute: Callable[[], torch.Tensor] | None = compute
        self.size = size
        self.picture: int = made_from.picture if made_from and made_from._compute else id(self)

    @classmethod
    def of(cls, memory: torch.Tensor) -> Levels:
        levels = cls(lambda: memory, 0)
        levels.memory()
        return levels

    def memory(self) -> torch.Tensor:
        if compute := self._compute:
            vars(self).setdefault("computed", compute())  # threads must agree on one
            self._compute = None
        return vars(self)["computed"]

    def move_to(self, copy: torch.Tensor) -> None:
        vars(self)["computed"] = copy


ZERO = Levels.of(UNCHANGED)


def _bytes(shape: Sequence[int]) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.uint8, device="cpu")


def levels_of_floats(floats: torch.Tensor) -> Levels:
    """For a dense float32 tensor."""
    levels = _bytes((floats.numel(),))
    if not to_levels(floats, levels):
        raise Declined("the floats are not whole levels")
    return Levels.of(levels)


def resized(pieces: list[Piece], shape: Sequence[int], step: Step) -> tuple[Levels, tuple[int, int, int]]:
    """With the result's strides. The pieces are those of a contiguous uint8 image, [C, H, W]."""
    first, (channels, height, width) = pieces[0], shape
    strides = (0, *(axis.source_step for axis in first.axes))[-3:]
    is_whole = [axis.length for axis in first.axes] == [channels, height, width][channels == 1 :]
    is_interleaved = is_whole and first.table is UNCHANGED and (channels, strides[0], strides[2]) == (3, 1, 3)
    is_direct = is_interleaved or (is_whole and first.table is UNCHANGED and strides[2] == 1)
    new_height, new_width = step.size_after((height, width))
    new_strides = (1, 3 * new_width, 3) if is_interleaved else (new_height * new_width, new_width, 1)

    def compute() -> torch.Tensor:
        if is_direct:
            memory = first.source.memory()
            image = memory.as_strided(shape, strides, memory.storage_offset() + first.source_start)
        else:
            image = _bytes(shape)
            _write([(piece, image) for piece in pieces], 1)
        started = perf_counter()
        out = torch.empty_strided(
            (channels, new_height, new_width), new_strides, dtype=torch.uint8, device="cpu"
        )
        run_on_tensor(image, step, out)
        report.note(step.operation, "host", started)
        return out

    made_from = max((piece.source for piece in pieces), key=lambda source: source.size)
    return Levels(compute, channels * new_height * new_width, made_from), new_strides


def _shared_out(piece: Piece, threads: int) -> Iterator[Piece]:
    lengths = [axis.length for axis in piece.axes]
    count = min(threads, math.prod(lengths) // _VALUES_PER_THREAD, max(lengths, default=1))
    if count < 2:
        yield piece
        return
    index = lengths.index(next((length for length in lengths if length >= 4 * count), max(lengths)))
    for share in range(count):
        yield piece.part(index, lengths[index] * share // count, lengths[index] * (share + 1) // count)


def _write(places: list[tuple[Piece, torch.Tensor]], threads: int) -> None:
    parts = [
        (part, piece.source.memory(), None if piece.table is UNCHANGED else piece.table, out)
        for piece, out in places
        for part in _shared_out(piece, threads)
    ]
    started = perf_counter()
    write_pieces(parts, threads)
    report.note("lay_out", "host", started)
    places.clear()


class Assembly:
    """A picture's memory is free as soon as it is written, unless the caller holds its pieces."""

    def __init__(self, places: Iterable[tuple[Piece, torch.Tensor]]) -> None:
        self._by_picture: dict[int, list[tuple[Piece, torch.Tensor]]] = defaultdict(list)
        for place in places:
            self._by_picture[place[0].source.picture].append(place)

    def finish(self) -> None:
        """After an interruption, it goes on with the pictures that are left."""
        if jobs := list(filter(None, self._by_picture.values())):
            cores, sizes = available(), [4 * max(piece.source.size for piece, _ in job) for job in jobs]
            spread(lambda job: _write(job, max(1, cores // len(jobs))), jobs, within_memory(cores, sizes))
