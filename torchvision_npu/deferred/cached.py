"""The cache, if the user has asked for one, and JPEG files that are read through it."""

from __future__ import annotations

import functools
import os

from .. import settings
from ..cache import Cache, CachedSource
from ..engines.host import engine
from ..records.source import Source
from ..sources.jpeg import JpegSource
from ..sources.jpeg_header import Jpeg
from . import fetch


def current() -> Cache | None:
    """The environment is read once for each batch."""
    batch = fetch.current()
    if batch.is_idle or batch.cache is ...:
        parent = os.environ.get(settings.CACHE)
        batch.cache = _cache(parent, os.environ.get(settings.CACHE_GB)) if parent else None
    return batch.cache


@functools.cache
def _cache(*variables: str | None) -> Cache | None:
    """Without the core there is none, and the user has been told what that costs."""
    parent = settings.cache_folder()
    return Cache(parent, settings.cache_bound(), fetch.warn) if parent and engine.has_core else None


def jpeg_source(file: Jpeg, channels: int = 3) -> Source:
    cache = current()
    return (
        CachedSource(JpegSource(file, file.channels), cache, None, channels)
        if cache
        else JpegSource(file, channels)
    )


def progressive_source(file: Jpeg, data: bytes, mode: str) -> Source:
    """It shares its entry with Pillow's decoding of it, whose key covers all of `data` that was read."""
    cache, source = current(), JpegSource(file, file.channels)
    if not (cache and (entry := cache.entry(data, f"jpeg {mode}", (*file.size, file.channels)))):
        return source
    entry.end = len(file.data)
    return CachedSource(source, cache, entry)
