"""Decoders of held packets that keep their place between reads. Each has one thread, so a fork may copy it.

Each gives `frame(time)` for times that never go back.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import av

from . import host
from .held import Held
from .plan import DAMAGED, Irregular


class Playback:
    """Decodes only what the frames need, and raises `Irregular` at any sign of damage."""

    def __init__(self, held: Held) -> None:
        self._held, self._decoder = held, host.prepared(held, threads=1)
        self._position, self._start = -1, 0
        self._awaited: dict[int, int] = {}  # from a time to its packet's position
        self._frames: dict[int, Any] = {}
        self.time = -math.inf

    def frame(self, time: int) -> Any:
        self.time, position = time, self._held.positions[time]
        self._frames = {shown: frame for shown, frame in self._frames.items() if shown >= time}
        if (key := self._held.key_for(time)) > self._position:
            self._decoder.flush_buffers()
            self._position, self._start, self._awaited = key, self._held.entries[key].time, {}
        try:
            # It may lean on a frame that is shown later, whose damage only that frame tells.
            while self._position <= position or min(self._awaited.values(), default=math.inf) <= position:
                self._advance()
        except av.FFmpegError:
            raise Irregular(DAMAGED) from None
        return self._frames[time]

    def _advance(self) -> None:
        position, packet = self._position, None
        self._position += 1
        if position < len(self._held.entries):
            entry = self._held.entries[position]
            if entry.spare_layer is not None and entry.time < self.time:
                return
            packet = self._held.packet(position)
            if entry.is_shown and entry.time >= self._start:
                self._awaited[entry.time] = position
        for frame in self._decoder.decode(packet):
            if self._awaited.pop(frame.pts, None) is not None:
                if frame.is_corrupt or frame.pts > min(self._awaited, default=math.inf):
                    raise Irregular(DAMAGED)
                if frame.pts >= self.time:
                    self._frames[frame.pts] = frame
        if packet is None and self._awaited:
            raise Irregular(DAMAGED)


class Salvage:
    """Decodes every packet from the first, since what conceals damage depends on all that came before.

    For a frame that is lost it gives the last good one, or None.
    """

    def __init__(self, held: Held) -> None:
        self._shown = _shown(held)
        self._frame: Any = None
        self.time = -math.inf

    def frame(self, time: int) -> Any:
        while self.time < time:
            self.time, self._frame = next(self._shown)
        return self._frame


def _shown(held: Held) -> Iterator[tuple[int, Any]]:
    frames = (frame for frame in _surviving(held) if frame.pts is not None and frame.pts >= held.times[0])
    good, following = None, next(frames, None)
    for time in held.times:
        while following is not None and following.pts <= time:
            good, following = following, next(frames, None)
        yield time, good


def _surviving(held: Held) -> Iterator[Any]:
    """An error loses its frame and those that lean on it, and no more.

    A read that starts at a later key frame never meets the error, and both must give the same frames.
    """
    decoder = held.decoder()
    decoder.thread_count = 1
    lost_until = -math.inf  # a time
    for position, entry in enumerate(held.entries):
        if entry.is_key and lost_until == math.inf:
            lost_until = entry.time
        if entry.time < lost_until:
            continue
        try:
            yield from decoder.decode(held.packet(position))
        except av.FFmpegError:
            if entry.spare_layer is None:
                lost_until = math.inf
                yield from _drained(decoder)
    yield from _drained(decoder)


def _drained(decoder: Any) -> list[Any]:
    try:
        return decoder.decode(None)
    except av.FFmpegError:
        return []
    finally:
        decoder.flush_buffers()
