"""Defers a call, or takes it to DVPP, to the host's planned decoding, or last to its sequential one."""

from __future__ import annotations

import math
import warnings
from contextlib import suppress
from fractions import Fraction
from time import perf_counter
from typing import Any

import torch

from .. import report
from ..deferred import tensor as deferred
from ..engines import Declined
from . import audio, backend, device, held, host, index, memory, plan, rotation, sequential, tensor
from .clip import Clip, Missing, Unreadable
from .frames import Frames
from .requests import Indices, Request, TimeRange

_CALLER = 3  # stack level: here, api.py, the caller


def _opened(source: Any, before_stock: bool) -> Clip:
    try:
        return Clip(source)
    except (Unreadable, TypeError, ValueError):
        if before_stock:
            raise Declined("the file cannot be opened, or cannot seek") from None
        raise


def video(
    source: Any,
    start: float | Fraction,
    end: float | Fraction,
    planar: bool,
    in_seconds: bool,
    before_stock: bool = False,
) -> tuple[torch.Tensor, torch.Tensor, dict[str, Any]]:
    """With `before_stock`, it declines a clip that it does not defer, unless stock would misread it."""
    pictures, sound = None, audio.silence()
    info: dict[str, Any] = {}
    try:
        clip = _opened(source, before_stock)
    except Missing:
        raise
    except Unreadable as error:
        warnings.warn(str(error), RuntimeWarning, stacklevel=_CALLER)
        return device.place(memory.empty(), "", planar), sound, info
    with clip:
        only_defers = before_stock and not clip.misleads_stock
        if only_defers and not (held.has_codec_to_hold(clip) and clip.is_timed):
            raise Declined("only H.264 and H.265 with timestamps are deferred")
        if clip.video is not None:
            time_range = TimeRange.of(start, end, in_seconds, clip.video.time_base)
            if only_defers:
                pictures = _deferred(clip, plan.make(clip, time_range), planar)
            else:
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
    with Clip(source, notes_orientation=True) as clip:
        if clip.video is None:
            raise RuntimeError(f"{clip.name} has no video stream")
        if not indices and clip.context is not None:
            nothing = memory.empty(clip.video.height, clip.video.width)
            return device.place(rotation.turned(nothing, clip.orientation()), clip.name, planar=True)
        return _decode("read_frames", clip, Indices(indices, clip.name), planar=True)


def timestamps(source: Any, in_seconds: bool, before_stock: bool = False) -> tuple[list[Any], float | None]:
    try:
        clip = _opened(source, before_stock)
    except Unreadable as error:
        warnings.warn(str(error), RuntimeWarning, stacklevel=_CALLER)
        return [], None
    with clip:
        if before_stock and not clip.misleads_stock:
            raise Declined("stock lists these frames rightly")
        if clip.video is None:
            return [], None
        everything, times = TimeRange(0, math.inf), None
        if clip.codec in plan.ONE_FRAME_A_PACKET or b"Lavc" in (clip.context.extradata or b""):
            with suppress(plan.Irregular):
                times = plan.listing(clip, everything).times
        if times is None:
            times = sorted(sequential.list_frames(clip, everything).times)
        unit = clip.video.time_base if in_seconds else 1
        return [time * unit for time in times], float(clip.rate) if clip.rate else None


def _deferred(clip: Clip, planned: plan.Plan, planar: bool) -> torch.Tensor:
    if not (backend.is_on() and deferred.is_supported):
        raise Declined("tensors cannot be deferred")
    return tensor.deferred_clip(Frames(held.Held(clip, planned)), planar)


def _decode(operation: str, clip: Clip, request: Request, planar: bool) -> torch.Tensor:
    """Frames that are chosen by index are turned upright. A range may be deferred."""
    started, pixels, engine, reason = perf_counter(), None, "host", ""
    try:
        planned = (isinstance(request, Indices) and index.plan(clip, request)) or plan.make(clip, request)
        if planned.length and device.takes_frames():
            try:
                result = device.decode(clip, planned, planar)
            except Declined as why:
                reason = str(why)
            else:
                result = rotation.turned(result, clip.orientation(), planar)
                report.note(operation, "dvpp", started)
                return result
            pixels = host.decode(clip, planned)
        else:
            with suppress(Declined):
                if isinstance(request, TimeRange):
                    return _deferred(clip, planned, planar)
            pixels, engine, reason = device.decode_to_cpu(clip, planned)
    except plan.Irregular as why:
        reason = str(why)
    if pixels is None:
        pixels = sequential.decode(clip, request)
    result = device.place(rotation.turned(pixels, clip.orientation()), clip.name, planar)
    report.note(operation, engine, started, reason)
    return result
