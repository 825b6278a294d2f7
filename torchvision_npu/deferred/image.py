"""The deferred image: a PIL image that records steps until its pixels are needed."""

from __future__ import annotations

import copy
import math
from typing import Any, Callable

from PIL import Image, ImageFile

from .. import report
from ..engines import Declined
from ..engines.host import images, kernels
from ..engines.host.native import FILTERS, MISSING, core, from_pillow
from ..engines.host.sources import JpegSource, PixelSource, Source
from ..records import steps
from ..records.record import Record
from ..records.steps import Size, Step, Steps
from .stand_in import StandIn

_FILTER_NAMES = {number: name for name, number in FILTERS.items()}
_FLIPS: dict[int, Steps] = {
    Image.Transpose.FLIP_LEFT_RIGHT: (steps.HorizontalFlip(),),
    Image.Transpose.FLIP_TOP_BOTTOM: (steps.VerticalFlip(),),
    Image.Transpose.ROTATE_180: (steps.HorizontalFlip(), steps.VerticalFlip()),
}
_COEFFICIENTS = {Image.Transform.AFFINE: 6, Image.Transform.PERSPECTIVE: 8}
# Whatever this release of Pillow keeps on an image. Touching any of it needs the real thing.
_PILLOW_STATE = frozenset(vars(Image.Image())) - {"info"}
_UNUSUAL = "unusual arguments"
# An image keeps at most this many times its own pixels alive: users hold thumbnails in lists.
_MOST_EXCESS = 4


def _are_ints(values: Any, count: int) -> bool:
    return (
        isinstance(values, (tuple, list)) and len(values) == count and all(isinstance(v, int) for v in values)
    )


