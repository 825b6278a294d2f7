"""Runs a plan with FFmpeg's decoder, several frames at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import av
import torch

from ..engines.host.threads import available
from . import nal
from .frame_buffer import FrameBuffer
from .plan import DAMAGED, Irregular, Plan, Source, Step

_MOST_THREADS = 15  # FFmpeg advises against more than 16
_SPARSE = 4  # packets for each frame kept, above which threads that convert would only cost memory
_DEEPEST_DELAY = 16  # frames


def decode(source: Source, plan: Plan) -> torch.Tensor:
    """[T, H, W, 3]. torch's thread count applies, which is 1 in a DataLoader worker."""
    threads, decoder = min(available(), _MOST_THREADS), None
    is_sparse = _SPARSE * plan.length < len(plan.steps)
    with FrameBuffer(source.name, plan.length, 1 if is_sparse else threads) as buffer:
        for run, packets in zip(plan.runs, plan.packets(source)):
            decoder = decoder or _decoder_for(source, plan, threads)
            try:
                _run(map(source.noted, _frames(decoder, packets)), run.steps, buffer)
            except av.FFmpegError:
                raise Irregular(DAMAGED) from None
            finally:
                # Also parks the threads. Freeing a decoder deadlocks if one of them is logging to Python.
                decoder.flush_buffers()
        return buffer.finish()


def prepared(source: Source, threads: int, is_strict: bool = False) -> Any:
    """A decoder that shows damage. H.265's flags no frame, so it has to raise."""
    decoder = source.decoder()
    decoder.thread_type, decoder.thread_count = "AUTO", threads
    if is_strict or decoder.name == "hevc":
        decoder.options = {**decoder.options, "err_detect": "explode"}
    return decoder


def _decoder_for(source: Source, plan: Plan, threads: int) -> Any:
    # A frame often waits for the one before it, so a spare thread keeps the cores busy.
    decoder = prepared(source, threads + (threads > 1), _may_hide_a_cut(source, plan))
    # A frame that is held back past a change of format would get the new colours. PyAV 15 cannot hold any.
    if _may_flag_late(decoder) and len(plan.sequence_sets) == 1 and hasattr(decoder, "reorder_depth"):
        decoder.reorder_depth = min(source.context.reorder_depth + decoder.thread_count, _DEEPEST_DELAY)
    return decoder


def _may_flag_late(decoder: Any) -> bool:
    """One of H.264's threads may hand out a frame before another has flagged it, so frames are held back."""
    return decoder.name == "h264" and decoder.thread_count > 1


def _wait_for_threads(decoder: Any) -> Iterator[Any]:
    """Draining hands out the last frames at once. First each thread gets a packet with no picture."""
    data = nal.Splitter("h264", decoder.extradata).framed(nal.H264_DELIMITER)
    (packet := av.Packet(len(data))).update(data)
    decoder.skip_frame = "NONREF"  # which makes such a packet no error
    for _ in range(decoder.thread_count):
        yield from decoder.decode(packet)
    decoder.skip_frame = "DEFAULT"


def _may_hide_a_cut(source: Source, plan: Plan) -> bool:
    """On threads, H.264's decoder misses a last frame that is cut short.

    Most containers reveal such a cut themselves. Strict H.264 would also reject a start in an open group.
    """
    starts_open = any(step.is_leading for step in plan.steps)
    return source.context.name == "h264" and source.is_unframed and not starts_open


def _run(frames: Iterator[Any], steps: list[Step], buffer: FrameBuffer) -> None:
    awaited = {step.entry.time: step for step in steps}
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
    if _may_flag_late(decoder):
        yield from _wait_for_threads(decoder)
    yield from decoder.decode(None)
