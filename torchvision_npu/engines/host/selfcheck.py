"""Compares each kernel with the installed Pillow, once, and withdraws any that differs.

Pillow's arithmetic changes between releases, and with how it was compiled. A kernel that no longer
matches must cost speed, never fidelity.
"""

from __future__ import annotations

import io
import random
import struct
import zlib
from functools import cache

import numpy as np
from PIL import Image, features

from ... import report, settings
from ...native import MISSING, core
from ...records.steps import Crop, Step
from ...sources.file import FileSource
from ...sources.jpeg import JpegSource
from ...sources.jpeg_header import Jpeg, parse
from ...sources.pixels import PixelSource
from ...sources.png import PngSource
from ...sources.webp import WebpSource
from .kernels import KERNELS
from .run import picture_of

DECODE, DECODE_440, DECODE_PROGRESSIVE = "decode", "decode of 4:4:0", "decode of progressive JPEG"
_BOX = Crop(15, 20, 18, 19)


def _levels_between(picture: core.Picture | None, image: Image.Image) -> float:
    if not picture or picture.size != image.size:
        return float("inf")
    bands = len(image.mode)
    ours = np.frombuffer(picture.rgb_bytes() if bands % 2 else picture.tobytes(), np.uint8)
    ours = ours.reshape(-1, 4)[:, ::3].ravel() if bands == 2 else ours
    stock = np.frombuffer(image.tobytes(), np.uint8)
    return np.abs(ours.astype(int) - stock).max()


def _encoded(image: Image.Image, format: str = "JPEG", **options: int) -> bytes:
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def as_440(data: bytes) -> bytes:
    """Pillow cannot write 4:4:0, but a 4:2:2 file with its axes swapped is a valid one."""
    at = data.index(b"\xff\xc0") + 5
    height, width, between = data[at : at + 2], data[at + 2 : at + 4], data[at + 4 : at + 6]
    return data[:at] + width + height + between + b"\x12" + data[at + 7 :]


def _noise() -> Image.Image:
    levels = bytes(20 + value * 4 // 5 for value in random.Random(0).randbytes(48 * 40 * 3))
    return Image.frombytes("RGB", (48, 40), levels)


def _for_mode(step: Step, mode: str) -> Step:
    return step.replace(has_alpha=step.handles_alpha and mode not in ("RGB", "L"))


def _example(mode: str) -> tuple[Image.Image, PixelSource]:
    if mode in ("RGB", "L"):
        image = _noise().convert(mode)
    else:
        image = Image.frombytes(mode, (48, 40), random.Random(0).randbytes(48 * 40 * len(mode)))
    return image, PixelSource.of(image)


@cache
def example_files(progressive: bool = False) -> list[Jpeg]:
    """4:4:4, 4:2:2, 4:2:0, gray and, unless progressive, 4:4:0."""
    with settings.using("PIL"):
        image = _noise()
        files = [
            *(_encoded(image, subsampling=subsampling, progressive=progressive) for subsampling in (0, 1, 2)),
            _encoded(image.convert("L"), subsampling=0, progressive=progressive),
        ]
    return [parse(data, "") for data in files + ([] if progressive else [as_440(files[1])])]


def _decodes_alike(jpeg: Jpeg) -> bool:
    source = JpegSource(jpeg, jpeg.channels)
    return not _levels_between(picture_of(source, _BOX), source.with_pillow().crop((19, 18, 39, 33)))


@cache
def withdrawn() -> frozenset[str]:
    """The operations that Pillow must do."""
    if MISSING:
        return frozenset()
    # Under 'npu' we would be compared with ourselves.
    with settings.using("PIL"), report.muted():
        example = cache(_example)
        differing = {
            step.operation
            for kernel in KERNELS.values()
            for step in kernel.examples
            for image, source in map(example, kernel.modes(step))
            if _levels_between(
                picture_of(source, _for_mode(step, image.mode)), kernel.with_pillow(image, step)
            )
        }
        *files, file_440 = example_files()
        if not all(map(_decodes_alike, files)):
            differing.add(DECODE)
        if not _decodes_alike(file_440):  # libjpeg-turbo changed its rounding in 2.0.3
            differing.add(DECODE_440)
        if not _decodes_alike(parse(_encoded(_noise(), progressive=True), "")):
            differing.add(DECODE_PROGRESSIVE)
    return frozenset(differing)


@cache
def drafts_alike(has_440_chroma: bool) -> bool:
    """Apart from the rest, so that only those who draft wait for it."""
    files = [file for file in example_files() if file.has_440_chroma == has_440_chroma]
    kinds = (3, 2), (3, 4), (3, 8), (1, 1), (1, 2)  # channels and scale
    with settings.using("PIL"):
        return not any(
            _levels_between(picture_of(draft, Crop(4, 3, 1, 2)), draft.with_pillow().crop((2, 1, 5, 5)))
            for draft in (JpegSource(file, *kind) for file in files for kind in kinds)
        )


def decodes_alike(jpeg: Jpeg) -> bool:
    differing = withdrawn()
    if jpeg.is_progressive and DECODE_PROGRESSIVE in differing:
        return False
    return DECODE not in differing and not (DECODE_440 in differing and jpeg.has_440_chroma)


def _png(mode: str, color_type: int, height: int) -> PngSource:
    """With every filter, which Pillow's encoder cannot be made to use."""

    def chunk(named: bytes) -> bytes:
        return struct.pack(">I", len(named) - 4) + named + struct.pack(">I", zlib.crc32(named))

    noise = random.Random(0)
    rows = [bytes([(4, 3, 1, 2, 4, 0, 2)[y % 7]]) + noise.randbytes(48 * len(mode)) for y in range(42)]
    stream = zlib.compress(b"".join(rows) * (height // 42), 1)
    chunks = b"IHDR" + struct.pack(">IIBB3x", 48, height, 8, color_type), b"IDAT" + stream, b"IEND"
    return PngSource(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks)), mode, (48, height), 41, mode)


def examples_of(format: str) -> list[FileSource]:
    if format == "PNG":  # the last is tall enough for a region to stop the inflating early
        return [_png("L", 0, 42), _png("LA", 4, 42), _png("RGB", 2, 42), _png("RGBA", 6, 840)]
    image = _noise()
    image.putalpha(image.getchannel("G"))
    files = [_encoded(image, "WEBP", lossless=each, method=0) for each in (0, 1) if features.check("webp")]
    return [WebpSource(data, "RGBA", image.size) for data in files]


def _file_decodes_alike(file: FileSource) -> bool:
    expected = file.from_pillow()
    pairs = (file.with_core(), expected.picture), (picture_of(file, _BOX), picture_of(expected, _BOX))
    return all(ours and stock and ours.tobytes() == stock.tobytes() for ours, stock in pairs)


@cache
def decodes_format_alike(format: str) -> bool:
    """Apart from the rest, so that only those who load such files wait for it."""
    with settings.using("PIL"), report.muted():
        return all(map(_file_decodes_alike, examples_of(format)))
