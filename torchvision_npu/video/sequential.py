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


def _frames(clip: Clip, origin: int) -> Iterator[Any]:
    clip.reopen()
    return clip.frames(origin)


def list_frames(clip: Clip, request: Request) -> FrameList:
    for origin in clip.origins(request.start):
        times, stop, cause = [], StopCondition(request), None
        try:
            for frame in _frames(clip, origin):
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
    return FrameList(origin, times)


def _chosen(times: list[int], request: Request) -> list[int]:
    """Their positions in the decoder's output."""
    if isinstance(request, Indices):
        shown = [position for position, time in enumerate(times) if time >= 0]
        repeats = len(set(times)) < len(times)  # as in joined recordings, which sorting would interleave
        return request.among(shown if repeats else sorted(shown, key=times.__getitem__))
    positions = {time: position for position, time in enumerate(times)}  # stock keeps the last of one time
    return [positions[time] for time in request.choose(sorted(positions))]


def decode(clip: Clip, request: Request) -> torch.Tensor:
    """[T, H, W, 3]."""
    origin, times = list_frames(clip, request)
    chosen = _chosen(times, request)
    slots = slots_of(chosen)
    with FrameBuffer(clip.name, len(chosen), threads=1) as buffer:
        for position, frame in enumerate(islice(_frames(clip, origin), max(slots, default=-1) + 1)):
            if position in slots:
                buffer.put(frame, slots[position])
        return buffer.finish()
