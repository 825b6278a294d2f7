"""Works out from the packets, without decoding, which of them a call needs and where their frames go."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator
from typing import Any, NamedTuple

import av

from ..engines import Declined
from . import nal
from .clip import Clip
from .order import Order
from .requests import Indices, Request, StopCondition, slots_by_time

# Others may have a hidden frame or two frames in a packet, so their frames are counted by decoding.
ONE_FRAME_A_PACKET = frozenset(
    (*nal.CODECS, "av1", "libdav1d", "vp9", "mjpeg", "prores", "ffv1", "png", "rawvideo")
)


class Irregular(Declined):
    """The packets do not foretell the frames, so only decoding them one by one can."""


DAMAGED = "the stream is damaged or irregular"
_UNTIMED = "the packets do not give the frames' order"


class _Entry(NamedTuple):
    time: int
    size: int
    is_key: bool
    is_shown: bool  # an edit list hides some
    spare_layer: int | None  # set if nothing in this temporal layer depends on the packet


class Step(NamedTuple):
    position: int  # among the packets from the plan's origin
    time: int
    size: int
    slots: list[int]  # in the result; none for a frame that others merely depend on
    is_shown: bool
    is_leading: bool  # shown before its run's key frame, so it may lean on packets that are left out

    @property
    def is_due(self) -> bool:
        return self.is_shown and not self.is_leading


class Index(NamedTuple):
    origin: int
    entries: list[_Entry]
    sequence_sets: list[nal.Unit]  # with several, the size or the colours may change on the way

    @property
    def times(self) -> list[int]:
        return sorted(entry.time for entry in self.entries if entry.is_shown)


class Plan(NamedTuple):
    origin: int
    runs: list[list[Step]]  # each starts at a key frame, with a decoder that has no history
    length: int  # of the result
    sequence_sets: list[nal.Unit]

    def packets(self, clip: Clip) -> Iterator[Iterator[tuple[Step, Any]]]:
        """The packets of each run, stamped with their frames' times."""
        numbered = enumerate(clip.packets(self.origin))

        def of(run: list[Step]) -> Iterator[tuple[Step, Any]]:
            for step in run:
                packet = next((packet for position, packet in numbered if position == step.position), None)
                if packet is None or packet.size != step.size:
                    raise Irregular("the packets changed between two readings")
                packet.pts = step.time
                yield step, packet

        return map(of, self.runs)


def index(clip: Clip, request: Request) -> Index:
    """Lists packets from a key frame at or before the request's start, to a little past its end."""
    for origin in clip.origins(request.start):
        try:
            found = _scan(clip, request, origin)
        except av.FFmpegError:
            raise Irregular(DAMAGED) from None
        except nal.Malformed:
            raise Irregular(DAMAGED if clip.is_timed else _UNTIMED) from None
        if any(entry.is_key and entry.time <= request.start for entry in found.entries):
            return found
    if (
        not found.entries
        or not found.entries[0].is_key
        or min(found.times, default=0) < found.entries[0].time
    ):
        raise Irregular("the stream does not start with a key frame")
    return found


def _scan(clip: Clip, request: Request, origin: int) -> Index:
    codec, stop = clip.codec, StopCondition(request)
    splitter = nal.Splitter(codec, clip.video.codec_context.extradata) if codec in nal.CODECS else None
    initial_sets = splitter.initial_sets if splitter else []
    order = None if clip.is_timed else Order(codec, initial_sets)
    sets, entries, top_layer = set(initial_sets), [], 0
    for packet in clip.packets(origin):
        if packet.is_corrupt:
            raise Irregular(DAMAGED)
        is_key, spare_layer = packet.is_keyframe, None
        if splitter:
            picture = splitter.picture(bytes(packet))
            sets.update(picture.parameter_sets)
            top_layer = max(top_layer, picture.layer)
            is_key &= picture.is_intra  # a gradual refresh is flagged as a key frame too
            if not (picture.is_reference or picture.parameter_sets):
                spare_layer = picture.layer
            if order:
                order.add(picture)
        entries.append(_Entry(packet.pts, packet.size, is_key, not packet.is_discard, spare_layer))
        if order:
            continue
        if packet.pts is None:
            raise Irregular(_UNTIMED)
        if stop.is_met_by(packet.pts):
            break
    if order:
        stamps = [entry.time for entry in entries]
        times = clip.even_times(len(entries)) if None in stamps else sorted(stamps)
        entries = [entry._replace(time=times[rank]) for entry, rank in zip(entries, order.ranks())]
    if len({entry.time for entry in entries}) < len(entries):
        raise Irregular(_UNTIMED)
    # A higher layer may depend on any picture of a lower one.
    entries = [
        entry if entry.spare_layer in (None, top_layer) else entry._replace(spare_layer=None)
        for entry in entries
    ]
    return Index(origin, entries, [unit for unit in sets if unit.kind == nal.SEQUENCE_SET[codec]])


def make(clip: Clip, request: Request) -> Plan:
    found = index(clip, request)
    entries = found.entries
    counts_by_decoding = isinstance(request, Indices) and clip.codec not in ONE_FRAME_A_PACKET
    chosen = request.choose(found.times)
    slots = slots_by_time(chosen)
    runs = []
    for first, last in [(0, len(entries) - 1)] if counts_by_decoding else _stretches(entries, slots):
        start = entries[first].time
        runs.append(
            [
                Step(at, it.time, it.size, slots.get(it.time, []), it.is_shown, it.time < start)
                for at, it in enumerate(entries[first : last + 1], first)
                if it.time in slots or it.spare_layer is None
            ]
        )
    return Plan(found.origin, runs, len(chosen), found.sequence_sets)


def _stretches(entries: list[_Entry], wanted: dict[int, list[int]]) -> list[tuple[int, int]]:
    """The first and last position of each unbroken stretch of packets that the wanted frames need."""
    keys = [position for position, entry in enumerate(entries) if entry.is_key]
    stretches: list[tuple[int, int]] = []
    for position, entry in enumerate(entries):
        if entry.time not in wanted:
            continue
        key = bisect_right(keys, position) - 1
        while key >= 0 and entries[keys[key]].time > entry.time:  # an open group leans on the one before
            key -= 1
        if key < 0:
            raise Irregular("the stream does not start with a key frame")
        first = keys[key]
        while stretches and first <= stretches[-1][1] + 1:
            first = min(first, stretches.pop()[0])
        stretches.append((first, position))
    return stretches
