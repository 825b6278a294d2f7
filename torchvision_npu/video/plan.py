"""Works out from the packets, without decoding, which of them a call needs and where their frames go."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import av

from ..engines import Declined
from . import nal
from .clip import Clip
from .order import Order
from .requests import Indices, Request, StopCondition, slots_of

# Others may have a hidden frame or two frames in a packet, so their frames are counted by decoding.
ONE_FRAME_A_PACKET = frozenset(
    (*nal.CODECS, "av1", "libdav1d", "vp9", "mjpeg", "prores", "ffv1", "png", "rawvideo")
)


class Irregular(Declined):
    """The packets do not foretell the frames, so only decoding them one by one can."""


DAMAGED = "the stream is damaged or irregular"
_UNTIMED = "the packets do not give the frames' order"


class Source(Protocol):
    """An open file, or packets in memory."""

    name: str

    @property
    def context(self) -> Any: ...
    @property
    def is_unframed(self) -> bool: ...
    def decoder(self) -> Any: ...
    def packets(self, origin: int) -> Iterator[Any]: ...
    def noted(self, frame: Any) -> Any: ...


class Entry(NamedTuple):
    time: int
    size: int
    is_key: bool
    is_shown: bool  # an edit list hides some
    spare_layer: int | None  # set if nothing in this temporal layer depends on the packet


class Step(NamedTuple):
    position: int  # among the packets from its run's origin
    entry: Entry
    slots: list[int]  # in the result; none for a frame that others merely depend on
    is_leading: bool  # shown before its run's key frame, so it may lean on packets that are left out

    @property
    def is_due(self) -> bool:
        return self.entry.is_shown and not self.is_leading


class Run(NamedTuple):
    """It starts at a key frame, with a decoder that has no history."""

    origin: int
    steps: list[Step]


class Listing(NamedTuple):
    origin: int
    entries: list[Entry]
    sequence_sets: list[nal.Unit]  # with several, the size or the colours may change on the way

    @property
    def times(self) -> list[int]:
        return sorted(entry.time for entry in self.entries if entry.is_shown)

    def runs(self, slots: dict[int, list[int]], from_the_start: bool = False) -> list[Run]:
        """For the frames of these times."""
        entries, runs = self.entries, []
        for first, last in [(0, len(entries) - 1)] if from_the_start else _stretches(entries, slots):
            steps = [
                Step(position, entry, slots.get(entry.time, []), entry.time < entries[first].time)
                for position, entry in enumerate(entries[first : last + 1], first)
                if entry.time in slots or entry.spare_layer is None
            ]
            runs.append(Run(self.origin, steps))
        return runs


class Plan(NamedTuple):
    runs: list[Run]
    length: int  # of the result
    sequence_sets: list[nal.Unit]

    @property
    def steps(self) -> list[Step]:
        return [step for run in self.runs for step in run.steps]

    def packets(self, source: Source) -> Iterator[Iterator[tuple[Step, Any]]]:
        """The packets of each run, stamped with their frames' times. It may reopen the source."""
        origin = None
        for run in self.runs:
            if run.origin != origin:
                origin, numbered = run.origin, enumerate(source.packets(run.origin))
            yield _packets_of(run, numbered)


def _packets_of(run: Run, numbered: Iterator[tuple[int, Any]]) -> Iterator[tuple[Step, Any]]:
    for step in run.steps:
        packet = next((packet for position, packet in numbered if position == step.position), None)
        if packet is None or packet.size != step.entry.size:
            raise Irregular("the packets changed between two readings")
        packet.pts = step.entry.time
        yield step, packet


def listing(clip: Clip, request: Request) -> Listing:
    """Lists packets from a key frame at or before the request's start, to a little past its end."""
    for origin in clip.origins(request.start):
        found = scan(clip, request, origin)
        if any(entry.is_key and entry.time <= request.start for entry in found.entries):
            return found
    if (
        not found.entries
        or not found.entries[0].is_key
        or min(found.times, default=0) < found.entries[0].time
    ):
        raise Irregular("the stream does not start with a key frame")
    return found


def scan(clip: Clip, request: Request, origin: int) -> Listing:
    try:
        return _scan(clip, request, origin)
    except av.FFmpegError:
        raise Irregular(DAMAGED) from None
    except nal.Malformed:
        raise Irregular(DAMAGED if clip.is_timed else _UNTIMED) from None


def _scan(clip: Clip, request: Request, origin: int) -> Listing:
    codec, stop = clip.codec, StopCondition(request)
    splitter = nal.Splitter(codec, clip.context.extradata) if codec in nal.CODECS else None
    initial_sets = splitter.initial_sets if splitter else []
    order = None if clip.is_timed else Order(codec, initial_sets)
    sets, entries, top_layer = set(initial_sets), [], 0
    clock = None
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
        entries.append(Entry(packet.pts, packet.size, is_key, not packet.is_discard, spare_layer))
        if order:
            continue
        if packet.pts is None:
            raise Irregular(_UNTIMED)
        if isinstance(request, Indices) and clip.starts_anew(clock, packet.dts, is_key):
            raise Irregular(_UNTIMED)
        clock = clock if packet.dts is None else packet.dts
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
    return Listing(origin, entries, [unit for unit in sets if unit.kind == nal.SEQUENCE_SET[codec]])


def make(clip: Clip, request: Request) -> Plan:
    found = listing(clip, request)
    chosen = request.choose(found.times)
    counts_by_decoding = isinstance(request, Indices) and clip.codec not in ONE_FRAME_A_PACKET
    return Plan(found.runs(slots_of(chosen), counts_by_decoding), len(chosen), found.sequence_sets)


def key_for(entries: list[Entry], keys: list[int], position: int) -> int:
    """The position of the key frame from which that packet's frame can be decoded."""
    key = bisect_right(keys, position) - 1
    while key >= 0 and entries[keys[key]].time > entries[position].time:  # an open group leans on the last
        key -= 1
    if key < 0:
        raise Irregular("the stream does not start with a key frame")
    return keys[key]


def _stretches(entries: list[Entry], wanted: dict[int, list[int]]) -> list[tuple[int, int]]:
    """The first and last position of each unbroken stretch of packets that the wanted frames need."""
    keys = [position for position, entry in enumerate(entries) if entry.is_key]
    stretches: list[tuple[int, int]] = []
    for position, entry in enumerate(entries):
        if entry.time in wanted:
            first = key_for(entries, keys, position)
            while stretches and first <= stretches[-1][1] + 1:
                first = min(first, stretches.pop()[0])
            stretches.append((first, position))
    return stretches
