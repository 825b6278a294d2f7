"""Runs a plan with FFmpeg's decoder, several frames at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import av
import torch

from ..engines.host.threads import available
from .clip import Clip
from .frame_buffer import FrameBuffer
from .plan import DAMAGED, Irregular, Plan, Step

_MOST_THREADS = 15  # FFmpeg advises against more than 16


def decode(clip: Clip, plan: Plan) -> torch.Tensor:
    """[T, H, W, 3]. torch's thread count applies, which is 1 in a DataLoader worker."""
    threads = min(available(), _MOST_THREADS)
    runs = plan.packets(clip)
    decoder = clip.video.codec_context
    # A frame often waits for the one before it, so a spare thread keeps the cores busy.
    decoder.thread_type, decoder.thread_count = "AUTO", threads + (threads > 1)
    if _may_hide_damage(clip, plan):
        decoder.options = {"err_detect": "explode"}
    with FrameBuffer(clip.name, plan.length, threads) as buffer:
        for steps, packets in zip(plan.runs, runs):
            try:
                _run(map(clip.noted, _frames(decoder, packets)), steps, buffer)
            except av.FFmpegError:
                raise Irregular(DAMAGED) from None
            finally:
                # Also parks the threads. Freeing a decoder deadlocks if one of them is logging to Python.
                decoder.flush_buffers()
        return buffer.finish()


def _may_hide_damage(clip: Clip, plan: Plan) -> bool:
    """H.265's decoder flags no frame, and on threads H.264's misses a last frame that is cut short.

    Most containers reveal such a cut themselves. Strict H.264 would also reject a start in an open group.
    """
    is_unframed = clip.is_raw or clip.container.format.name == "mpegts"
    starts_open = any(step.is_leading for run in plan.runs for step in run)
    return clip.codec == "hevc" or (clip.codec == "h264" and is_unframed and not starts_open)


def _run(frames: Iterator[Any], steps: list[Step], buffer: FrameBuffer) -> None:
    awaited = {step.time: step for step in steps}
    for frame in frames:
        step = awaited.pop(frame.pts, None)
        if step is None:
            raise Irregular(DAMAGED)
        if step.is_due and frame.is_corrupt:
            raise Irregular(DAMAGED)
        if step.slots:
            buffer.put(frame, step.slots)
    if any(step.is_due for step in awaited.values()):
        raise Irregular(DAMAGED)


def _frames(decoder: Any, packets: Iterator[tuple[Step, Any]]) -> Iterator[Any]:
    for _, packet in packets:
        yield from decoder.decode(packet)
    yield from decoder.decode(None)
