"""Deferred pixels: what a PIL image holds in place of Pillow's C object until they are needed.

Pillow's methods check their arguments in Python and end in a call on that object, such as
`self._new(self.im.crop(box))`. These answer such calls by recording steps, so the checks, errors, warnings
and `info` are Pillow's own. Any other call computes the pixels and goes to the real object.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Iterable
from contextlib import suppress
from functools import partialmethod
from typing import Any, Callable

import torch
from PIL import Image

from .. import report
from ..engines.host import engine
from ..reasons import Cure, Reason
from ..records import Declined, steps
from ..records.record import Record
from ..records.steps import Steps
from . import policy, translation
from .translation import CONVERSIONS, GRAY, GRAY_AS_RGB

HAS_ALPHA = Reason("the image has alpha", Cure.CONVERT_TO_RGB)
COMPUTED = "other code has needed the pixels"

_BANDS = {"RGB": 3, "L": 1, "P": 1, "RGBA": 4, "RGBa": 4, "LA": 2, "La": 2}
_ALPHA = steps.Band(3)

# Held while pixels are put in place, never while they are computed.
replacing = threading.RLock()
os.register_at_fork(after_in_child=replacing._at_fork_reinit)  # type: ignore[attr-defined]


class _DeferredAccess:
    """What `load()` returns. Python finds special methods in slots, so after the first use they are C's."""

    __slots__ = ("__getitem__", "__setitem__", "__weakref__")

    def __init__(self, pixels: DeferredPixels, readonly: int) -> None:
        this = weakref.ref(self)  # a cycle would leave the pixels to the garbage collector

        def opened() -> Any:
            access = pixels.compute().pixel_access(readonly)
            if deferred := this():
                deferred.__getitem__, deferred.__setitem__ = access.__getitem__, access.__setitem__
            return access

        self.__getitem__ = lambda xy: opened()[xy]
        self.__setitem__ = lambda xy, color: opened().__setitem__(xy, color)


def _recording(method: str, translate: Callable[..., Steps], operation: str = "") -> Callable[..., Any]:
    def record(self: DeferredPixels, *args: Any) -> Any:
        try:
            return self.then(translate(self, *args))
        except Declined as declined:
            reason = declined.reason
        pixels = self.compute()
        with report.declined(operation or method, reason):
            return getattr(pixels, method)(*args)

    return record


