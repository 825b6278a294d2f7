"""A tensor's memory as a list of pieces, each a strided copy of uint8 levels through a table.

Views, copies and concatenations only move pieces about, so any chain of them costs one pass over the pixels.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from . import Declined

_IRREGULAR = "a view that cuts across the picture's rows, or overlaps itself"

_ViewAxis = tuple[int, int, int, int]  # a length, a stride, a step in the copy, and the first index


class Axis(NamedTuple):
    length: int
    step: int  # in the tensor's memory
    source_step: int = 0  # among the levels
    row_step: int = 0  # among the table's rows


class Piece(NamedTuple):
    """No axis has a length of 1, and each one's step is longer than all the later axes reach."""

    source: Any  # of the levels
    table: torch.Tensor  # [rows, 256]
    axes: tuple[Axis, ...]
    start: int = 0
    source_start: int = 0
    row: int = 0

    @property
    def last(self) -> int:
        return self.start + _reach(self.axes)

    def part(self, index: int, first: int, stop: int) -> Piece:
        """Along one of its axes."""
        source, table, axes, start, source_start, row = self
        _, step, source_step, row_step = axes[index]
        kept = (Axis(stop - first, step, source_step, row_step),) * (stop - first > 1)
        starts = start + first * step, source_start + first * source_step, row + first * row_step
        return Piece(source, table, axes[:index] + kept + axes[index + 1 :], *starts)


def _reach(axes: Iterable[Axis]) -> int:
    return sum([(length - 1) * step for length, step, _, _ in axes])


