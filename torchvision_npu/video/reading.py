"""Takes a call to DVPP, to the host's planned decoding, or last of all to its sequential one."""

from __future__ import annotations

import math
import warnings
from contextlib import suppress
from fractions import Fraction
from time import perf_counter
from typing import Any

import torch

from .. import report
from ..engines import Declined
from . import audio, device, host, memory, plan, rotation, sequential
from .clip import Clip, Missing, Unreadable
from .requests import Indices, Request, TimeRange

_CALLER = 3  # stack level: here, api.py, the caller


def video(
    source: Any, start: float | Fraction, end: float | Fraction, in_seconds: bool, planar: bool
) -> tuple[torch.Tensor, torch.Tensor, dict[str, Any]]:
    pictures, sound = None, audio.silence()
    info: dict[str, Any] = {}
    try:
        clip = Clip(source)
    except Missing:
        raise
    except Unreadable as error:
        warnings.warn(str(error), RuntimeWarning, stacklevel=_CALLER)
        return device.place(memory.empty(), "", planar), sound, info
    with clip:
        if clip.video is not None:
            time_range = TimeRange.of(start, end, in_seconds, clip.video.time_base)
            pictures = _decode("read_video", clip, time_range, planar)
            if clip.rate:
                info["video_fps"] = float(clip.rate)
        if clip.audio is not None:
            is_part = start > 0 or end < math.inf
            if is_part and not in_seconds and info and clip.audio.time_base != clip.video.time_base:
                message = "With pts_unit='pts' the audio covers another range than the frames. Use 'sec'."
                warnings.warn(message, stacklevel=_CALLER)
            sound = audio.read(clip, TimeRange.of(start, end, in_seconds, clip.audio.time_base))
            if clip.audio.codec_context is not None:
                info["audio_fps"] = clip.audio.rate
    if pictures is None:
        pictures = device.place(memory.empty(), clip.name, planar)
    return pictures, sound, info


def frames(source: Any, indices: list[int]) -> torch.Tensor:
    with Clip(source) as clip:
        if clip.video is None:
            raise RuntimeError(f"{clip.name} has no video stream")
        if not indices and clip.video.codec_context is not None:
            nothing = memory.empty(clip.video.height, clip.video.width)
            return device.place(rotation.turned(nothing, clip.orientation()), clip.name, planar=True)
        return _decode("read_frames", clip, Indices(indices, clip.name), planar=True, upright=True)


def timestamps(source: Any, in_seconds: bool) -> tuple[list[Any], float | None]:
    try:
        clip = Clip(source)
    except Unreadable as error:
        warnings.warn(str(error), RuntimeWarning, stacklevel=_CALLER)
        return [], None
    with clip:
        if clip.video is None:
            return [], None
        everything, times = TimeRange(0, math.inf), None
        if clip.codec in plan.ONE_FRAME_A_PACKET or b"Lavc" in (clip.video.codec_context.extradata or b""):
            with suppress(plan.Irregular):
                times = plan.index(clip, everything).times
        if times is None:
            times = sorted(sequential.list_frames(clip, everything).positions)
        unit = clip.video.time_base if in_seconds else 1
        return [time * unit for time in times], float(clip.rate) if clip.rate else None


def _decode(
    operation: str, clip: Clip, request: Request, planar: bool, upright: bool = False
) -> torch.Tensor:
    started, reason = perf_counter(), ""
    try:
        planned = plan.make(clip, request)
        if planned.length and device.is_wanted():
            try:
                result = device.decode(clip, planned, planar)
            except Declined as why:
                reason = str(why)
            else:
                result = rotation.turned(result, clip.orientation(), planar) if upright else result
                report.note(operation, "dvpp", started)
                return result
        pixels = host.decode(clip, planned)
    except plan.Irregular as why:
        pixels, reason = None, str(why)
    if pixels is None:
        pixels = sequential.decode(clip, request)
    result = device.place(
        rotation.turned(pixels, clip.orientation()) if upright else pixels, clip.name, planar
    )
    report.note(operation, "host", started, reason)
    return result
