"""Reads the file of an image that Pillow has opened."""

from __future__ import annotations

import os
from time import perf_counter
from typing import IO, Any

from .. import report
from ..engines.host import engine, pillow_memory
from ..engines.host.opening import Request, opened
from ..records import Declined
from ..records.source import Source
from ..sources.pixels import depth_of
from ..sources.png import PngSource
from . import cached

ALTERED = "other code has changed how Pillow decodes it"
# Pillow reads a PNG piece by piece. Beyond this many bytes of pixels, holding the file or a copy would show.
_LARGEST_HELD = 32 << 20
_READ_AT_ONCE = 256 << 20  # a read sets aside all the memory that it is asked for
# By the `decoderconfig` that `draft` sets.
_SCALES: dict[Any, int] = {(): 1, **{(scale, 0): scale for scale in (1, 2, 4, 8)}}


def most_bytes(image: Any, metadata: int, scale: int = 1) -> int:
    """More may follow the picture, even a whole archive. Hardly any picture needs 5 bytes for each pixel."""
    block = image.decodermaxblock
    return ((metadata + 5 * image.width * image.height * scale**2) // block + 2) * block


def read(image: Any, count: int) -> bytes:
    try:
        image.fp.seek(0)
        parts = [image.fp.read(min(count, _READ_AT_ONCE))]
        while len(parts[-1]) == _READ_AT_ONCE and (count := count - _READ_AT_ONCE):
            parts.append(image.fp.read(min(count, _READ_AT_ONCE)))
        return b"".join(parts)
    except (AttributeError, OSError, ValueError):
        raise Declined("the file cannot be read") from None


def jpeg_source(image: Any) -> Source:
    """Leaves the file where Pillow's decoding would."""
    if image.mode == "YCbCr":
        raise Declined("a JPEG that is drafted to YCbCr")
    if image.mode not in ("RGB", "L"):
        raise Declined("a JPEG that is not 8-bit gray or three-channel")
    whole = "jpeg", (0, 0, *image.size), 0, (image.mode, "")
    if image.decoderconfig not in _SCALES or [tuple(tile) for tile in image.tile] != [whole]:
        raise Declined(ALTERED)
    metadata, scale = sum(len(content) for _, content in image.applist), _SCALES[image.decoderconfig]
    data = read(image, most_bytes(image, metadata, scale))
    name = image.filename or getattr(image.fp, "name", None)
    is_draft = scale > 1 or image.layers != len(image.mode)
    request = Request(
        "JPEG",
        image.mode,
        image.size,
        scale,
        is_progressive=bool(image.info.get("progressive")) and not is_draft,
        name=os.fsdecode(name) if name and isinstance(name, (str, bytes)) else "<file>",
    )
    source, end = opened(data, request, cached.current())
    position = end + -end % image.decodermaxblock
    if position < len(data):
        image.fp.seek(position)
    return source


def is_too_large_to_hold(image: Any) -> bool:
    size = image.width * image.height * depth_of(image.mode)
    return size > _LARGEST_HELD and not cached.current()


def large_png(file: PngSource, stream: IO[bytes], most: int) -> Any:
    """Pillow's C object, made in little more memory than its own. Sets `file.end`, or declines."""
    started = perf_counter()
    if reason := engine.why_not_decoded(file.format):
        raise Declined(reason)
    pixels = pillow_memory.moved_from(file.decode_in_place(stream, most), file.mode, file.size[::-1])
    report.note("decode", "host", started)
    return pixels
