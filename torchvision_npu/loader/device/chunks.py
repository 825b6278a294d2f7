"""Shares a batch's files out among chunks. A device decodes and resizes one chunk at a time."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import reduce
from itertools import zip_longest

from .plan import Operation
from .resize import ExactResize, StackShape

MOST_BYTES = 512 << 20  # of a chunk's stacks. Half as much would often split 32 ImageNet photographs

Stacks = list[StackShape]  # for the samples' first resizes, their second ones, and so on


def _joined(one: Stacks, other: Stacks) -> Stacks:
    return [left.joined(right) for left, right in zip_longest(one, other, fillvalue=StackShape())]


def stacks_of(samples: Iterable[Sequence[Operation]]) -> Stacks:
    own = ([each.shape for each in operations if isinstance(each, ExactResize)] for operations in samples)
    return reduce(_joined, own, [])


def fit(stacks: Stacks) -> bool:
    return sum(shape.nbytes for shape in stacks) <= MOST_BYTES


def chunked(files: Sequence[Stacks]) -> list[list[int]]:
    """The files' numbers. Those of like size go together, so that little is padding."""
    chunks: list[list[int]] = []
    stacks: Stacks = []
    longest = [max(own[0].rows, own[0].columns) if own else 0 for own in files]
    for number in sorted(range(len(files)), key=longest.__getitem__):
        stacks = _joined(stacks, files[number])
        if not (chunks and fit(stacks)):
            chunks.append([])
            stacks = files[number]
        chunks[-1].append(number)
    return [sorted(chunk) for chunk in chunks]
