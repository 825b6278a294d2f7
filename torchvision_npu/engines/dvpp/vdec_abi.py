"""The structs, constants and C signatures of CANN's video decoder, `hi_mpi_vdec`."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, Structure, c_int16, c_int32, c_uint32, c_uint64, c_void_p
from functools import cache
from typing import Any

CODECS = {"h264": 96, "hevc": 265}
FRAME_MODE = 1
NV12, PLANAR_RGB = 1, 69
DECODER_MODULE = 5

# Statuses have the top bit set, so the functions are declared unsigned.
BAD_CHANNEL_ID = 0xA0058002
EXISTS = 0xA0058004
UNSUPPORTED = 0xA0058008
NOT_PERMITTED = 0xA0058009
NO_MEMORY = 0xA005800C
BUFFER_EMPTY = 0xA005800E
BUFFER_FULL = 0xA005800F
BUSY = 0xA0058012
STATUSES = {
    BAD_CHANNEL_ID: "a bad channel id",
    0xA0058003: "an illegal parameter",
    EXISTS: "the channel exists",
    0xA0058005: "no such channel",
    0xA0058006: "a null pointer",
    UNSUPPORTED: "unsupported",
    NOT_PERMITTED: "not permitted",
    NO_MEMORY: "no memory",
    0xA0058010: "not initialised",
    0xA0058011: "a bad address",
    BUSY: "busy",
}


def _of(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class PicBufAttr(Structure):
    _fields_ = _of(c_uint32, "width height align bit_width pixel_format compress_mode")


class ChnAttr(Structure):
    _fields_ = (
        *_of(c_uint32, "type mode pic_width pic_height stream_buf_size frame_buf_size frame_buf_cnt"),
        *_of(c_uint32, "ref_frame_num temporal_mvp_en tmv_buf_size"),
    )


class Stream(Structure):
    _fields_ = (
        *_of(c_uint32, "end_of_frame end_of_stream need_display"),  # hi_bool is an enum
        *_of(c_uint64, "pts private_data"),
        ("len", c_uint32),
        ("addr", c_void_p),
    )


class PicInfo(Structure):
    _fields_ = (
        *_of(c_uint32, "width height width_stride height_stride pixel_format"),
        ("vir_addr", c_uint64),
        ("buffer_size", c_uint32),
        *_of(c_int16, "offset_top offset_bottom offset_left offset_right"),
    )


class FrameInfo(Structure):
    _fields_ = (
        *_of(
            c_uint32, "width height field pixel_format video_format compress_mode dynamic_range color_gamut"
        ),
        *_of(c_uint32 * 3, "header_stride width_stride height_stride"),
        *_of(c_uint64 * 3, "header_phys_addr phys_addr"),
        *_of(c_void_p * 3, "header_virt_addr virt_addr"),
        ("time_ref", c_uint32),
        ("pts", c_uint64),
        ("user_data", c_uint64 * 2),
        ("frame_flag", c_uint32),
        ("supplement", c_uint64 * 14),
        *_of(c_uint32, "pool_id mod_id"),
    )


class ChnStatus(Structure):
    _fields_ = (
        *_of(c_uint32, "type left_stream_bytes left_stream_frames left_decoded_frames is_started"),
        *_of(c_uint32, "recv_stream_frames dec_stream_frames"),
        ("dec_err", c_int32 * 9),
        *_of(c_uint32, "width height"),
        ("latest_frame_pts", c_uint64),
    )


_CHANNEL = _MILLISECONDS = c_int32
_PARAMETERS: dict[str, tuple[Any, ...]] = {
    "hi_mpi_sys_init": (),
    "hi_mpi_sys_exit": (),
    "hi_mpi_sys_set_chn_csc_matrix": (c_uint32, _CHANNEL, c_uint32, c_void_p),
    "hi_vdec_get_pic_buf_size": (c_uint32, POINTER(PicBufAttr)),
    "hi_vdec_get_tmv_buf_size": (c_uint32, c_uint32, c_uint32),
    "hi_mpi_vdec_create_chn": (_CHANNEL, POINTER(ChnAttr)),
    "hi_mpi_vdec_start_recv_stream": (_CHANNEL,),
    "hi_mpi_vdec_send_stream": (_CHANNEL, POINTER(Stream), POINTER(PicInfo), _MILLISECONDS),
    "hi_mpi_vdec_get_frame": (_CHANNEL, POINTER(FrameInfo), c_void_p, POINTER(Stream), _MILLISECONDS),
    "hi_mpi_vdec_release_frame": (_CHANNEL, POINTER(FrameInfo)),
    "hi_mpi_vdec_query_status": (_CHANNEL, POINTER(ChnStatus)),
    "hi_mpi_vdec_stop_recv_stream": (_CHANNEL,),
    "hi_mpi_vdec_reset_chn": (_CHANNEL,),
    "hi_mpi_vdec_destroy_chn": (_CHANNEL,),
}


@cache
def library() -> ctypes.CDLL:
    """Raises OSError or AttributeError if the library or a function is missing."""
    loaded = ctypes.CDLL("libacl_dvpp_mpi.so")
    for name, parameters in _PARAMETERS.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = c_uint32, parameters
    return loaded
