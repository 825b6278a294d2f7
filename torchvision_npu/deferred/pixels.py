"""Deferred pixels: what a PIL image holds in place of Pillow's C object until they are needed.

Pillow's methods check their arguments in Python and end in a call on that object, such as
`self._new(self.im.crop(box))`. These answer such calls by recording steps, so the checks, errors, warnings
and `info` are Pillow's own. Any other call computes the pixels and goes to the real object.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from contextlib import suppress
from functools import partial, partialmethod
from numbers import Integral
from typing import Any, Callable

import PIL
import torch
from PIL import Image, ImageFilter

from .. import report
from ..engines.host import engine
from ..engines.host.kernels import ALPHA_CONVERSIONS
from ..native import FILTERS
from ..reasons import Cure, Reason
from ..records import Declined, steps
from ..records.record import Record, record_of
from ..records.steps import Steps
from . import policy

UNUSUAL = "unusual arguments"
HAS_ALPHA = Reason("the image has alpha", Cure.CONVERT_TO_RGB)
FILTER_NAMES = {number: name for name, number in FILTERS.items()}

_ACROSS, _DOWN, _SWAP = steps.HorizontalFlip(), steps.VerticalFlip(), steps.Transpose()
_GRAY, _GRAY_AS_RGB = steps.Grayscale(1), steps.Grayscale(3)
_BANDS = {"RGB": 3, "L": 1, "P": 1, "RGBA": 4, "RGBa": 4, "LA": 2, "La": 2}
_ALPHA = steps.Band(3)
# Besides those between "RGB" and "L". An RGB picture's fourth byte is spare, so dropping alpha takes no step.
_CONVERSIONS: dict[tuple[str, str], Steps] = {
    **{modes: (steps.ConvertAlpha(*modes),) for modes in ALPHA_CONVERSIONS},
    ("RGBA", "RGB"): (),
    ("RGBA", "L"): (_GRAY,),
    ("LA", "RGB"): (steps.ConvertAlpha("LA", "RGBA"),),
    ("LA", "L"): (steps.Band(0),),
    ("RGB", "LA"): (steps.ConvertAlpha("RGB", "RGBA"), steps.ConvertAlpha("RGBA", "LA")),
    ("L", "RGBA"): (steps.GrayToRgb(),),
    ("L", "LA"): (steps.GrayToRgb(),),
}
_SMOOTH = steps.Sharpness(0)
_TURNS: dict[int, Steps] = {
    Image.Transpose.FLIP_LEFT_RIGHT: (_ACROSS,),
    Image.Transpose.FLIP_TOP_BOTTOM: (_DOWN,),
    Image.Transpose.ROTATE_90: (_SWAP, _DOWN),
    Image.Transpose.ROTATE_180: (_ACROSS, _DOWN),
    Image.Transpose.ROTATE_270: (_SWAP, _ACROSS),
    Image.Transpose.TRANSPOSE: (_SWAP,),
    Image.Transpose.TRANSVERSE: (_SWAP, _ACROSS, _DOWN),
}
_BLUR_TAKES_ONE_RADIUS = PIL.__version__.startswith("10.0.")


def ints(values: Any, count: int) -> tuple[int, ...]:
    """Only of integers, since another object's `__index__` may be the script's code."""
    if isinstance(values, (tuple, list)) and len(values) == count:
        for value in values:
            if type(value) is not int and not isinstance(value, Integral):
                break
        else:
            return tuple(map(int, values))
    raise Declined(UNUSUAL)


def floats(values: Any, count: int) -> tuple[float, ...]:
    is_sequence = isinstance(values, (tuple, list)) and len(values) == count
    if not (is_sequence and all(isinstance(value, (int, float)) and abs(value) < 1e30 for value in values)):
        raise Declined(UNUSUAL)
    return tuple(values)


def _is_inside(box: Any, size: tuple[int, int]) -> bool:
    return bool(0 <= box[0] < box[2] <= size[0] and 0 <= box[1] < box[3] <= size[1])


class LatePixels:
    """Threads may share one. Two of them may both compute it, and then both use the first result."""

    readonly = 0
    computed: Any = None
    pending: Record | None = None

    def __init__(self, mode: str, size: tuple[int, int]) -> None:
        self.mode, self.size, self.bands = mode, size, len(mode)

    def _compute(self) -> Any:
        raise NotImplementedError

    @torch.compiler.disable
    def compute(self) -> Any:
        """Pillow's C object."""
        if self.computed is None:
            vars(self).setdefault("computed", self._compute())
        return self.computed

    def __getattr__(self, name: str) -> Any:
        return getattr(self.compute(), name)

    def pixel_access(self, readonly: int) -> Any:
        return _LateAccess(self, readonly)


