"""What the sequence parameter set of an H.264 or H.265 stream says."""

from __future__ import annotations

from typing import NamedTuple

from .nal import Bits, Malformed, Unit

_H264_PROFILES_WITH_CHROMA_FORMAT = (44, 83, 86, 100, 110, 118, 122, 128, 134, 135, 138, 139, 244)


class Sequence(NamedTuple):
    number: int
    level: int
    may_have_fields: bool
    count_bits: int  # of a slice's picture order count; 0 where pictures are shown in the order of decoding
    plane_bits: int
    frame_number_bits: int = 0
    has_plain_counts: bool = True  # false if they follow from a table


def parse(codec: str, unit: Unit) -> Sequence:
    return _h264_sequence(Bits(unit.data[1:])) if codec == "h264" else _h265_sequence(Bits(unit.data[2:]))


def _width(bits: Bits) -> int:
    width = bits.golomb() + 4
    if width > 16:
        raise Malformed
    return width


def _skip_scaling_list(bits: Bits, size: int) -> None:
    scale = 8
    for _ in range(size):
        scale = (scale + bits.signed_golomb()) % 256
        if not scale:
            return


def _h264_sequence(bits: Bits) -> Sequence:
    profile = bits.fixed(8)
    bits.fixed(8)  # constraints
    level, number, plane_bits = bits.fixed(8), bits.golomb(), 0
    if profile in _H264_PROFILES_WITH_CHROMA_FORMAT:
        is_444 = bits.golomb() == 3
        plane_bits = 2 * bits.fixed(is_444)
        bits.golomb()  # luma depth
        bits.golomb()  # chroma depth
        bits.fixed(1)  # qpprime_y_zero_transform_bypass_flag
        if bits.fixed(1):
            for index in range(12 if is_444 else 8):
                if bits.fixed(1):
                    _skip_scaling_list(bits, 16 if index < 6 else 64)
    frame_number_bits, count_type = _width(bits), bits.golomb()
    if count_type == 1:
        bits.fixed(1)  # delta_pic_order_always_zero_flag
        bits.golomb()  # offset_for_non_ref_pic
        bits.golomb()  # offset_for_top_to_bottom_field
        for _ in range(bits.golomb()):
            bits.golomb()  # offset_for_ref_frame
    count_bits = _width(bits) if count_type == 0 else 0
    bits.golomb()  # max_num_ref_frames
    bits.fixed(1)  # gaps_in_frame_num_value_allowed_flag
    bits.golomb()  # width
    bits.golomb()  # height
    return Sequence(
        number, level, not bits.fixed(1), count_bits, plane_bits, frame_number_bits, count_type != 1
    )


def _h265_sequence(bits: Bits) -> Sequence:
    bits.fixed(4)  # sps_video_parameter_set_id
    sub_layers = bits.fixed(3)
    bits.fixed(1 + 40 + 1)  # nesting flag, profile, general_progressive_source_flag
    is_interlaced = bool(bits.fixed(1))
    bits.fixed(46)  # constraints
    level = bits.fixed(8)
    described = sum(88 * bits.fixed(1) + 8 * bits.fixed(1) for _ in range(sub_layers))
    bits.fixed(described + (2 * (8 - sub_layers) if sub_layers else 0))
    number = bits.golomb()
    plane_bits = 2 * bits.fixed(bits.golomb() == 3)
    bits.golomb()  # width
    bits.golomb()  # height
    for _ in range(4 * bits.fixed(1) + 2):  # conformance window, then bit depths
        bits.golomb()
    return Sequence(number, level, is_interlaced, _width(bits), plane_bits)
