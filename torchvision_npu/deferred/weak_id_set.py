"""A weak set of objects that cannot be hashed, such as images."""

from __future__ import annotations

import weakref
from functools import partial
from typing import Generic, TypeVar

T = TypeVar("T")


class WeakIdSet(Generic[T]):
    """Every sample enters and leaves one several times, so leaving runs no Python code."""

    def __init__(self) -> None:
        self._references: dict[int, weakref.ref[T]] = {}

    def __bool__(self) -> bool:
        return bool(self._references)

    def add(self, value: T) -> None:
        key, references = id(value), self._references
        references[key] = weakref.ref(value, partial(references.pop, key))

    def discard(self, value: T) -> None:
        self._references.pop(id(value), None)

    def values(self) -> list[T]:
        return [value for reference in list(self._references.values()) if (value := reference()) is not None]

    def pop_all(self) -> list[T]:
        values = [self._references.pop(key, lambda: None)() for key in list(self._references)]
        return [value for value in values if value is not None]
