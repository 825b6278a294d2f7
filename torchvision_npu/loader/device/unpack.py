"""Fills packed batches on the host, with stock's values, when the script reads one on the CPU."""

from __future__ import annotations

import torch

from ... import report
from ...engines import stock
from ...pool import Pool
from ...records.program import Program
from ...records.steps import Erase
from ...sources.jpeg import JpegSource
from .. import host_batch, sending
from .launch import interleaved
from .pack import PackedBatches, SampleGroup

_NOT_BUILT = "the script read the batch on the CPU, or the device could not take it"


class Unpacker:
    def __init__(self, packed: PackedBatches, pool: Pool) -> None:
        self.packed, self._pool = packed, pool
        self._decoded: dict[int, torch.Tensor] | None = None  # by the id of their group

    def _decode(self) -> dict[int, torch.Tensor]:
        """For all fields at once, so that a file with many crops is decoded once."""
        programs: dict[int, Program] = {}
        for file in self.packed.files:
            source = JpegSource(self.packed.jpeg(file))
            programs.update({each.number: Program(source, *each.steps) for each in file.samples})
        jobs = {
            id(group): (
                [programs[number] for number in group.decoded],
                torch.empty((len(group.decoded), *layout.shape[1:]), dtype=group.dtype, device="cpu"),
            )
            for layout in self.packed.layouts
            for group in layout.groups
            if group.decoded
        }
        host_batch.fill(list(jobs.values()))
        if programs:
            report.note("sample", "host", reason=_NOT_BUILT, calls=len(programs))
        return {key: out for key, (_, out) in jobs.items()}

    def _pixels(self, group: SampleGroup) -> torch.Tensor:
        routes = [group.computed.within(self.packed.payload)] if group.computed else []
        if group.decoded:
            self._decoded = self._decoded or self._decode()
            routes.append(self._decoded[id(group)])
        return interleaved(routes, group.is_decoded)

    def unpack(self, field: int, is_pinned: bool, is_shared: bool) -> torch.Tensor:
        layout = self.packed.layouts[field]
        is_shared &= not is_pinned
        with self._pool:
            kind = layout.shape, layout.dtype
            out = (
                host_batch.empty_to_share(*kind, self._pool)
                if is_shared
                else host_batch.empty(*kind, is_pinned)
            )
        for number, group in enumerate(layout.groups):
            places = [place for place, own in enumerate(layout.group_of) if own == number]
            part = out if len(layout.groups) == 1 else out.new_empty((len(places), *layout.shape[1:]))
            host_batch.expand(self._pixels(group), group.per_value, part)
            if part is not out:
                out[places] = part
        for position, step in layout.erasures:
            assert isinstance(step, Erase)
            stock.erase_in_place(out[position], step, self.packed.constants[step].within(self.packed.payload))
            report.note(step.operation, "host")
        return sending.as_received(out, self._pool) if is_shared else out
