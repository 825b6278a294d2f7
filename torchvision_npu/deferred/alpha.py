"""Deferred pixels with alpha, which is in the fourth byte of their source's."""

from __future__ import annotations

from typing import Any

from ..engines.host import engine
from ..records.source import Source
from .image import of_source
from .pixels import LatePixels


class AlphaPixels(LatePixels):
    """In mode "RGBA" or "LA". Converted to RGB, as datasets do, they take steps like any others."""

    def __init__(self, source: Source, mode: str) -> None:
        super().__init__(mode, source.size[::-1])
        self._source: Source | None = source

    def _compute(self) -> Any:
        source = self._source
        if source is None:
            return self.computed  # by another thread, just now
        pixels = vars(self).setdefault("computed", engine.pillow_core_with_alpha(source, self.mode))
        self._source = None
        return pixels

    def copy(self) -> Any:
        source = self._source
        return AlphaPixels(source, self.mode) if source and self.computed is None else self.compute().copy()

    def convert(self, mode: str, *dither: Any) -> Any:
        if mode == "RGB" and (source := self._source) and self.computed is None:
            return of_source(source)
        return self.compute().convert(mode, *dither)
