"""Decodes JPEG files to tensors, where that equals what torchvision's own decoder gives."""

from __future__ import annotations

from functools import cache
from time import perf_counter
from typing import Any, Callable

import torch

from .... import report
from ....native import core
from ....reasons import Cure, Reason
from ....records import Declined
from ....sources.jpeg import JpegSource
from ....sources.jpeg_header import DAMAGED, Jpeg
from .. import selfcheck
from .pictures import memory

_WHOLE = Reason("the whole image goes into a tensor", Cure.CONVERT_LAST)
StockDecoder = Callable[[torch.Tensor, int], Any]  # from a file and an `ImageReadMode`'s value

CHANNELS = {0: None, 1: 1, 3: 3}  # of the modes UNCHANGED, GRAY and RGB


def _decoded(jpeg: Jpeg, mode: int) -> torch.Tensor:
    (height, width), channels = jpeg.size, CHANNELS[mode] or jpeg.channels
    out = torch.empty((height, width, channels), dtype=torch.uint8, device="cpu")
    program = *JpegSource(jpeg, channels).read((0, 0, width, height), 1), ("store_interleaved", *memory(out))
    if not core.check_jpeg(jpeg.data) or core.run((program,))[0] != [[]]:
        raise Declined(DAMAGED)
    return out.permute(2, 0, 1)


@cache
def _agreeing_samplings(stock: StockDecoder, mode: int) -> frozenset[bytes]:
    """torchvision may be built on a libjpeg that upsamples chroma in another way."""

    def agrees(jpeg: Jpeg) -> bool:
        expected = stock(torch.frombuffer(bytearray(jpeg.data), dtype=torch.uint8), mode)
        actual = _decoded(jpeg, mode)
        return actual.stride() == expected.stride() and torch.equal(actual, expected)

    try:
        return frozenset(jpeg.frame[7::3] for jpeg in selfcheck.example_files() if agrees(jpeg))
    except (RuntimeError, Declined):  # one of the two was built without something
        return frozenset()


def decode(jpeg: Jpeg, mode: int, stock: StockDecoder) -> torch.Tensor:
    if jpeg.may_be_rgb or not jpeg.is_baseline or jpeg.frame[7::3] not in _agreeing_samplings(stock, mode):
        raise Declined("torchvision's decoder may give other pixels for this kind of JPEG")
    started = perf_counter()
    pixels = _decoded(jpeg, mode)
    report.note("decode", "host", started, _WHOLE)
    return pixels
