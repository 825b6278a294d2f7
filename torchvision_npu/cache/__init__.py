"""The opt-in cache of decoded pixels. docs/cache.md describes its use, and docs/cache-format.md its files."""

from .format import Entry
from .source import CachedSource
from .store import HIT, MISS, Cache

__all__ = ["HIT", "MISS", "Cache", "CachedSource", "Entry"]
