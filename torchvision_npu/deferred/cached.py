"""The cache, if the user has asked for one."""

from __future__ import annotations

import functools
import os

from .. import settings
from ..cache import Cache
from ..engines.host import engine
from ..engines.host.run import picture_of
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
    if not (parent and engine.has_core):
        return None
    return Cache(parent, settings.cache_bound(), fetch.warn, picture_of)