class _LateAccess:
    """What `load()` returns. Python finds special methods in slots, so after the first use they are C's."""

    __slots__ = ("__getitem__", "__setitem__", "__weakref__")

    def __init__(self, pixels: LatePixels, readonly: int) -> None:
        this = weakref.ref(self)  # a cycle would leave the pixels to the garbage collector

        def opened() -> Any:
            access = pixels.compute().pixel_access(readonly)
            if late := this():
                late.__getitem__, late.__setitem__ = access.__getitem__, access.__setitem__
            return access

        self.__getitem__ = lambda xy: opened()[xy]
        self.__setitem__ = lambda xy, color: opened().__setitem__(xy, color)


class SolidPixels(LatePixels):
    """One colour, which may have been made only to put a picture on it or blend one with it."""

    def __init__(self, mode: str, size: tuple[int, int], color: Any) -> None:
        super().__init__(mode, size)
        self.color, levels = color, (color,) if mode == "L" else color
        self.levels = levels[:1] * 2 + levels if mode in ("L", "LA") else levels  # RGB, and then any alpha

    def _compute(self) -> Any:
        return Image.core.fill(self.mode, self.size, self.color)

    def pixel_access(self, readonly: int) -> Any:
        """Now, since it has to see what is pasted later."""
        return self.compute().pixel_access(readonly)

    def crop(self, box: Any) -> Any:
        if self.computed is None and _is_inside(box, self.size):
            return SolidPixels(self.mode, (box[2] - box[0], box[3] - box[1]), self.color)
        return self.compute().crop(box)

    def convert(self, mode: str, *dither: Any) -> Any:
        if (self.mode, mode) == ("L", "RGB") and self.computed is None:
            return SolidPixels(mode, self.size, self.levels)
        return self.compute().convert(mode, *dither)

    def copy(self) -> Any:
        return (
            SolidPixels(self.mode, self.size, self.color) if self.computed is None else self.computed.copy()
        )


