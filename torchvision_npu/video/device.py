"""Runs a plan on DVPP, for the NPU or the CPU, and puts the host's frames where DVPP's would be."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any

import av
import numpy as np
import torch
from av.video.reformatter import VideoReformatter

from ..deferred import fetch
from ..engines import Declined, selection
from ..engines.dvpp import environment, vdec_limits
from ..engines.host.threads import available
from . import backend, host, memory, nal, sequence
from .frame_buffer import FrameBuffer
from .plan import DAMAGED, Plan, Source, Step

if TYPE_CHECKING:
    from ..engines.dvpp import vdec

_DEVICE = "npu"
_FULL_RANGE = 2
_NOT_BT601 = 1, 9  # BT.709 and BT.2020
_NO_DVPP = "the call is in a worker or a forked process, or the chip has no DVPP"


def _is_wanted() -> bool:
    return backend.is_npu() and selection.choice().name == "dvpp"


def takes_frames() -> bool:
    """Whether a result goes to the NPU. What a loader fetches is on the CPU until the script moves it."""
    is_direct = _is_wanted() and fetch.current().is_idle and selection.engine_for_loading() is not None
    return is_direct and selection.opened().name == "dvpp"


@cache
def _pyav_heeds(colour_space: int) -> bool:
    """Older releases convert every stream as BT.601, and their frames are stock's."""
    marked, plain = (av.VideoFrame.from_ndarray(np.full((24, 16), 90, np.uint8), "yuv420p") for _ in range(2))
    marked.colorspace = colour_space
    # A frame's own reformatter lasts as long as this thread, and its threads hang a later fork from another.
    first, second = (
        VideoReformatter().reformat(each, format="rgb24").to_ndarray() for each in (marked, plain)
    )
    return not np.array_equal(first, second)


def _format(source: Source, plan: Plan) -> vdec_limits.Format:
    context = source.context
    try:  # PyAV gives the level and the field order only from 18.1
        headers = [sequence.parse(context.name, unit) for unit in plan.sequence_sets]
    except nal.Malformed:
        raise Declined(DAMAGED) from None
    return vdec_limits.Format(
        context.name,
        context.profile,
        max((header.level for header in headers), default=0),
        context.format.name if context.format else None,
        context.width,
        context.height,
        context.colorspace,
        context.color_range == _FULL_RANGE,
        any(header.may_have_fields for header in headers),
        max(step.entry.size for step in plan.steps),
    )


def _decodable(source: Source, plan: Plan) -> vdec_limits.Format:
    if not environment.is_known_chip():
        raise Declined("this chip is not known to have a video decoder")
    video = _format(source, plan)
    vdec_limits.require_decodable(video)
    if len(plan.sequence_sets) > 1:
        raise Declined("the stream's format changes on the way")
    return video


@contextmanager
def _runs(source: Source, plan: Plan) -> Iterator[Iterator[Iterator[vdec.Packet]]]:
    from ..engines.dvpp import binding

    try:
        yield (_in_annex_b(source, packets) for packets in plan.packets(source))
    except av.FFmpegError:
        raise Declined(DAMAGED) from None
    except binding.DvppError as error:
        raise binding.DvppError(f"{error}, while decoding {source.name}") from error


def _in_annex_b(source: Source, packets: Iterator[tuple[Step, Any]]) -> Iterator[vdec.Packet]:
    from ..engines.dvpp import vdec

    codec = source.context.name
    splitter = nal.Splitter(codec, source.context.extradata)
    for step, packet in packets:
        data = splitter.in_annex_b(bytes(packet))
        # A stream may state its parameters only once.
        if step.entry.is_key and not nal.Splitter(codec, None).has_sequence_set(data):
            data = nal.in_annex_b(splitter.initial_sets) + data
        yield vdec.Packet(data, step.slots, not step.is_leading)


def decode(source: Source, plan: Plan, planar: bool) -> torch.Tensor:
    """On the NPU: [T, 3, H, W] if `planar`, else [T, H, W, 3]."""
    from ..engines.dvpp import vdec

    video = _decodable(source, plan)
    if video.colour_space in _NOT_BT601 and not _pyav_heeds(video.colour_space):
        raise Declined("this PyAV ignores the stream's colour matrix")
    result = memory.on_device(source.name, plan.length, video.height, video.width, _DEVICE, planar)
    with _runs(source, plan) as runs:
        vdec.decode(video, runs, result if planar else result.permute(0, 3, 1, 2))
    return result


def decode_to_cpu(source: Source, plan: Plan) -> tuple[torch.Tensor, str, str]:
    """[T, H, W, 3], with the same values from either engine. Also that engine's name, and why not DVPP."""
    reason = ""
    if plan.length and _is_wanted():
        try:
            return _decode_for_host(source, plan), "dvpp", ""
        except Declined as why:
            reason = str(why)
    return host.decode(source, plan), "host", reason


def _decode_for_host(source: Source, plan: Plan) -> torch.Tensor:
    """The standard fixes every YUV value, so only the conversion to RGB has to be the host's."""
    if selection.engine_for_loading() is None:
        raise Declined(_NO_DVPP)
    from ..engines.dvpp import vdec

    if (index := vdec.device_in_use()) is None:
        raise Declined("the script has not used an NPU yet")
    if selection.opened(index).name != "dvpp":
        raise Declined(_NO_DVPP)
    video = _decodable(source, plan)
    if video.has_ten_bits or video.is_interlaced:
        raise Declined("DVPP's frames of 10-bit and interlaced video would not be exact")

    def take(luma: np.ndarray, chroma: np.ndarray, slots: Sequence[int]) -> None:
        buffer.put(_repacked(source.context, luma, chroma), list(slots))

    with FrameBuffer(source.name, plan.length, available()) as buffer, _runs(source, plan) as runs:
        vdec.decode_to_host(video, runs, index, take)
        return buffer.finish()


def _repacked(context: Any, luma: np.ndarray, chroma: np.ndarray) -> Any:
    """As FFmpeg's own decoder gives it. FFmpeg converts NV12 by other arithmetic, up to 22 levels off."""
    frame = av.VideoFrame(context.width, context.height, context.format.name)
    frame.colorspace, frame.color_range = context.colorspace, context.color_range
    for plane, values in zip(frame.planes, (luma, chroma[:, 0::2], chroma[:, 1::2])):
        np.frombuffer(plane, np.uint8).reshape(plane.height, -1)[:, : plane.width] = values  # type: ignore[call-overload]
    return frame


def place(pixels: torch.Tensor, name: str, planar: bool) -> torch.Tensor:
    """Takes the host's [T, H, W, 3], so that a result's device does not depend on its file."""
    if takes_frames():
        count, height, width, _ = pixels.shape
        pixels = memory.on_device(name, count, height, width, _DEVICE, planar=False).copy_(pixels)
    return pixels.permute(0, 3, 1, 2) if planar else pixels
