"""Which frames a call asks for."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from fractions import Fraction
from typing import NamedTuple, Union

REORDERING = 32  # twice what H.264 and H.265 allow


class TimeRange(NamedTuple):
    """A range of a stream's ticks."""

    start: float
    end: float

    @staticmethod
    def of(
        start: float | Fraction, end: float | Fraction, in_seconds: bool, time_base: Fraction
    ) -> TimeRange:
        if not in_seconds:
            return TimeRange(start, end)  # type: ignore[arg-type]
        rate = 1 / time_base
        return TimeRange(math.floor(start * rate), math.inf if end == math.inf else math.ceil(end * rate))

    def is_past(self, time: int, frames_so_far: int) -> bool:
        return time > self.end

    def choose(self, times: list[int]) -> list[int]:
        """`times` is sorted. A start between two frames takes the earlier one too."""
        first = bisect_left(times, self.start)
        if self.start > 0:
            first = max(bisect_right(times, self.start) - 1, 0)
        return times[first : bisect_right(times, self.end)]


class Indices:
    """Positions among the frames of the whole file. Two with one time both count, as in its index."""

    start = 0

    def __init__(self, indices: list[int], name: str) -> None:
        self.indices, self._name = indices, name
        self._last = math.inf if min(indices, default=0) < 0 else max(indices, default=0)

    def is_past(self, time: int, frames_so_far: int) -> bool:
        return frames_so_far > self._last

    def choose(self, times: list[int]) -> list[int]:
        return self.among(times[bisect_left(times, 0) :])

    def among(self, frames: list[int]) -> list[int]:
        for index in self.indices:
            if not -len(frames) <= index < len(frames):
                raise IndexError(f"{self._name} has {len(frames)} frames, so there is no frame {index}")
        return [frames[index] for index in self.indices]


Request = Union[TimeRange, Indices]


class StopCondition:
    """Tells when a stream has been read far enough to hold every frame of a request."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._frames = self._past = 0

    def is_met_by(self, time: int) -> bool:
        self._past = self._past + 1 if self._request.is_past(time, self._frames) else 0
        self._frames += time >= 0
        return self._past > REORDERING


def slots_of(chosen: list[int]) -> dict[int, list[int]]:
    """Where in the result each frame goes, given their times or their positions."""
    slots: dict[int, list[int]] = {}
    for slot, frame in enumerate(chosen):
        slots.setdefault(frame, []).append(slot)
    return slots