class DeferredPixels(LatePixels):
    """In mode "RGB", "L" or "P", or with alpha: "RGBA", "LA", and the premultiplied "RGBa" and "La"."""

    cropped_area = 0  # of its crops so far
    _gray_of: tuple[weakref.ref[DeferredPixels], Record] | None = None

    def __init__(self, record: Record, mode: str, size: tuple[int, int], swatch: Any = None) -> None:
        """In mode "P", `swatch` is one pixel of Pillow's C object, which holds the palette."""
        self.mode, self.size, self.bands, self._swatch = mode, size, _BANDS[mode], swatch
        self.pending, self.has_alpha = record, not self.bands % 2

    def _compute(self) -> Any:
        record = self.pending
        if record is None:
            return self.computed  # by another thread, just now
        return self.fill(engine.pillow_cores([(record, self.mode)])[0])

    def fill(self, pixels: Any) -> Any:
        if self._swatch is not None:
            indices, pixels = pixels, self._swatch.crop((0, 0, *self.size))
            pixels.paste(indices, (0, 0, *self.size))
        pixels = vars(self).setdefault("computed", pixels)
        self.pending = self._gray_of = None
        return pixels

    def record(self) -> Record:
        """Declines once the pixels exist, since they may have been drawn on."""
        record = self.pending
        if record is None or self.computed is not None:
            raise Declined("other code has needed the pixels")
        # An image that is used again, as from a cache, gets pixels so that its work is done only once.
        return self._settled(record) if record.source.would_decode_again else record

    def _settled(self, record: Record) -> Record:
        """Contrast measures a gray copy of an image and then uses the image, which should be decoded once."""
        if self._gray_of and (color := self._gray_of[0]()) and color.pending is self._gray_of[1]:
            record = Record(color._settled(self._gray_of[1]).source, (_GRAY,))
        self.adopt(record := engine.settled([record])[0])
        return record

    def adopt(self, settled: Record) -> None:
        self.pending, self._gray_of = settled if self.computed is None else None, None

    def settle(self) -> None:
        if record := self.pending:
            self._settled(record)

    def then(self, new_steps: Steps, mode: str | None = None) -> DeferredPixels:
        """With a `mode`, the steps are a conversion to it."""
        if self.mode == "P" and not mode and not all(step.keeps_values for step in new_steps):
            raise Declined("the image has a palette")
        if self.has_alpha and not mode and not all(step.carries_alpha for step in new_steps):
            raise Declined(HAS_ALPHA)
        size = self.size[::-1]
        for step in new_steps:
            engine.require_runnable(step, size)
            size = step.size_after(size)
        record = self.record()
        if new_steps and type(new_steps[0]) is steps.Crop and policy.before_crop(self, record, new_steps[0]):
            record = self._settled(record)
        record = record_of((record[0], record[1] + new_steps, ()))
        result = DeferredPixels(record, mode or self.mode, size[::-1], None if mode else self._swatch)
        policy.after_step(result, record)
        return result

    def _attempt(self, operation: str, method: str, translate: Callable[..., Steps], *args: Any) -> Any:
        try:
            return self.then(translate(*args))
        except Declined as declined:
            reason = declined.reason
        pixels = self.compute()
        with report.declined(operation, reason):
            return getattr(pixels, method)(*args)

    def copy(self) -> Any:
        return self._attempt("copy", "copy", tuple)

    def convert(self, mode: str, *dither: Any) -> Any:
        try:
            if (self.mode, mode) == ("L", "RGB"):
                return self._in_color()
            if (self.mode, mode) == ("RGB", "L"):
                gray = self.then((_GRAY,), mode)
                record = self.record()
                if gray.pending and gray.pending.source is record.source:  # or it has let go of the source
                    gray._gray_of = weakref.ref(self), record
                return gray
            if (self.mode, mode) in _CONVERSIONS:
                return self.then(_CONVERSIONS[self.mode, mode], mode)
            if self.mode == "P" and mode in ("RGB", "RGBA"):
                return self.then((steps.ApplyPalette(self._palette_as(mode)),), mode)
        except Declined:
            pass
        return self.compute().convert(mode, *dither)

    def _palette_as(self, mode: str) -> bytes:
        indices = self._swatch.crop((0, 0, 256, 1))
        indices.putdata(bytes(range(256)))
        colors = Image.Image()._new(indices.convert(mode))
        return colors.tobytes("raw", "RGBX" if mode == "RGB" else mode)

    def _edit_palette(self, method: str, *args: Any) -> None:
        """Images that were made from this one share its swatch."""
        self._swatch = self._swatch and self._swatch.copy()
        getattr(self._swatch if self._swatch and self.computed is None else self.compute(), method)(*args)

    putpalettealpha = partialmethod(_edit_palette, "putpalettealpha")
    putpalettealphas = partialmethod(_edit_palette, "putpalettealphas")

    def _bands(self, indices: Iterable[int]) -> tuple[DeferredPixels, ...]:
        """The steps so far run now, or each band would repeat them."""
        self.settle()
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

    def has_as_alpha(self, band: DeferredPixels | None) -> bool:
        source, image_steps, _ = self.record()
        return (
            band is not None and band.mode == "L" and band.record() == Record(source, (*image_steps, _ALPHA))
        )

    def _in_color(self) -> DeferredPixels:
        """Keeps to three channels throughout where it can, since only such a record can go to a device."""
        source, image_steps, _ = self.record()
        if image_steps[-1:] == (_GRAY,):
            return DeferredPixels(Record(source, (*image_steps[:-1], _GRAY_AS_RGB)), "RGB", self.size)
        if source.jpeg and not image_steps:
            return DeferredPixels(Record(source.in_color(), ()), "RGB", self.size)  # type: ignore[attr-defined]
        return self.then((steps.GrayToRgb(),), "RGB")

    def crop(self, box: Any) -> Any:
        return self._attempt("crop", "crop", self._crop_steps, box)

    def _crop_steps(self, box: Any) -> Steps:
        left, top, right, bottom = box
        if not _is_inside(box, self.size):
            raise Declined("the box is empty or leaves the image")
        return (steps.Crop(bottom - top, right - left, top, left),)

    def resize(self, *args: Any) -> Any:
        return self._attempt("resize", "resize", self._resize_steps, *args)

    def _resize_steps(self, size: Any, resample: Any, box: Any) -> Steps:
        width, height = ints(size, 2)
        if min(width, height) < 1 or not isinstance(resample, int) or resample not in FILTER_NAMES:
            raise Declined(UNUSUAL)
        if type(box) is tuple and box == (0, 0, *self.size):
            return (steps.Resize(height, width, FILTER_NAMES[resample]),)
        left, top, right, bottom = floats(box, 4)
        return (steps.ResizeBox(height, width, FILTER_NAMES[resample], (left, top, right, bottom)),)

    def reduce(self, *args: Any) -> Any:
        return self._attempt("reduce", "reduce", self._reduce_steps, *args)

    def _reduce_steps(self, factor: Any, box: Any) -> Steps:
        across, down = ints(factor, 2)
        if min(across, down) < 1:
            raise Declined(UNUSUAL)
        box = ints(box, 4)
        return (*(() if box == (0, 0, *self.size) else self._crop_steps(box)), steps.Reduce(across, down))

    def transpose(self, method: Any) -> Any:
        return self._attempt("transpose", "transpose", _turn_steps, method)

    def point(self, *args: Any) -> Any:
        return self._attempt("point", "point", partial(_point_steps, self.bands), *args)

    def gaussian_blur(self, *args: Any) -> Any:
        return self._attempt(steps.BoxBlur.operation, "gaussian_blur", _blur_steps, *args)

    def filter(self, *args: Any) -> Any:
        return self._attempt("filter", "filter", _filter_steps, *args)

    def _picture(self) -> Any:
        """None once the pixels exist. Until then the image stays deferred, so its next steps still fuse."""
        record = self.pending
        return self._settled(record).source.picture if record and self.computed is None else None

    def histogram(self, *args: Any) -> list[int]:
        return ((not (args or self.has_alpha) and self._picture()) or self.compute()).histogram(*args)

    def packed_bytes(self) -> bytes | None:
        if self.bands == 2 or not (picture := self._picture()):
            return None
        return picture.tobytes() if self.has_alpha else picture.rgb_bytes()

    def blended_with(self, base: Any, factor: Any) -> DeferredPixels:
        """`Image.blend(base, self, factor)`, for the bases that `ImageEnhance` makes."""
        (factor,) = floats((factor,), 1)
        is_late = isinstance(base, LatePixels) and base.computed is None
        if is_late and (base.mode, base.size) == (self.mode, self.size) and factor >= 0:
            if isinstance(base, SolidPixels) and len(set(base.levels)) == 1:
                level = base.levels[0]
                return self.then(
                    (steps.ContrastAround(factor, level) if level else steps.Brightness(factor),)
                )
            if isinstance(base, DeferredPixels):
                source, image_steps, _ = self.record()
                if base.record() == Record(source, (*image_steps, _GRAY_AS_RGB)):
                    return self.then((steps.Saturation(factor),))
                if base.record() == Record(source, (*image_steps, _SMOOTH)):
                    return self.then((steps.Sharpness(factor),))
        raise Declined("a blend of two pictures")

    def pasted_on(self, canvas: SolidPixels, corner: tuple[int, ...], is_masked: bool) -> DeferredPixels:
        """The mask is its own alpha."""
        left, top = corner
        right, bottom = canvas.size[0] - left - self.size[0], canvas.size[1] - top - self.size[1]
        if min(left, top, right, bottom) < 0:
            raise Declined("negative padding")
        modes = self.mode, canvas.mode
        is_as_it_is = self.mode == canvas.mode or modes in (("RGBA", "RGB"), ("LA", "RGB"))
        new = () if is_as_it_is else _CONVERSIONS.get(modes)
        if new is None or self.mode.endswith("a") or canvas.computed is not None:
            raise Declined("the picture and the canvas differ in mode")
        if is_masked:
            if canvas.mode == "L" or not (is_as_it_is or self.has_alpha):
                raise Declined("the picture and the canvas differ in mode")
            new += (steps.Paste((*canvas.levels, 255)[:4]),)
        if left or top or right or bottom:
            new += (steps.Pad(left, top, right, bottom, "constant", canvas.levels),)
        return self.then(new, canvas.mode)


def _turn_steps(method: Any) -> Steps:
    if not (isinstance(method, int) and method in _TURNS):
        raise Declined(UNUSUAL)
    return _TURNS[method]


def _point_steps(bands: int, table: Any, mode: Any) -> Steps:
    try:
        if mode is None and isinstance(table, list) and len(table) == bands * 256:
            overshoots = 255 < max(table) < 2**31  # as `ImageOps.equalize`'s often does; Pillow clips it
            levels = bytes([min(value, 255) for value in table] if overshoots else table)
            return (steps.LookUp(levels * (3 // bands)),)
    except (TypeError, ValueError):
        pass
    raise Declined("a table that changes the mode, or leaves 0 to 255")


def _blur_steps(radius: Any) -> Steps:
    x, y = floats((radius, radius) if _BLUR_TAKES_ONE_RADIUS else radius, 2)
    return (steps.BoxBlur((x, y)),)


def _filter_steps(*kernel: Any) -> Steps:
    if kernel != ImageFilter.SMOOTH.filterargs:
        raise Declined("the host engine has no kernel for it")
    return (_SMOOTH,)