class DeferredImage(Image.Image, metaclass=StandIn):
    """torchvision's geometry ends in Pillow's methods, so overriding those records it, checks and all.

    When pixels are needed, the object becomes a plain `PIL.Image.Image` in place. No record is then
    left to fall out of step with whatever is drawn on it.
    """

    stands_for = Image.Image
    mode = "RGB"
    palette = None

    _record: Record  # replaced whole, because threads may share a cached image
    _info: dict[Any, Any] | None  # None until the file's is asked for

    def __init__(self, source: Source, image_steps: Steps, size: Size, info: dict[Any, Any] | None) -> None:
        vars(self).update(_record=Record(source, image_steps), _size=size[::-1], _info=info)

    @property
    def info(self) -> dict[Any, Any]:
        if self._info is None:
            source = self._record.source
            assert isinstance(source, JpegSource)
            self._info = source.info()
        return self._info

    @info.setter
    def info(self, info: dict[Any, Any]) -> None:
        self._info = info

    def _become_plain(self) -> None:
        plain = images.compute(self._record.source, self._record.image_steps)
        plain.info = self.info
        state = vars(self)
        state.update(vars(plain))
        object.__setattr__(self, "__class__", Image.Image)
        for name in "_record", "_info", "_was_cropped":
            state.pop(name, None)

    def __getattr__(self, name: str) -> Any:
        if name not in _PILLOW_STATE:
            raise AttributeError(f"'Image' object has no attribute {name!r}")
        self._become_plain()
        return getattr(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _PILLOW_STATE:
            self._become_plain()
        object.__setattr__(self, name, value)

    def __eq__(self, other: object) -> bool:
        for image in self, other:
            if isinstance(image, DeferredImage):
                image._become_plain()
        return self == other

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._become_plain()
        return self.__reduce_ex__(protocol)

    def _then(self, new_steps: Steps, keeps_info: bool = True) -> DeferredImage:
        size = self._size[::-1]
        for step in new_steps:
            images.require_runnable(step, size)
            size = step.size_after(size)
        source, image_steps, _ = record_of(self)
        image_steps += new_steps
        if isinstance(source, PixelSource) and math.prod(source.size) > _MOST_EXCESS * math.prod(size):
            source, image_steps = kernels.detached(source, image_steps), ()
        info = self._info if keeps_info else {}
        if info is not None:
            info = {key: copy.copy(value) for key, value in info.items()}
        return DeferredImage(source, image_steps, size, info)

    def _attempt(
        self, operation: str, translate: Callable[..., Steps], method: str, *args: Any
    ) -> Image.Image:
        try:
            return self._then(translate(*args))
        except Declined as declined:
            reason = str(declined)
        self._become_plain()
        with report.declined(operation, reason):
            return getattr(self, method)(*args)

    def copy(self) -> Image.Image:
        return self._then(())

    def convert(self, mode: str | None = None, *args: Any, **kwargs: Any) -> Image.Image:
        if mode in (None, "RGB") and not args and not kwargs:
            return self.copy()
        self._become_plain()
        return self.convert(mode, *args, **kwargs)

    def crop(self, box: Any = None) -> Image.Image:
        if vars(self).get("_was_cropped") and isinstance(self._record.source, JpegSource):
            self._record.source.has_many_crops = True
        self._was_cropped = True
        return self._attempt("crop", self._crop_steps, "crop", box)

    def _crop_steps(self, box: Any) -> Steps:
        if not _are_ints(box, 4):
            raise Declined(_UNUSUAL)
        left, top, right, bottom = box
        if not (0 <= left < right <= self._size[0] and 0 <= top < bottom <= self._size[1]):
            raise Declined("the box is empty or leaves the image")
        return (steps.Crop(bottom - top, right - left, top, left),)

    def resize(
        self, size: Any, resample: Any = None, box: Any = None, reducing_gap: Any = None
    ) -> Image.Image:
        return self._attempt("resize", self._resize_steps, "resize", size, resample, box, reducing_gap)

    def _resize_steps(self, size: Any, resample: Any, box: Any, reducing_gap: Any) -> Steps:
        resample = Image.Resampling.BICUBIC if resample is None else resample
        known = isinstance(resample, int) and resample in _FILTER_NAMES
        if not (known and _are_ints(size, 2) and min(size) > 0 and box is None and reducing_gap is None):
            raise Declined(_UNUSUAL)
        return () if tuple(size) == self._size else (steps.Resize(size[1], size[0], _FILTER_NAMES[resample]),)

    def transpose(self, method: Any) -> Image.Image:
        return self._attempt("transpose", _flip_steps, "transpose", method)

    def transform(
        self,
        size: Any,
        method: Any,
        data: Any = None,
        resample: Any = 0,
        fill: int = 1,
        fillcolor: Any = None,
    ) -> Image.Image:
        return self._attempt("warp", _warp_steps, "transform", size, method, data, resample, fill, fillcolor)


def _flip_steps(method: Any) -> Steps:
    if not (isinstance(method, int) and method in _FLIPS):
        raise Declined("a quarter turn or transposition")
    return _FLIPS[method]


def _warp_steps(size: Any, method: Any, data: Any, resample: Any, fill: int, fillcolor: Any) -> Steps:
    color = (0, 0, 0) if fillcolor is None else fillcolor
    if not (
        _are_ints(size, 2)
        and min(size) > 0
        and isinstance(method, int)
        and isinstance(data, (tuple, list))
        and len(data) == _COEFFICIENTS.get(method)  # type: ignore[call-overload]
        and all(isinstance(value, (int, float)) and math.isfinite(value) for value in data)
        and resample in (0, 2, 3)
        and _are_ints(color, 3)
        and isinstance(color, tuple)
        and 0 <= min(color) <= max(color) <= 255
    ):
        raise Declined(_UNUSUAL)
    return (steps.Warp(size[1], size[0], tuple(data), _FILTER_NAMES[resample], color),)


def defer(image: Image.Image, box: steps.Crop | None = None) -> DeferredImage:
    """Takes a snapshot of an image that the user opened, or of a box in it, so that later steps can fuse."""
    if isinstance(image, DeferredImage):
        assert box is None, "it records its own crops"
        return image
    if MISSING:
        raise Declined(MISSING)
    if type(image) is not Image.Image and not isinstance(image, ImageFile.ImageFile):
        raise Declined("the image is of the user's own class")
    if image.mode != "RGB":
        raise Declined("the image is not RGB")
    image.load()
    if not 0 < min(image.size) <= max(image.size) <= core.LONGEST_SIDE:
        raise Declined("the image is empty or too long")
    source = PixelSource(from_pillow(image, (box.left, box.top, box.width, box.height) if box else None))
    if box:
        report.note(box.operation, "host")
    return DeferredImage(source, (), source.size, dict(image.info))


def with_step(image: Image.Image, step: Step, keeps_info: bool) -> DeferredImage:
    images.require_runnable(step, image.size[::-1])  # before the snapshot, which would be wasted
    return defer(image)._then((step,), keeps_info)


def record_of(image: DeferredImage) -> Record:
    """An image that is used again, as from a cache, gets pixels so that its work is done only once."""
    source, image_steps, _ = image._record
    if isinstance(source, JpegSource) and source.was_read and not source.is_latest:
        image._info = image.info
        image._record = Record(kernels.detached(source, image_steps), ())
    return image._record
