"""Lets a deferred class pass for the class that it stands in for."""

from __future__ import annotations


class StandIn(type):
    """v2 looks up `type(input)` in users' dictionaries, such as `ToDtype({tv_tensors.Image: ...})`.

    A class that hashes and compares as its `stands_for` finds the same entry. Tell them apart with `is`.
    """

    stands_for: type

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.stands_for

    def __hash__(cls) -> int:
        return hash(cls.stands_for)
