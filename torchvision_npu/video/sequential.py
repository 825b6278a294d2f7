"""Reads a damaged or irregular stream: once to see which frames it gives, and again to keep them.

As in torchvision, the stream ends at its first error.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import av
import torch

from .clip import Clip
from .frame_buffer import FrameBuffer
from .requests import Indices, Request, StopCondition, slots_of


class FrameList(NamedTuple):
    origin: int
    times: list[int]  # in the order of the decoder's output
    is_joined: bool  # from recordings with a clock each, which sorting would mix


def _frames(clip: Clip, origin: int) -> Iterator[Any]:
    clip.reopen()
    return clip.frames(origin)


def list_frames(clip: Clip, request: Request) -> FrameList:
    for origin in clip.origins(request.start):
        times: list[Any] = []
        stop, cause, is_joined = StopCondition(request), None, False
        try:
            for frame in _frames(clip, origin):
                is_joined |= bool(times) and clip.starts_anew(times[-1], frame.pts, frame.key_frame)
                times.append(frame.pts)
                if frame.pts is not None and stop.is_met_by(frame.pts):
                    break
        except av.FFmpegError as error:
            cause = error.strerror
        if None in times:
            if origin:
                continue
            times = clip.even_times(len(times))
        elif not clip.is_timed:
            times.sort()
        if times and min(times) <= request.start:
            break
    if cause:
        warnings.warn(f"{clip.name}: decoding stopped early: {cause}", RuntimeWarning, stacklevel=2)
    return FrameList(origin, times, is_joined)


def _chosen(times: list[int], is_joined: bool, request: Request) -> list[int]:
    """Their positions in the decoder's output."""
    if isinstance(request, Indices):
        shown = [position for position, time in enumerate(times) if time >= 0]
        return request.among(shown if is_joined else sorted(shown, key=times.__getitem__))
    positions = {time: position for position, time in enumerate(times)}  # stock keeps the last of one time
    return [positions[time] for time in request.choose(sorted(positions))]


def decode(clip: Clip, request: Request) -> torch.Tensor:
    """[T, H, W, 3]."""
    origin, times, is_joined = list_frames(clip, request)
    chosen = _chosen(times, is_joined, request)
    slots = slots_of(chosen)
    with FrameBuffer(clip.name, len(chosen), threads=1) as buffer:
        for position, frame in enumerate(islice(_frames(clip, origin), max(slots, default=-1) + 1)):
            if position in slots:
                buffer.put(frame, slots[position])
        return buffer.finish()
