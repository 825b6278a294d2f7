"""Functionals on PIL images."""

from __future__ import annotations

import math
from functools import cache
from typing import Any, Callable

import torch
from PIL import Image
from torchvision import tv_tensors

from .. import originals, report, settings
from ..deferred import fetch
from ..deferred.image import SLOT, defer, deferred_pixels, has_alpha, is_large, pixels_of, with_step
from ..deferred.pixels import HAS_ALPHA, DeferredPixels
from ..deferred.sample import DeferredSample, from_image
from ..engines import stock
from ..engines.host import blur, engine
from ..reasons import Cure, Reason
from ..records import Declined
from ..records.steps import Crop, GaussianBlur, Grayscale, Hue, Pad, Saturation, Step, ToTensor, Warp
from . import arguments, arrays, files, pillow_helpers, tensors
from .mechanics import intercepting

Maker = Callable[[Any], Any]

_SMALL = Reason("the image is small, and not RGB", Cure.CONVERT_TO_RGB)
_QUICK = Reason("Pillow is as quick on a decoded image with alpha", Cure.CONVERT_TO_RGB)
_IN_MODE = "a torch mode, such as a default device, is active"
# What repays the copy of an ordinary image with alpha, from how many pixels. No device takes its batch.
_LEAST_WITH_ALPHA = {"resize": 0, "pad": 0, "to_tensor": 0, "pil_to_tensor": 1 << 18, "to_image": 1 << 18}
_BY_HELPERS = "pad", "adjust_brightness", "adjust_contrast", "adjust_saturation", "adjust_sharpness"
TRANSLATORS: dict[str, tuple[arguments.Translator, bool]] = {}  # by operation, with whether `info` is kept


def _is_ours(image: Any) -> bool:
    return isinstance(image, Image.Image) and (settings.backend() == "npu" or pixels_of(image) is not None)


def _why_stock(operation: str, image: Image.Image) -> str:
    """An RGB image repays recording at any size, since its batch may be built on a device."""
    if image.mode == "RGB" or pixels_of(image):
        return ""
    if not is_large(image.size):
        return _SMALL
    is_decoded_alpha = has_alpha(image) and vars(image).get(SLOT) is not None
    is_quick = is_decoded_alpha and image.width * image.height < _LEAST_WITH_ALPHA.get(operation, math.inf)
    return _QUICK if is_quick else ""


