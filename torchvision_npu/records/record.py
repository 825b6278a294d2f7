"""A sample that has not been computed yet: where its pixels come from, and the steps so far."""

from __future__ import annotations

from typing import NamedTuple

from .source import Source
from .steps import Steps


class Record(NamedTuple):
    source: Source
    steps: Steps = ()  # those with Pillow's arithmetic come before any with torch's

    def then(self, steps: Steps) -> Record:
        return Record(self.source, self.steps + steps)