def nested(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    return tuple(sorted((axis for axis in axes if axis.length > 1), key=lambda axis: -axis.step))


def _within(piece: Piece, low: int, high: int) -> Iterator[Piece]:
    """The parts of it from `low` to just before `high`."""
    start, last = piece.start, piece.last
    if low <= start and last < high:
        yield piece
    elif low <= last and start < high:
        length, step = piece.axes[0][:2]
        inner_reach = last - start - (length - 1) * step
        first = max(0, -((start - low) // step))
        stop = min(length, (high - 1 - inner_reach - start) // step + 1)
        if first < stop:
            yield piece.part(0, first, stop)
        for edge in {first - 1, stop}:
            if 0 <= edge < length:
                yield from _within(piece.part(0, edge, edge + 1), low, high)


def _in_lines(piece: Piece, line: int) -> Iterator[Piece]:
    """As parts whose every axis either steps by whole lines of that length, or stays inside a line."""
    inside = [index for index, axis in enumerate(piece.axes) if axis.step % line]
    column = piece.start % line
    if column + _reach(piece.axes[index] for index in inside) < line:
        yield piece
        return
    index = inside[0]
    length, step, source_step, row_step = piece.axes[index]
    if line % step:
        raise Declined(_IRREGULAR)
    in_a_line = line // step
    if column % step + _reach(piece.axes[index + 1 :]) >= step:  # the inner axes cross over first
        parts = list(_in_lines(piece, step))
    elif column >= step or length % in_a_line:  # it starts or ends within a line
        cut = in_a_line - column // step if column >= step else length - length % in_a_line
        parts = [piece.part(index, 0, cut), piece.part(index, cut, length)]
    else:
        lines = Axis(length // in_a_line, line, source_step * in_a_line, row_step * in_a_line)
        split = lines, Axis(in_a_line, step, source_step, row_step)
        parts = [piece._replace(axes=piece.axes[:index] + split + piece.axes[index + 1 :])]
    for part in parts:
        yield from _in_lines(part, line)


def _moved(piece: Piece, view: Sequence[_ViewAxis], done: tuple[Axis, ...], start: int) -> Iterator[Piece]:
    (length, stride, step, first), *others = view
    for inside in _within(piece, first * stride, (first + length) * stride):
        for source, table, axes, at, source_start, row in _in_lines(inside, stride) if others else (inside,):
            moved = [Axis(n, own // stride * step, *rest) for n, own, *rest in axes if not own % stride]
            moved_start = start + (at // stride - first) * step
            if others:
                left = Piece(
                    source,
                    table,
                    tuple(it for it in axes if it.step % stride),
                    at % stride,
                    source_start,
                    row,
                )
                yield from _moved(left, others, (*done, *moved), moved_start)
            else:
                yield Piece(source, table, nested((*done, *moved)), moved_start, source_start, row)


def _from_the_outside(view: list[tuple[int, int, int]], offset: int) -> list[_ViewAxis] | None:
    """None if the offset would carry one axis over into the next."""
    axes, reach = [], sum((length - 1) * stride for length, stride, _ in view)
    for length, stride, step in reversed(view):
        first, offset = divmod(offset, stride)
        reach -= (length - 1) * stride
        if offset + reach >= stride:
            return None
        axes.append((length, stride, step, first))
    return axes


class Pieces:
    """They do not overlap."""

    def __init__(self, pieces: Iterable[Piece]) -> None:
        self.all = sorted(pieces, key=lambda piece: piece.start)
        self._starts = [piece.start for piece in self.all]
        self._farthest = list(accumulate((piece.last for piece in self.all), max))

    def copied(
        self, shape: Sequence[int], strides: Sequence[int], offset: int, steps: Sequence[int], start: int = 0
    ) -> list[Piece]:
        """The pieces of a copy of that view, which lies from `start` on with those steps."""
        view: list[tuple[int, int, int]] = []
        repeats: tuple[Axis, ...] = ()
        reach = 0
        for stride, length, step in sorted(zip(strides, shape, steps)):
            if length == 1:
                continue
            if not stride:
                repeats += (Axis(length, step),)
            elif stride <= reach:
                raise Declined(_IRREGULAR)
            elif view and (stride, step) == (view[-1][0] * view[-1][1], view[-1][0] * view[-1][2]):
                view[-1] = view[-1][0] * length, *view[-1][1:]
            else:
                view.append((length, stride, step))
            reach += (length - 1) * stride
        if not view or view[0][1] > 1:
            view.insert(0, (1, 1, 0))
        near = self.all[bisect_left(self._farthest, offset) : bisect_right(self._starts, offset + reach)]
        if view == [(reach + 1, 1, 1)] and not repeats:  # the commonest copy, of memory as it lies
            parts = (part for piece in near for part in _within(piece, offset, offset + reach + 1))
            return [part._replace(start=part.start - offset + start) for part in parts]
        if not (axes := _from_the_outside(view, offset)):
            near, axes = (
                [piece._replace(start=piece.start - offset) for piece in near],
                _from_the_outside(view, 0),
            )
        return [part for piece in near for part in _moved(piece, axes or (), repeats, start)]


@lru_cache(maxsize=64)
def _by_channel(axes: tuple[Axis, ...], start: int, channels: int, stride: int) -> list[tuple[Piece, Piece]]:
    """Each part with its rows as they were, and by channel. Tiles, frames and a second step all repeat it."""
    parts = []
    for image in _in_lines(Piece(None, None, axes, start), channels * stride):  # type: ignore[arg-type]
        for part in _in_lines(image, stride):
            rows = tuple(Axis(*axis[:3], axis.step // stride % channels) for axis in part.axes)
            parts.append((part, part._replace(axes=rows, row=part.start // stride % channels)))
    return parts


def by_channel(piece: Piece, channels: int, stride: int) -> Iterator[Piece]:
    """With a row of its table for each channel, in memory that is dense."""
    source, table, axes, start, source_start, row = piece
    within, rows = start % (channels * stride), len(table)
    for old, new in _by_channel(axes, within, channels, stride):
        if rows > 1 and (rows, row + old.row, old.axes) != (channels, new.row, new.axes):
            raise Declined("arithmetic along two different axes")
        yield Piece(
            source, table, new.axes, start - within + new.start, source_start + new.source_start, new.row
        )
