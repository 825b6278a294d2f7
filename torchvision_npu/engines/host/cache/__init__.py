"""The opt-in cache of decoded pixels. docs/cache.md describes its use and its format."""