class DeferredPixels:
    """In mode "RGB", "L" or "P", or with alpha: "RGBA", "LA", and the premultiplied "RGBa" and "La".

    Threads may share one. Two of them may both compute it, and then both use the first result.
    """

    readonly = 0
    computed: Any = None  # Pillow's C object
    cropped_area = 0  # of its crops so far

    def __init__(self, record: Record, mode: str, size: tuple[int, int], palette_holder: Any = None) -> None:
        """In mode "P", `palette_holder` is one pixel of Pillow's C object."""
        self.mode, self.size, self.bands = mode, size, _BANDS[mode]
        self.has_alpha, self._palette_holder = self.bands in (2, 4), palette_holder
        self.pending: Record | None = record

    @torch.compiler.disable
    def compute(self) -> Any:
        policy.compute_images([self])
        return self.computed

    def fill(self, pixels: Any) -> None:
        with replacing:
            if self.computed is None and self._palette_holder is not None:
                indices, pixels = pixels, self._palette_holder.crop((0, 0, *self.size))
                pixels.paste(indices, (0, 0, *self.size))
            if self.computed is None:
                self.computed, self.pending = pixels, None

    def adopt(self, materialized: Record) -> None:
        with replacing:
            self.pending = materialized if self.computed is None else None

    def record(self) -> Record:
        """Declines once the pixels exist, since they may have been drawn on."""
        policy.before_use(self)
        if (record := self.pending) is None:
            raise Declined(COMPUTED)
        return record

    def then(self, new_steps: Steps, mode: str | None = None) -> DeferredPixels:
        """With a `mode`, the steps are a conversion to it."""
        if self.mode == "P" and not mode and not all(step.keeps_values for step in new_steps):
            raise Declined("the image has a palette")
        if self.has_alpha and not mode:
            if not all(step.handles_alpha for step in new_steps):
                raise Declined(HAS_ALPHA)
            new_steps = tuple(step.replace(has_alpha=True) for step in new_steps)
        size = self.size[::-1]
        for step in new_steps:
            engine.require_runnable(step, size)
            size = step.size_after(size)
        if new_steps and isinstance(new_steps[0], steps.Crop):
            policy.before_crop(self, new_steps[0])
        record = self.record().then(new_steps)
        result = DeferredPixels(record, mode or self.mode, size[::-1], None if mode else self._palette_holder)
        policy.after_step(result, record)
        return result

    # Pillow's calls

    def __getattr__(self, name: str) -> Any:
        return getattr(self.compute(), name)

    copy = _recording("copy", lambda image: ())
    crop = _recording("crop", translation.crop)
    resize = _recording("resize", translation.resize)
    reduce = _recording("reduce", translation.reduce)
    transpose = _recording("transpose", translation.transpose)
    point = _recording("point", translation.point)
    filter = _recording("filter", translation.filter)
    gaussian_blur = _recording("gaussian_blur", translation.gaussian_blur, steps.BoxBlur.operation)

    def pixel_access(self, readonly: int) -> Any:
        return _DeferredAccess(self, readonly)

    def convert(self, mode: str, *dither: Any) -> Any:
        with suppress(Declined):
            if (self.mode, mode) == ("L", "RGB") and (record := _in_color_throughout(self.record())):
                return DeferredPixels(record, mode, self.size)
            if (self.mode, mode) in CONVERSIONS:
                return self.then(CONVERSIONS[self.mode, mode], mode)
            if self.mode == "P" and mode in ("RGB", "RGBA"):
                return self.then((steps.ApplyPalette(self._palette_as(mode)),), mode)
        return self.compute().convert(mode, *dither)

    def _palette_as(self, mode: str) -> bytes:
        indices = self._palette_holder.crop((0, 0, 256, 1))
        indices.putdata(bytes(range(256)))
        colors = Image.Image()._new(indices.convert(mode))
        return colors.tobytes("raw", "RGBX" if mode == "RGB" else mode)

    def _edit_palette(self, method: str, *args: Any) -> None:
        with replacing:
            if self.computed is None and self._palette_holder is not None:
                self._palette_holder = self._palette_holder.copy()  # images made from this one share it
                return getattr(self._palette_holder, method)(*args)
        return getattr(self.compute(), method)(*args)

    putpalettealpha = partialmethod(_edit_palette, "putpalettealpha")
    putpalettealphas = partialmethod(_edit_palette, "putpalettealphas")

    def _bands(self, indices: Iterable[int]) -> tuple[DeferredPixels, ...]:
        policy.before_split(self)
        return tuple(self.then((_ALPHA if i == self.bands - 1 else steps.Band(i),), "L") for i in indices)

    def split(self) -> Any:
        with suppress(Declined):
            if self.has_alpha:
                return self._bands(range(self.bands))
        return self.compute().split()

    def getband(self, index: Any) -> Any:
        with suppress(Declined):
            if self.has_alpha and type(index) is int and 0 <= index < self.bands:
                return self._bands((index,))[0]
        return self.compute().getband(index)

    def histogram(self, *args: Any) -> list[int]:
        picture = None if args or self.has_alpha else policy.picture_to_read(self)
        return (picture or self.compute()).histogram(*args)

    def packed_bytes(self) -> bytes | None:
        if self.bands == 2 or not (picture := policy.picture_to_read(self)):
            return None
        return picture.tobytes() if self.has_alpha else picture.rgb_bytes()


def _in_color_throughout(gray: Record) -> Record | None:
    """Only a record with three channels throughout can go to a device."""
    if gray.steps and gray.steps[-1] == GRAY:
        return Record(gray.source, (*gray.steps[:-1], GRAY_AS_RGB))
    if gray.source.jpeg and not gray.steps:
        return Record(gray.source.in_color())  # type: ignore[attr-defined]
    return None
