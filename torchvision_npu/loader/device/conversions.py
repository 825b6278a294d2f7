"""Converts and normalises a uint8 batch on a device, with stock's bits.

Such steps see only 256 values in each channel. So the device's own arithmetic is tried on them all, once, and
where its results are not stock's, as after a division by way of the reciprocal, stock's are looked up.
"""

from __future__ import annotations

from typing import Callable

import torch

from ... import report
from ...engines.host.tables import tables_of
from ...reasons import Cure, Reason
from ...records.steps import Steps, dtype_after

Convert = Callable[[torch.Tensor, Steps], torch.Tensor]

_LOOKED_UP = Reason("the device's arithmetic differs, so stock's values are looked up", Cure.NONE_NEEDED)
_MOST_REMEMBERED = 64


def _table_if_needed(
    steps: Steps, channels: int, device: torch.device, convert: Convert
) -> torch.Tensor | None:
    levels = torch.arange(256, dtype=torch.uint8, device="cpu").repeat(1, channels, 1, 1)
    with report.muted():
        own, stocks = convert(levels.to(device), steps), tables_of(steps, channels)
    if own.cpu().contiguous().view(torch.uint8).numpy().tobytes() == stocks:
        return None
    table = torch.frombuffer(bytearray(stocks), dtype=own.dtype).view(1, channels, 256)
    return (table.float() if table.dtype.itemsize == 1 else table).to(device)  # an NPU gathers no bytes


class Conversions:
    """Of one device."""

    def __init__(self) -> None:
        self._tables: dict[tuple[Steps, int], torch.Tensor | None] = {}

    def run(self, batch: torch.Tensor, steps: Steps, convert: Convert) -> torch.Tensor:
        """`convert` is the device's arithmetic. The host waits for it the first time."""
        key = steps, batch.shape[1]
        if key not in self._tables:
            if len(self._tables) == _MOST_REMEMBERED:
                self._tables.clear()
            self._tables[key] = _table_if_needed(*key, batch.device, convert)
        if (table := self._tables[key]) is None:
            return convert(batch, steps)
        for step in steps:
            report.note(step.operation, report.STOCK, reason=_LOOKED_UP)
        values = table.expand(len(batch), -1, -1).gather(2, batch.flatten(2).long())
        return values.view(batch.shape).to(dtype_after(steps, batch.dtype))
