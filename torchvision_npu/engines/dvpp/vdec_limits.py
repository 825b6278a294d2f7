"""Which video streams DVPP takes."""

from __future__ import annotations

from typing import NamedTuple

from ... import settings
from .. import Declined

_PROFILES = {"h264": ("Baseline", "Constrained Baseline", "Main", "High"), "hevc": ("Main", "Main 10")}
_LEVEL_5_1 = {"h264": 51, "hevc": 153}
_TEN_BITS = "yuv420p10le"
# From H.273's matrix coefficients to CANN's full-range matrix. Players take 2, unspecified, as BT.601.
_MATRICES = {1: 2, 2: 0, 5: 0, 6: 0, 9: 4}


class Format(NamedTuple):
    """In FFmpeg's names."""

    codec: str
    profile: str | None
    level: int
    pixel_format: str | None
    width: int
    height: int
    colour_space: int
    is_full_range: bool
    is_interlaced: bool
    largest_packet: int

    @property
    def has_ten_bits(self) -> bool:
        return self.pixel_format == _TEN_BITS

    @property
    def matrix(self) -> int:
        return _MATRICES[self.colour_space] + (not self.is_full_range)


def require_decodable(video: Format) -> None:
    if video.codec not in _PROFILES:
        raise Declined("DVPP decodes only H.264 and H.265")
    if not (128 <= video.width <= 4096 and 128 <= video.height <= 4096):
        raise Declined("DVPP decodes video from 128x128 to 4096x4096")
    if video.pixel_format not in ("yuv420p", "yuvj420p", _TEN_BITS):
        raise Declined("DVPP decodes only 4:2:0 video of 8 or 10 bits")
    if video.profile not in _PROFILES[video.codec] or video.level > _LEVEL_5_1[video.codec]:
        raise Declined("the stream's profile or level is beyond DVPP's")
    if video.colour_space not in _MATRICES:
        raise Declined("DVPP lacks the stream's colour matrix")
    # PyAV interpolates the chroma of the first, and takes that of the second field by field.
    if (video.has_ten_bits or video.is_interlaced) and settings.precision() == "match":
        raise Declined("DVPP's error on 10-bit and interlaced video is not known")