def _attempting(operation: str, attempt: Callable[..., Any]) -> Callable[..., Any]:
    def handle(original: Any, image: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_ours(image):
            return handle_image(original, image, *args, **kwargs)
        if arrays.is_image(image):
            return arrays.to_array(handle_image(original, arrays.to_image(image), *args, **kwargs))
        return original(image, *args, **kwargs)

    def handle_image(original: Any, image: Image.Image, *args: Any, **kwargs: Any) -> Any:
        if reason := _why_stock(operation, image):
            report.note(operation, report.STOCK, reason=reason)
            return stock.call(original, image, *args, **kwargs)
        try:
            return attempt(original, image, args, kwargs)
        except Declined as declined:
            reason = declined.reason
        with report.declined(operation, reason):
            return original(image, *args, **kwargs)

    return handle


def _on_deferred(original: Any, image: Image.Image, args: Any, kwargs: Any) -> Image.Image:
    deferred = defer(image)
    result = original(deferred, *args, **kwargs)
    return image if result is deferred else result  # as a resize to the same size gives


def _warp(original: Any, image: Image.Image, args: Any, kwargs: Any) -> Image.Image:
    if files.may_gain_info(image):  # Pillow copies its info before loading adds to it
        return original(image, *args, **kwargs)
    return _on_deferred(original, image, args, kwargs)


def deferring(operation: str) -> Maker:
    """For functionals that end in a method which the deferred image records."""
    return intercepting(_attempting(operation, _warp if operation == Warp.operation else _on_deferred))


def _resize(original: Any, image: Image.Image, args: Any, kwargs: Any) -> Image.Image:
    """Pillow's own method knows whether a snapshot repays, as for a mask it may not."""
    if image.mode in ("L", "P", "RGBA", "LA"):
        return original(image, *args, **kwargs)
    return _on_deferred(original, image, args, kwargs)


resize = intercepting(_attempting("resize", _resize))


def _is_pillows_own(step: Step, image: Image.Image) -> bool:
    """Where the mode or the transparency matters, stock code runs, and its own calls are recorded."""
    if isinstance(step, GaussianBlur) or (isinstance(step, Pad) and step.mode != "constant"):
        return False  # stock code leaves Pillow for these
    if image.mode == "L" and isinstance(step, (Pad, Hue, Saturation, Grayscale)):
        return True
    return step.channels_after(3) == 1 or "transparency" in image.info


def _is_edge_padding(
    image: Image.Image, /, *args: Any, padding_mode: Any = "constant", **others: Any
) -> bool:
    return image.mode == "RGBA" and (args[2] if len(args) > 2 else padding_mode) in (
        "edge",
        "reflect",
        "symmetric",
    )


def recording(operation: str, translator: arguments.Translator, keeps_info: bool) -> Maker:
    TRANSLATORS[operation] = translator, keeps_info

    def attempt(original: Any, image: Image.Image, args: Any, kwargs: Any) -> Image.Image:
        if has_alpha(image) and (operation != Pad.operation or not _is_edge_padding(image, *args, **kwargs)):
            arguments.require(operation in (Pad.operation, Grayscale.operation), HAS_ALPHA)
            return original(image, *args, **kwargs)  # whose own calls are recorded if the image is deferred
        (step,) = arguments.translate(translator, image.size[::-1], args, kwargs)
        if image.mode == "P":
            raise Declined("the image has a palette")
        arguments.require(operation not in _BY_HELPERS or pillow_helpers.is_unwrapped(), originals.WRAPPED)
        if _is_pillows_own(step, image):
            return _on_deferred(original, image, args, kwargs)
        if isinstance(step, GaussianBlur):
            arguments.require(not (tensors.is_in_mode() or torch.jit.is_tracing()), _IN_MODE)
            engine.require_runnable(step, image.size[::-1])  # before a trial of a kernel that cannot be used
            step = blur.prepared(step, len(image.getbands()), image.size[::-1])
        return with_step(image, step, keeps_info)

    return intercepting(_attempting(operation, attempt))


def _snapshot_of_box(image: Image.Image, args: Any, kwargs: Any) -> Image.Image:
    (box,) = arguments.translate(arguments.crop, image.size[::-1], args, kwargs)
    assert isinstance(box, Crop)
    return defer(image, box)


def _crop(original: Any, image: Any, args: Any, kwargs: Any) -> Any:
    if pixels_of(image):
        return original(image, *args, **kwargs)
    return _snapshot_of_box(image, args, kwargs)


def _resized_crop(original: Any, image: Any, args: Any, kwargs: Any) -> Any:
    if pixels_of(image) or args:
        return _on_deferred(original, image, args, kwargs)
    box = _snapshot_of_box(image, map(kwargs.get, ("top", "left", "height", "width")), {})
    return original(box, **{**kwargs, "top": 0, "left": 0})


crop = intercepting(_attempting("crop", _crop))
resized_crop = intercepting(_attempting("resize", _resized_crop))


def _converting(convert: Callable[[DeferredPixels], torch.Tensor]) -> Callable[..., Any]:
    def attempt(original: Any, image: Image.Image, args: Any, kwargs: Any) -> torch.Tensor:
        arguments.require(not args and not kwargs)
        arguments.require(not (tensors.is_in_mode() or torch.jit.is_tracing()), _IN_MODE)
        return convert(deferred_pixels(image))

    return attempt


@cache
def _to_floats(dtype: torch.dtype) -> tuple[ToTensor]:
    return (ToTensor(dtype),)


_image_to_tensor = _attempting(
    "to_tensor", _converting(lambda image: from_image(image, _to_floats(torch.get_default_dtype())))
)


@intercepting
def to_tensor(original: Any, pic: Any, *args: Any, **kwargs: Any) -> Any:
    is_from_loader = isinstance(pic, torch.Tensor) and pic.dtype == torch.uint8 and pic.ndim in (3, 4)
    if is_from_loader and settings.backend() in ("npu", "moal") and not args and not kwargs:
        return tensors.to_tensor(pic)
    return _image_to_tensor(original, pic, *args, **kwargs)


def _to_uint8(operation: str, convert: Callable[[DeferredPixels], torch.Tensor]) -> Callable[..., Any]:
    attempting = _attempting(operation, _converting(convert))

    def handle(original: Any, image: Any, *args: Any, **kwargs: Any) -> Any:
        """A small image's pixels exist already, and only a device would repay a record of them."""
        if isinstance(image, Image.Image) and not (
            is_large(image.size)
            or fetch.current().is_for_device
            or getattr(image, "tile", None)
            or pixels_of(image)
        ):
            return stock.call(original, image, *args, **kwargs)
        return attempting(original, image, *args, **kwargs)

    return handle


pil_to_tensor = intercepting(_to_uint8("pil_to_tensor", lambda image: from_image(image, ())))
_image_to_image = _to_uint8("to_image", lambda image: from_image(image, ()).as_subclass(tv_tensors.Image))


@intercepting
def to_image(original: Any, inpt: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(inpt, DeferredSample) and not args and not kwargs:
        return inpt.as_subclass(tv_tensors.Image)
    return _image_to_image(original, inpt, *args, **kwargs)
