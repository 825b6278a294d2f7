"""Reaches frames far into a file through the container's index, and lists only the packets around them.

Every frame that is decoded before a key frame is also shown before it. So the key frame's place in an index
of all packets tells how many frames a listing from there leaves out, whatever their rate and order.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator
from typing import Any

import av

from .clip import Clip
from .plan import ONE_FRAME_A_PACKET, Irregular, Plan, Run, listing, scan
from .requests import REORDERING, Indices

_NEAR = 2 * REORDERING  # frames that are as quick to list as to seek past
_KEYS_TRIED = 3


def plan(clip: Clip, request: Indices) -> Plan | None:
    """None where the packets have to be listed from the start, which also gives any error."""
    entries = getattr(clip.video, "index_entries", ())  # from PyAV 17
    is_mp4 = "mp4" in clip.container.format.name.split(",")
    if not (
        clip.codec in ONE_FRAME_A_PACKET
        and clip.is_timed
        and len(entries) > _NEAR
        and (is_mp4 or len(entries) == clip.video.frames)
        and (clip.video.start_time or 0) >= 0
        and not all(0 <= number <= _NEAR for number in request.indices)
    ):
        return None
    try:
        listing(clip, Indices([0], clip.name))  # frames that lack their key frame are not to be counted
        return _Index(clip, entries, is_mp4).plan(request.indices)
    except (Irregular, IndexError, av.FFmpegError):
        return None


class _Index:
    def __init__(self, clip: Clip, entries: Any, is_mp4: bool) -> None:
        self._clip, self._entries, self._count = clip, entries, len(entries)
        # An edit list hides packets at the start, and if it has several parts, between them.
        self._hidden = self._head = 0
        for position, entry in enumerate(entries):
            if entry.is_discard:
                self._hidden, self._head = self._hidden + 1, position + 1
            elif position > self._head + REORDERING:
                break
        with clip.file() as file:
            is_one_part = not is_mp4 or (file is not None and _most_edits(file) <= 1)
        self._checked = self._count if is_one_part else self._head  # none is hidden from the head to here
        self._delay = (clip.video.start_time or 0) - entries[min(self._hidden, self._count - 1)].timestamp

    def _position(self, number: int) -> int:
        """About where that frame's packet is."""
        return max(0, min(number + (self._count if number < 0 else self._hidden), self._count - 1))

    def _key_before(self, position: int) -> int:
        return max(0, self._entries.search_timestamp(self._entries[position].timestamp))

    def plan(self, numbers: list[int]) -> Plan:
        groups: list[dict[int, list[int]]] = []  # from the numbers of neighbouring frames to their slots
        latest = 0
        for slot, number in sorted(enumerate(numbers), key=lambda pair: (pair[1] < 0, pair[1])):
            is_apart = self._key_before(self._position(number)) > self._position(latest) + REORDERING
            if not groups or latest >= 0 > number or (number >= 0 and is_apart):
                groups.append({})
            groups[-1].setdefault(number, []).append(slot)
            latest = number
        parts = list(map(self._runs, groups))
        sets = {unit for _, units in parts for unit in units}
        return Plan([run for runs, _ in parts for run in runs], len(numbers), list(sets))

    def _runs(self, group: dict[int, list[int]]) -> tuple[list[Run], list[Any]]:
        position = self._position(min(group))
        for _ in range(_KEYS_TRIED):
            origin, key, skipped = self._seek(self._key_before(position))
            request = Indices([number - skipped if number >= 0 else number for number in group], "")
            found = scan(self._clip, request, origin)
            try:
                slots = dict(zip(request.choose(found.times), group.values()))
                return found.runs(slots), found.sequence_sets
            except (Irregular, IndexError):  # the frame is shown before that key frame
                position = max(0, key - 1)
        raise Irregular("no key frame is near")

    def _seek(self, key: int) -> tuple[int, int, int]:
        """An origin at or before that key frame, where it lands, and how many frames lie before that."""
        if key > self._head + REORDERING:
            origin = self._entries[key].timestamp + self._delay
            packet = next(self._clip.packets(origin), None)
            if packet is None or packet.dts is None:
                raise Irregular("the index does not match the packets")
            landed = self._entries.search_timestamp(packet.dts, any_frame=True)
            if not 0 <= landed <= key or self._entries[landed].size != packet.size:
                raise Irregular("the index does not match the packets")
            if any(entry.is_discard for entry in self._entries[self._checked : landed]):
                raise Irregular("an edit list hides frames on the way")
            self._checked = max(self._checked, landed)
            if landed > self._head + REORDERING:
                return origin, landed, landed - self._hidden
        return 0, 0, 0


def _boxes(file: Any, end: float, kind: bytes) -> Iterator[float]:
    """Leaves the file at the contents of each MP4 box of that kind, and gives the box's end."""
    while (start := file.tell()) < end and len(header := file.read(8)) == 8:
        size, found = struct.unpack(">I4s", header)
        size = int.from_bytes(file.read(8), "big") if size == 1 else size
        if found == kind:
            yield start + size if size else end
        if not 8 <= size < 2**62:
            return
        file.seek(start + size)


def _most_edits(file: Any) -> float:
    """In any track, not counting pauses. PyAV does not say, and a walk through its index is slow."""
    for movie in _boxes(file, math.inf, b"moov"):
        lists = (
            file.read(24)
            for track in _boxes(file, movie, b"trak")
            for edits in _boxes(file, track, b"edts")
            for _ in _boxes(file, edits, b"elst")
        )
        return max(map(_edits, lists), default=0)
    return math.inf


def _edits(box: bytes) -> int:
    """A late start is written as a first edit whose time is -1."""
    width = 8 if box[:1] == b"\1" else 4
    return int.from_bytes(box[4:8], "big") - (box[8 + width : 8 + 2 * width] == b"\xff" * width)
