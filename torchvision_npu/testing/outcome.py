"""One line of `torchvision-npu check`."""

from __future__ import annotations

from typing import NamedTuple


class Outcome(NamedTuple):
    name: str
    route: str  # the engine or kernel that ran
    difference: float  # the largest, from the reference; infinite if the operation failed
    bound: float | None  # None where no bound is promised, and the difference is only reported
    seconds: float
    note: str = ""

    @property
    def passed(self) -> bool:
        return self.bound is None or self.difference <= self.bound
