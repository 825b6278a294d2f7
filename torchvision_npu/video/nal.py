"""The NAL units of H.264 and H.265 packets, and what their first bytes say of the picture."""

from __future__ import annotations

import io
from collections.abc import Iterator
from typing import NamedTuple

_START_CODE = b"\0\0\1"
_SLICES = {"h264": range(1, 6), "hevc": range(32)}
_PARAMETER_SETS = {"h264": (7, 8), "hevc": (32, 33, 34)}
CODECS = tuple(_SLICES)
SEQUENCE_SET = {"h264": 7, "hevc": 33}
PICTURE_SET = {"h264": 8, "hevc": 34}
H264_IDR = 5
H264_DELIMITER = b"\x09\xf0"  # of access units


class Malformed(Exception):
    """A header ends early, or uses a feature that is not followed here."""


class Bits:
    def __init__(self, payload: bytes) -> None:
        payload = payload.replace(b"\0\0\3", b"\0\0")
        self._value, self._left = int.from_bytes(payload, "big"), 8 * len(payload)

    def fixed(self, count: int) -> int:
        self._left -= count
        if self._left < 0:
            raise Malformed
        return self._value >> self._left & (1 << count) - 1

    def golomb(self) -> int:
        zeros = 0
        while not self.fixed(1):
            zeros += 1
        return (1 << zeros) - 1 + self.fixed(zeros)

    def signed_golomb(self) -> int:
        code = self.golomb()
        return (code + 1) // 2 if code % 2 else -code // 2


class Unit(NamedTuple):
    kind: int
    data: bytes  # with its header


class Picture(NamedTuple):
    parameter_sets: list[Unit]  # those that the packet carries
    first_slice: Unit  # only its head
    is_intra: bool
    is_reference: bool  # for others of its own temporal layer
    layer: int


def in_annex_b(units: list[Unit]) -> bytes:
    return b"".join(b"\0" + _START_CODE + unit.data for unit in units)


def _in_record(codec: str, arrays: bytes) -> Iterator[bytes]:
    """The units in the arrays that end an `avcC` or `hvcC` record."""
    file = io.BytesIO(arrays)

    def number(size: int) -> int:
        return int.from_bytes(file.read(size), "big")

    for array in range(2 if codec == "h264" else number(1)):
        # H.264 keeps reserved bits above its first count, and H.265 a type before each.
        count = number(1) & (255 if array else 31) if codec == "h264" else number(3) & 0xFFFF
        for _ in range(count):
            yield file.read(number(2))


class Splitter:
    def __init__(self, codec: str, extradata: bytes | None) -> None:
        self._codec = codec
        self.length_size = 0  # for Annex B, which has start codes instead
        header = extradata or b""
        position = 4 if codec == "h264" else 21
        if len(header) > position + 1 and not header.startswith((_START_CODE, b"\0" + _START_CODE)):
            length_size = (header[position] & 3) + 1
            header = b"".join(_START_CODE + unit for unit in _in_record(codec, header[position + 1 :]))
        else:
            length_size = 0
        self.initial_sets = [unit for unit in self._units(header) if unit.kind in _PARAMETER_SETS[codec]]
        self.length_size = length_size

    def _bounds(self, data: bytes) -> Iterator[tuple[int, int]]:
        if self.length_size:
            end = 0
            while (start := end + self.length_size) < len(data):
                end = start + int.from_bytes(data[end:start], "big")
                yield start, end
        else:
            end = data.find(_START_CODE)
            while end >= 0:
                start = end + len(_START_CODE)
                end = data.find(_START_CODE, start)
                yield start, end if end >= 0 else len(data)

    def _units(self, data: bytes) -> Iterator[Unit]:
        for start, end in self._bounds(data):
            if end > len(data):
                raise Malformed
            if end - start >= 2:
                kind = data[start] & 31 if self._codec == "h264" else data[start] >> 1 & 63
                if kind in _SLICES[self._codec]:
                    yield Unit(kind, data[start : min(end, start + 64)])
                else:
                    yield Unit(kind, data[start:end].rstrip(b"\0"))

    def in_annex_b(self, packet: bytes) -> bytes:
        if not self.length_size:
            return packet
        return b"".join(b"\0" + _START_CODE + packet[start:end] for start, end in self._bounds(packet))

    def framed(self, unit: bytes) -> bytes:
        return (len(unit).to_bytes(self.length_size, "big") if self.length_size else _START_CODE) + unit

    def has_sequence_set(self, packet: bytes) -> bool:
        return any(unit.kind == SEQUENCE_SET[self._codec] for unit in self._units(packet))

    def picture(self, packet: bytes) -> Picture:
        sets = []
        for unit in self._units(packet):
            if unit.kind in _PARAMETER_SETS[self._codec]:
                sets.append(unit)
            elif unit.kind in _SLICES[self._codec]:
                return Picture(sets, unit, *(_h264_role if self._codec == "h264" else _h265_role)(unit))
        raise Malformed


def _h264_role(unit: Unit) -> tuple[bool, bool, int]:
    bits = Bits(unit.data[1:])
    bits.golomb()  # first_mb_in_slice
    return bits.golomb() % 5 in (2, 4), unit.data[0] & 0x60 != 0, 0


def _h265_role(unit: Unit) -> tuple[bool, bool, int]:
    return unit.kind >= 16, unit.kind >= 16 or unit.kind % 2 == 1, (unit.data[1] & 7) - 1
