"""Turns a file's bytes into a source, for Pillow, our loader, `torchvision.io` and TorchCodec alike.

A source cannot fail, since an error has to come from the call that raises it on stock. A JPEG's structure is
checked without decoding it. Any other file is decoded now, unless it is cached or has decoded before.
"""

from __future__ import annotations

from time import perf_counter
from typing import Any, NamedTuple

from ... import report
from ...cache import HIT, MISS, Cache, CachedSource, Entry
from ...native import core
from ...reasons import Cure, Reason
from ...records import Declined
from ...records.source import Source
from ...sources import jpeg_header
from ...sources.file import FAULTY, PIXEL_SIZES, FileSource
from ...sources.jpeg import JpegSource
from ...sources.known_good import Mark
from ...sources.odd_jpeg import OddJpegSource
from ...sources.pixels import PixelSource, require_sides
from ...sources.png import PngSource
from ...sources.webp import WebpSource
from . import engine, selfcheck
from .run import fill_entry


class Request(NamedTuple):
    """What the caller wants of a file, and what it has read in the header already."""

    format: str = "JPEG"  # Pillow's name for it
    mode: str | None = None  # a JPEG may be left in its own
    size: tuple[int, int] | None = None  # width and height, which only a JPEG can do without
    scale: int = 1  # of a JPEG's draft
    is_progressive: bool = False  # then the cache can hold Pillow's pixels for one that the core declines
    decoder_arguments: tuple[Any, ...] = ()  # Pillow's, for a PNG
    most_pixels: int | None = None
    name: str = "<bytes>"  # for messages


class Opened(NamedTuple):
    source: Source
    end: int  # where the pixels end in the file


def opened(data: bytes, request: Request, cache: Cache | None = None) -> Opened:
    """Declines a file that might fail later, or that another decoder would give other pixels for."""
    format, mode, size = request.format, request.mode or "", request.size or (0, 0)
    if format == "JPEG":
        try:
            return _opened_jpeg(data, request, cache)
        except Declined as declined:
            if not request.is_progressive:
                raise
            file: FileSource = OddJpegSource(data, mode, size, Reason(declined.reason, Cure.CACHE))
    elif format == "PNG":
        file = PngSource(data, mode, size, *request.decoder_arguments)
    else:
        file = WebpSource(data, mode, size)
    return Opened(_known_to_decode(file, cache), file.end)


def _opened_jpeg(data: bytes, request: Request, cache: Cache | None) -> Opened:
    jpeg = jpeg_header.parse(data, request.name)
    if request.most_pixels is not None and jpeg.size[0] * jpeg.size[1] > request.most_pixels:
        raise Declined("more pixels than Image.MAX_IMAGE_PIXELS")  # Pillow warns or refuses
    if jpeg.is_progressive and cache and not request.size:
        raise Declined("its entry is found by what Pillow's `load` reads")
    if not selfcheck.decodes_alike(jpeg):
        raise Declined(engine.DIFFERS)
    if not (end := core.check_jpeg(data) if engine.has_core else jpeg.find_end()):
        raise Declined("the JPEG is damaged, cut short or laid out unusually")
    source = JpegSource(jpeg.cut_at(end), len(request.mode) if request.mode else jpeg.channels, request.scale)
    if request.size and (source.size != request.size[::-1] or source.channels > jpeg.channels):
        raise Declined("the file has changed since it was opened")
    if not source.jpeg:  # a draft
        if not selfcheck.drafts_alike(jpeg.has_440_chroma):
            raise Declined(engine.DIFFERS)
    elif cache and not jpeg.is_progressive:
        return Opened(CachedSource(source, cache), end)
    # A progressive file shares its entry with Pillow's decoding of it, whose key covers all that was read.
    elif cache and (entry := cache.entry(data, f"jpeg {request.mode}", (*jpeg.size, jpeg.channels))):
        entry.end = end
        return Opened(CachedSource(source, cache, entry), end)
    return Opened(source, end)


def _decoded_by_core(file: FileSource) -> PixelSource | None:
    started = perf_counter()
    if not file.why_pillow and (picture := file.with_core()):
        report.note("decode", "host", started)
        return PixelSource(picture)
    file.why_pillow = file.why_pillow or FAULTY
    return None


def _decoded_into_entry(file: FileSource, cache: Cache, entry: Entry) -> PixelSource:
    try:
        source = _decoded_by_core(file) or file.from_pillow()
    except Declined as declined:
        report.note(MISS, "host", reason=declined.reason)
        raise
    entry.end = file.end
    if cache.reserve(entry, source):
        fill_entry(cache, entry, source)
    return source


def _known_to_decode(file: FileSource, cache: Cache | None) -> Source:
    started = perf_counter()
    require_sides(file.size)
    file.why_pillow = file.why_pillow or engine.why_not_decoded(file.format)
    shape = *file.size, PIXEL_SIZES[file.mode]
    if cache and (entry := cache.entry(file.data, f"{file.method} {file.mode}", shape)):
        if entry.read_end():
            report.note(HIT, "host", started)
            file.end = entry.end
            return CachedSource(file, cache, entry)
        if cache.wants(entry):
            return _decoded_into_entry(file, cache, entry)
    if not file.why_pillow:
        if (mark := Mark(file.data)).is_set():
            return file
        if source := _decoded_by_core(file):
            mark.set()
            return source
    raise Declined(file.why_pillow)
