"""The codec behind the simulated video decoder: see docs/simulated-device.md.

PyAV supplies the YUV planes, which NV12 holds as they are. RGB is plain arithmetic with the channel's
matrix, so it owes nothing to the conversion that results are compared with.

The decoder gives dense planar RGB, or NV12 with a row stride that is a multiple of 16. It queues 6 packets,
and reads none until the queue is full or the stream has ended. Frames come back newest first, and an output
is written only when its frame is fetched.

It refuses calls out of order, a 33rd channel, packets that are not Annex B, and memory that is misaligned,
too small or not on the current device. It records a violation for memory that torch may still be using or
that is freed early, a frame that is never released, a wait without a time limit, and a call after a fork.

`counters().launches` has the packets taken in "VdecSend", and the channels made in "VdecCreate". To fail it:

    inject("VdecSend", status=...)                   fails a call; also VdecInit, VdecCreate, VdecMatrix,
                                                     VdecStart, VdecGet, VdecRelease, VdecStop, VdecStatus,
                                                     VdecReset and VdecDestroy
    inject("VdecFrame", "device", nth, status=flag)  sets the nth frame's `frame_flag`
    inject("VdecStride", "device", status=stride)    reports padded rows
    inject("VdecStall", "device", nth)               delivers nothing from the nth frame on
"""

from ctypes import CDLL, CFUNCTYPE, c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p, string_at

import av
import numpy as np

from ._runtime import LIBRARIES

_CODECS = {96: "h264", 265: "hevc"}
_RED_AND_BLUE_WEIGHTS = (0.299, 0.114), (0.2126, 0.0722), (0.2627, 0.0593)  # BT.601, BT.709, BT.2020
_DEPTHS = {"yuv420p": 8, "yuvj420p": 8, "yuv420p10le": 10}
_FAILED = 1

_library = CDLL(str(LIBRARIES / "libacl_dvpp_mpi.so"))
_library.sim_vdec_decoded.argtypes = c_uint64, c_uint32, c_uint32, c_uint32, c_char_p
_decoders = {}


def open_channels() -> int:
    """On all devices."""
    return _library.sim_vdec_open_channels()


def _planes(frame) -> list[np.ndarray]:
    """On the scale of 8 bits."""
    depth = _DEPTHS[frame.format.name]
    dtype, scale = np.uint8 if depth == 8 else np.uint16, np.float32(2 ** (depth - 8))
    return [np.frombuffer(it, dtype).reshape(it.height, -1)[:, : it.width] / scale for it in frame.planes]


def _nv12(y, u, v) -> bytes:
    return y.astype(np.uint8).tobytes() + np.stack([u, v], -1).astype(np.uint8).tobytes()


def _planar_rgb(y, u, v, matrix: int) -> bytes:
    u, v = ((plane - 128).repeat(2, 0).repeat(2, 1) for plane in (u, v))
    if matrix % 2:
        y, u, v = (y - 16) * 255 / 219, u * 255 / 224, v * 255 / 224
    red_weight, blue_weight = _RED_AND_BLUE_WEIGHTS[matrix // 2]
    red, blue = y + 2 * (1 - red_weight) * v, y + 2 * (1 - blue_weight) * u
    green = (y - red_weight * red - blue_weight * blue) / (1 - red_weight - blue_weight)
    return np.stack([red, green, blue]).round().clip(0, 255).astype(np.uint8).tobytes()


@CFUNCTYPE(None, c_uint64, c_uint32, c_int, c_uint64, c_void_p, c_size_t)
def _decode(name, codec, matrix, ticket, data, size):
    if name not in _decoders:
        _decoders[name] = av.CodecContext.create(_CODECS[codec], "r")
        _decoders[name].thread_count = 1
    decoder, packet = _decoders[name], None
    if data:
        packet = av.Packet(size)
        packet.update(string_at(data, size))
        packet.pts = ticket
    else:
        del _decoders[name]
    try:
        frames = decoder.decode(packet)
    except av.FFmpegError:
        return _library.sim_vdec_decoded(ticket, _FAILED, 0, 0, b"")
    for frame in frames:
        if frame.is_corrupt or frame.format.name not in _DEPTHS:
            _library.sim_vdec_decoded(frame.pts, _FAILED, 0, 0, b"")
        else:
            planes = _planes(frame)
            pixels = _planar_rgb(*planes, matrix) + _nv12(*planes)
            _library.sim_vdec_decoded(frame.pts, 0, frame.width, frame.height, pixels)


_library.sim_vdec_set_codec(_decode)
