"""One channel of the video decoder: opening it, single calls on it, and closing it."""

from __future__ import annotations

import atexit
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from .. import Declined
from . import cann
from . import vdec_abi as abi
from .binding import DvppError
from .vdec_limits import Format

DENSE_RGB = abi.PicInfo(pixel_format=abi.PLANAR_RGB)

_IDS = range(256)
_REFERENCE_FRAMES = 16  # the most that either codec allows
_HEADER_ROOM = 1 << 16  # for the parameter sets that Annex B adds to a packet
_NO_CHANNEL_LEFT = abi.BAD_CHANNEL_ID, abi.NO_MEMORY, abi.NOT_PERMITTED, abi.BUSY

_initialising = threading.Lock()
_is_initialised = False
# What a channel that could not be destroyed may still write to.
_never_freed: list[object] = []


def _call(name: str, *arguments: object, allowing: tuple[int, ...] = ()) -> int:
    status = getattr(abi.library(), name)(*arguments)
    if status and status not in allowing:
        text = (cann.libraries().recent_error() or b"CANN gave no message").decode(errors="replace").strip()
        raise DvppError(
            f"{name} failed with status {status:#x} ({abi.STATUSES.get(status, 'internal')}): {text}"
        )
    return status


def _initialise() -> None:
    global _is_initialised
    with _initialising:
        if _is_initialised:
            return
        try:
            abi.library()
        except (OSError, AttributeError):
            raise Declined("CANN's video library, libacl_dvpp_mpi.so, does not load") from None
        _call("hi_mpi_sys_init")
        atexit.register(_finalise, os.getpid())
        _is_initialised = True


def _finalise(owner: int) -> None:
    if os.getpid() == owner:
        abi.library().hi_mpi_sys_exit()


def _attributes(video: Format) -> abi.ChnAttr:
    codec, api = abi.CODECS[video.codec], abi.library()
    # Pictures are coded in whole blocks, and cropped afterwards.
    width, height = (-(-side // 64) * 64 for side in (video.width, video.height))
    picture = abi.PicBufAttr(width, height, bit_width=video.has_ten_bits, pixel_format=abi.NV12)
    return abi.ChnAttr(
        type=codec,
        mode=abi.FRAME_MODE,
        pic_width=width,
        pic_height=height,
        stream_buf_size=max(width * height * 3 // 2, video.largest_packet + _HEADER_ROOM),
        frame_buf_size=api.hi_vdec_get_pic_buf_size(codec, picture),
        frame_buf_cnt=2 * _REFERENCE_FRAMES + 1,
        ref_frame_num=_REFERENCE_FRAMES,
        temporal_mvp_en=1,
        tmv_buf_size=api.hi_vdec_get_tmv_buf_size(codec, width, height),
    )


def _create(video: Format) -> int:
    """Other threads, and perhaps other processes, hold ids too, so only the driver knows a free one."""
    attributes = _attributes(video)
    for number in _IDS:
        status = _call("hi_mpi_vdec_create_chn", number, attributes, allowing=(abi.EXISTS, *_NO_CHANNEL_LEFT))
        if not status:
            return number
        if status != abi.EXISTS:
            break
    raise Declined("DVPP has no free video channel")


class Channel:
    def __init__(self, number: int, matrix: int, picture: abi.PicInfo) -> None:
        self._number, self._matrix, self._picture = number, matrix, picture
        self._has_run = False

    def begin(self) -> None:
        """Starts a stream, forgetting any earlier one."""
        if self._has_run:
            _call("hi_mpi_vdec_reset_chn", self._number)
        self._has_run = True
        _call("hi_mpi_sys_set_chn_csc_matrix", abi.DECODER_MODULE, self._number, self._matrix, None)
        _call("hi_mpi_vdec_start_recv_stream", self._number)

    def _offer(self, stream: abi.Stream, picture: abi.PicInfo) -> bool:
        return not _call(
            "hi_mpi_vdec_send_stream", self._number, stream, picture, 0, allowing=(abi.BUFFER_FULL,)
        )

    def offer(self, ticket: int, packet: torch.Tensor, output: torch.Tensor | None) -> bool:
        """False if the queue is full. The ticket comes back as the frame's `pts`."""
        stream = abi.Stream(end_of_frame=1, pts=ticket, len=packet.numel(), addr=packet.data_ptr())
        picture = abi.PicInfo.from_buffer_copy(self._picture)
        if output is not None:
            stream.need_display = 1
            picture.vir_addr, picture.buffer_size = output.data_ptr(), output.numel()
        return self._offer(stream, picture)

    def offer_end(self) -> bool:
        return self._offer(abi.Stream(end_of_stream=1), abi.PicInfo())

    def fetch(self, milliseconds: int) -> abi.FrameInfo | None:
        frame = abi.FrameInfo()
        arguments = self._number, frame, None, abi.Stream(), milliseconds
        if _call("hi_mpi_vdec_get_frame", *arguments, allowing=(abi.BUFFER_EMPTY,)):
            return None
        _call("hi_mpi_vdec_release_frame", self._number, frame)
        return frame

    def stop(self) -> None:
        _call("hi_mpi_vdec_stop_recv_stream", self._number)

    def is_drained(self) -> bool:
        status = abi.ChnStatus()
        _call("hi_mpi_vdec_query_status", self._number, status)
        return not (status.left_stream_bytes or status.left_decoded_frames)


@contextmanager
def opened(video: Format, buffers: object, picture: abi.PicInfo = DENSE_RGB) -> Iterator[Channel]:
    """The thread must have set its device. `buffers` holds whatever memory the channel is given.

    `picture` is the format of every output.
    """
    _initialise()
    number = _create(video)
    channel = Channel(number, video.matrix, picture)
    try:
        yield channel
    finally:
        with suppress(DvppError):  # it may have stopped already; if not, the next call says so
            channel.stop()
        try:
            _call("hi_mpi_vdec_destroy_chn", number)
        except DvppError:
            _never_freed.append(buffers)
            raise
