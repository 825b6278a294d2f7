"""The opt-in cache of decoded pixels. docs/cache.md describes its use, and docs/cache-format.md its files."""

from .format import Entry
from .store import HIT, MISS, Cache
from .writer import Writer

__all__ = ["HIT", "MISS", "Cache", "Entry", "Writer"]
