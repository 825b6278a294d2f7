"""The order of display, from picture order counts, for H.264 and H.265 streams without timestamps.

DVPP does not promise to return frames in that order, and skipping frames needs it before decoding.
"""

from __future__ import annotations

from typing import NamedTuple

from . import nal
from .nal import Bits, Malformed, Picture, Unit
from .sequence import Sequence, parse

_DEEPEST_REORDERING = 16


class _PictureSet(NamedTuple):
    sequence: int
    has_output_flag: bool = False
    extra_bits: int = 0


class Order:
    """Takes pictures in the order of decoding."""

    def __init__(self, codec: str, initial_sets: list[Unit]) -> None:
        self._codec = codec
        self._sequences: dict[int, Sequence] = {}
        self._picture_sets: dict[int, _PictureSet] = {}
        self._keys: list[tuple[int, int]] = []
        self._period = self._anchor = 0
        self._learn(initial_sets)

    def add(self, picture: Picture) -> None:
        self._learn(picture.parameter_sets)
        try:
            count = self._h264_count(picture) if self._codec == "h264" else self._h265_count(picture)
        except KeyError:
            raise Malformed from None
        self._keys.append((self._period, count))

    def ranks(self) -> list[int]:
        """Each picture's position on display."""
        rank_of = {key: rank for rank, key in enumerate(sorted(self._keys))}
        ranks = [rank_of[key] for key in self._keys]
        # Either is the trace of a count that was reset deep in a slice header.
        repeats = len(rank_of) < len(ranks)
        if repeats or any(position - rank > _DEEPEST_REORDERING for position, rank in enumerate(ranks)):
            raise Malformed
        return ranks

    def _learn(self, sets: list[Unit]) -> None:
        is_h264 = self._codec == "h264"
        for unit in sets:
            if unit.kind == nal.SEQUENCE_SET[self._codec]:
                sequence = parse(self._codec, unit)
                if not sequence.has_plain_counts:
                    raise Malformed
                self._sequences[sequence.number] = sequence
            elif unit.kind == nal.PICTURE_SET[self._codec]:
                bits = Bits(unit.data[1 if is_h264 else 2 :])
                number, picture_set = bits.golomb(), _PictureSet(bits.golomb())
                if not is_h264:
                    bits.fixed(1)  # dependent_slice_segments_enabled_flag
                    picture_set = _PictureSet(picture_set.sequence, bool(bits.fixed(1)), bits.fixed(3))
                self._picture_sets[number] = picture_set

    def _restart(self, count: int) -> int:
        self._period += 1
        self._anchor = count
        return count

    def _unwrap(self, low: int, width: int, is_anchor: bool) -> int:
        """The count with these low bits that is nearest to the last anchor's."""
        cycle = 1 << width
        step = (low - self._anchor) % cycle
        count = self._anchor + (step - cycle if step > cycle // 2 else step)
        if is_anchor:
            self._anchor = count
        return count

    def _h264_count(self, picture: Picture) -> int:
        bits = Bits(picture.first_slice.data[1:])
        bits.golomb()  # first_mb_in_slice
        bits.golomb()  # slice_type
        sequence = self._sequences[self._picture_sets[bits.golomb()].sequence]
        bits.fixed(sequence.plane_bits + sequence.frame_number_bits)
        if sequence.may_have_fields and bits.fixed(1):
            raise Malformed  # half a frame
        if not sequence.count_bits:
            return self._restart(0)
        if picture.first_slice.kind == nal.H264_IDR:
            bits.golomb()  # idr_pic_id
            return self._restart(bits.fixed(sequence.count_bits))
        return self._unwrap(bits.fixed(sequence.count_bits), sequence.count_bits, picture.is_reference)

    def _h265_count(self, picture: Picture) -> int:
        kind = picture.first_slice.kind
        bits = Bits(picture.first_slice.data[2:])
        if not bits.fixed(1):  # first_slice_segment_in_pic_flag
            raise Malformed
        bits.fixed(picture.is_intra)  # no_output_of_prior_pics_flag
        picture_set = self._picture_sets[bits.golomb()]
        sequence = self._sequences[picture_set.sequence]
        bits.fixed(picture_set.extra_bits)
        bits.golomb()  # slice_type
        if picture_set.has_output_flag and not bits.fixed(1):
            raise Malformed
        bits.fixed(sequence.plane_bits)
        if kind in (19, 20):  # IDR
            return self._restart(0)
        low = bits.fixed(sequence.count_bits)
        if kind in (16, 17, 18):  # BLA
            return self._restart(low)
        is_leading = 6 <= kind <= 9
        is_anchor = picture.layer == 0 and picture.is_reference and not is_leading
        return self._unwrap(low, sequence.count_bits, is_anchor)
