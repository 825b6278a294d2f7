"""Gives pixels to an opened file that only decoding can vouch for, so that a bad one fails in `load()`.

One that the cache holds, or that has decoded before, waits like a JPEG. Any other is decoded now.
"""

from __future__ import annotations

from time import perf_counter
from typing import IO, Any

from .. import report
from ..cache import HIT, MISS, Cache, CachedSource
from ..cache.format import Entry
from ..engines.host import engine, pillow_memory
from ..native import DEPTHS, core
from ..records import Declined
from ..records.source import Source
from ..sources.file import FAULTY, PIXEL_SIZES, FileSource
from ..sources.known_good import Mark
from ..sources.pixels import PixelSource
from ..sources.png import PngSource
from . import cached

ALTERED = "other code has changed how Pillow decodes it"
# Pillow reads a PNG piece by piece. Beyond this many bytes of pixels, holding the file or a copy would show.
_LARGEST_HELD = 32 << 20


def most_bytes(image: Any, metadata: int, scale: int = 1) -> int:
    """More may follow the picture, even a whole archive. Hardly any picture needs 5 bytes for each pixel."""
    block = image.decodermaxblock
    return ((metadata + 5 * image.width * image.height * scale**2) // block + 2) * block


def read(image: Any, count: int) -> bytes:
    try:
        image.fp.seek(0)
        return bytes(image.fp.read(count))
    except (AttributeError, OSError, ValueError):
        raise Declined("the file cannot be read") from None


def _decode_with_core(file: FileSource) -> core.Picture | None:
    started = perf_counter()
    if picture := file.with_core():
        report.note("decode", "host", started)
    else:
        file.why_pillow = FAULTY
    return picture


def _fill(file: FileSource, cache: Cache, entry: Entry) -> core.Picture:
    try:
        picture = (not file.why_pillow and _decode_with_core(file)) or file.picture_from_pillow()
    except Declined as declined:
        report.note(MISS, "host", reason=declined.reason)
        raise
    entry.end = file.end
    if cache.reserve(entry, lambda: picture):
        (outcome,), seconds = core.run(((("pixels", picture), cache.writing(entry)),))
        if isinstance(outcome, int):
            cache.abandon(entry, outcome)
        else:
            report.note_all([(MISS, "host", "", 1, seconds["write_entry"])])
    return picture


def vouched_for(file: FileSource) -> Source:
    """A source of its pixels that cannot fail. Sets `file.end`, or declines."""
    started, cache = perf_counter(), cached.current()
    if not 0 < min(file.size) <= max(file.size) <= core.LONGEST_SIDE:
        raise Declined("the image is empty or too long")
    file.why_pillow = file.why_pillow or engine.why_not_decoded(file.format)
    shape = *file.size, PIXEL_SIZES[file.mode]
    if cache and (entry := cache.entry(file.data, f"{file.method} {file.mode}", shape)):
        if entry.read_end():
            report.note(HIT, "host", started)
            file.end = entry.end
            return CachedSource(file, cache, entry)
        if cache.wants(entry):
            return PixelSource(_fill(file, cache, entry))
    if not file.why_pillow:
        if (mark := Mark(file.data)).is_set():
            return file
        if picture := _decode_with_core(file):
            mark.set()
            return PixelSource(picture)
    raise Declined(file.why_pillow)


def is_too_large_to_hold(image: Any) -> bool:
    size = image.width * image.height * DEPTHS[min(PIXEL_SIZES[image.mode], 3)]
    return size > _LARGEST_HELD and not cached.current()


def large_png(file: PngSource, stream: IO[bytes], most: int) -> Any:
    """Pillow's C object, made in little more memory than its own. Sets `file.end`, or declines."""
    started = perf_counter()
    if reason := engine.why_not_decoded(file.format):
        raise Declined(reason)
    pixels = pillow_memory.moved_from(file.decode_in_place(stream, most), file.mode, file.size[::-1])
    report.note("decode", "host", started)
    return pixels
