"""Decodes files to tensors, where that equals what torchvision's or TorchCodec's own decoder gives."""

from __future__ import annotations

import re
import struct
import zlib
from collections.abc import Iterator
from functools import cache
from time import perf_counter
from typing import Any, Callable, NamedTuple

import torch

from .... import report
from ....native import core
from ....reasons import Cure, Reason
from ....records import Declined
from ....records.destination import Destination
from ....records.program import Program
from ....records.steps import GrayToRgb
from ....sources import jpeg_header
from ....sources.file import FAULTY, missing
from .. import selfcheck
from ..opening import Request, opened
from ..run import run_alone

StockDecoder = Callable[[torch.Tensor, int], Any]  # from a file and an `ImageReadMode`'s value

_WHOLE = Reason("the whole image goes into a tensor", Cure.CONVERT_LAST)
_OTHER_FORMAT = Reason("neither a JPEG nor a PNG", Cure.PILLOW_AND_CACHE)
_UNCOVERED_PNG = Reason("a PNG of a kind that libpng may read otherwise", Cure.PILLOW_AND_CACHE)
_TURNED = "the EXIF orientation is to be applied"
_EXIF_AS_TEXT = b"Raw profile type"  # as ImageMagick stores it
_UNCHANGED = 0
_CHANNELS = {1: 1, 3: 3, 4: 4}  # of the modes GRAY, RGB and RGB_ALPHA
# By a PNG's colour type: its mode, and the numbers of channels that need no arithmetic.
_PNG_MODES = {0: ("L", (1, 3)), 2: ("RGB", (3,)), 4: ("LA", (3, 4)), 6: ("RGBA", (3, 4))}
_ANCILLARY = re.compile(b"[a-z][A-Za-z][A-Z][A-Za-z]")  # a chunk that libpng may skip
_PLAIN_ZLIB = 0x78  # libpng, unlike libdeflate, holds a stream to a smaller window that it declares


class _Plan(NamedTuple):
    kind: tuple[Any, ...]  # all that may make two decoders differ
    request: Request
    channels: int


def _plan_jpeg(data: bytes, mode: int, turns: bool) -> _Plan:
    jpeg = jpeg_header.parse(data, "<bytes>")
    channels = jpeg.channels if mode == _UNCHANGED else _CHANNELS.get(mode)
    if channels not in (1, 3):
        raise Declined("a mode with alpha")
    if turns and jpeg.may_be_turned:
        raise Declined(_TURNED)
    kind = jpeg.is_baseline, jpeg.is_progressive, jpeg.may_be_rgb, jpeg.frame[7::3]
    return _Plan(kind, Request("JPEG", "L" if channels == 1 else "RGB"), channels)


def _chunk_names(data: bytes, start: int, stop: int) -> Iterator[bytes]:
    while start < stop:
        end = start + 8 + int.from_bytes(data[start : start + 4], "big")
        if data[end : end + 4] != struct.pack(">I", zlib.crc32(data[start + 4 : end])):
            raise Declined(FAULTY)
        yield data[start + 4 : start + 8]
        start = end + 4


def _plan_png(data: bytes, mode: int, turns: bool) -> _Plan:
    if not core.LIBDEFLATE:
        raise Declined(missing("libdeflate"))
    start, end = core.find_png_stream(data)
    if not start or data[25] not in _PNG_MODES or data[start] != _PLAIN_ZLIB:
        raise Declined(_UNCOVERED_PNG)
    _, *others = *_chunk_names(data, 8, start - 8), *_chunk_names(data, end + 4, len(data))
    if others[-1:] != [b"IEND"]:
        raise Declined(FAULTY)
    if turns and (b"eXIf" in others or _EXIF_AS_TEXT in data[:start] or _EXIF_AS_TEXT in data[end:]):
        raise Declined(_TURNED)
    own, offered = _PNG_MODES[data[25]]
    channels, size = (
        len(own) if mode == _UNCHANGED else _CHANNELS.get(mode, 0),
        struct.unpack(">II", data[16:24]),
    )
    is_plain = all(_ANCILLARY.fullmatch(name) and name != b"tRNS" for name in others[:-1])
    if not is_plain or channels not in offered or max(size) > 1_000_000:  # libpng's limit
        raise Declined(_UNCOVERED_PNG)
    return _Plan((own,), Request("PNG", own, size, decoder_arguments=(start, own)), channels)


def _jpeg_examples() -> list[bytes]:
    return [jpeg.data for jpeg in (*selfcheck.example_files(), *selfcheck.example_files(progressive=True))]


_FORMATS = {
    jpeg_header.SIGNATURE: (_plan_jpeg, _jpeg_examples),
    b"\x89PN": (_plan_png, lambda: [file.data for file in selfcheck.examples_of("PNG")]),
}


def _decoded(data: bytes, plan: _Plan) -> torch.Tensor:
    """A damaged file is declined, since the library's guess at its pixels may not be Pillow's."""
    started, source = perf_counter(), opened(data, plan.request).source
    out = torch.empty((*source.size, plan.channels), dtype=torch.uint8, device="cpu").permute(2, 0, 1)
    run_alone(
        Program(source, (GrayToRgb(),) if source.channels == 1 < plan.channels else ()), Destination.of(out)
    )
    if source.is_file:  # or opening has decoded it, and noted that
        report.note("decode", "host", started, _WHOLE)
    return out


@cache
def _agreeing_kinds(stock: StockDecoder, signature: bytes, mode: int) -> frozenset[tuple[Any, ...]]:
    """Stock may be built on a libjpeg that upsamples chroma in another way, or not take the format."""
    plan_of, examples = _FORMATS[signature]
    kinds = set()
    for data in examples():
        try:
            with report.muted():
                actual = _decoded(data, plan := plan_of(data, mode, False))
            expected = stock(torch.frombuffer(bytearray(data), dtype=torch.uint8), mode)
        except (RuntimeError, Declined):
            continue
        if (actual.dtype, actual.stride()) == (expected.dtype, expected.stride()) and actual.equal(expected):
            kinds.add(plan.kind)
    return frozenset(kinds)


def require_format(signature: bytes) -> None:
    if signature not in _FORMATS:
        raise Declined(_OTHER_FORMAT)


def decode(data: bytes, mode: int, turns: bool, stock: StockDecoder) -> torch.Tensor:
    """`turns` is whether stock would apply the file's orientation."""
    plan = _FORMATS[data[:3]][0](data, mode, turns)
    if plan.kind not in _agreeing_kinds(stock, data[:3], mode):
        raise Declined("the library's own decoder may give other pixels for this kind of file")
    return _decoded(data, plan)
