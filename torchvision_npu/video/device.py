"""Runs a plan on DVPP, and puts the host's frames where DVPP's would be."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING, Any

import av
import numpy as np
import torch
from av.bitstream import BitStreamFilterContext
from av.video.reformatter import VideoReformatter

from ..deferred import fetch
from ..engines import Declined, selection
from ..engines.dvpp import environment, vdec_limits
from . import backend, memory, nal, sequence
from .clip import Clip
from .plan import DAMAGED, Plan, Step

if TYPE_CHECKING:
    from ..engines.dvpp import vdec

_DEVICE = "npu"
_FULL_RANGE = 2
_NOT_BT601 = 1, 9  # BT.709 and BT.2020


def is_wanted() -> bool:
    return backend.is_npu and selection.choice().name == "dvpp"


def _is_open() -> bool:
    """What a loader fetches is on the CPU until the script moves it."""
    is_direct = is_wanted() and fetch.current().is_idle and selection.engine_for_loading() is not None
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


def _format(clip: Clip, plan: Plan) -> vdec_limits.Format:
    context = clip.video.codec_context
    try:  # PyAV gives the level and the field order only from 18.1
        headers = [sequence.parse(clip.codec, unit) for unit in plan.sequence_sets]
    except nal.Malformed:
        raise Declined(DAMAGED) from None
    return vdec_limits.Format(
        clip.codec,
        context.profile,
        max((header.level for header in headers), default=0),
        context.format.name if context.format else None,
        context.width,
        context.height,
        context.colorspace,
        context.color_range == _FULL_RANGE,
        any(header.may_have_fields for header in headers),
        max(step.size for run in plan.runs for step in run),
    )


def decode(clip: Clip, plan: Plan, planar: bool) -> torch.Tensor:
    """[T, 3, H, W] if `planar`, else [T, H, W, 3]."""
    if not _is_open():
        raise Declined("the call is in a loader or a forked process, or the chip has no DVPP")
    if not environment.is_known_chip():
        raise Declined("this chip is not known to have a video decoder")
    video = _format(clip, plan)
    vdec_limits.require_decodable(video)
    if video.colour_space in _NOT_BT601 and not _pyav_heeds(video.colour_space):
        raise Declined("this PyAV ignores the stream's colour matrix")
    if len(plan.sequence_sets) > 1:
        raise Declined("the stream's format changes on the way")

    from ..engines.dvpp import binding, vdec

    result = memory.on_device(clip.name, plan.length, video.height, video.width, _DEVICE, planar)
    runs = (_in_annex_b(clip, packets) for packets in plan.packets(clip))
    try:
        vdec.decode(video, runs, result if planar else result.permute(0, 3, 1, 2))
    except av.FFmpegError:
        raise Declined(DAMAGED) from None
    except binding.DvppError as error:
        raise binding.DvppError(f"{error}, while decoding {clip.name}") from error
    return result


def _in_annex_b(clip: Clip, packets: Iterator[tuple[Step, Any]]) -> Iterator[vdec.Packet]:
    from ..engines.dvpp import vdec

    splitter = nal.Splitter(clip.codec, clip.video.codec_context.extradata)
    convert = (
        BitStreamFilterContext(f"{clip.codec}_mp4toannexb", clip.video) if splitter.length_size else None
    )
    for position, (step, packet) in enumerate(packets):
        data = b"".join(map(bytes, convert.filter(packet))) if convert else bytes(packet)
        # A stream may state its parameters only once, and the filter repeats them only for IDR frames.
        if position == 0 and not nal.Splitter(clip.codec, None).has_sequence_set(data):
            data = nal.in_annex_b(splitter.initial_sets) + data
        yield vdec.Packet(data, step.slots, not step.is_leading)


def place(pixels: torch.Tensor, name: str, planar: bool) -> torch.Tensor:
    """Takes the host's [T, H, W, 3], so that a result's device does not depend on its file."""
    if _is_open():
        count, height, width, _ = pixels.shape
        pixels = memory.on_device(name, count, height, width, _DEVICE, planar=False).copy_(pixels)
    return pixels.permute(0, 3, 1, 2) if planar else pixels
