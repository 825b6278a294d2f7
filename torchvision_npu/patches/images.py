"""Functionals on PIL images."""

from __future__ import annotations

import functools
from typing import Any, Callable

import torch
from PIL import Image
from torchvision import tv_tensors

from .. import report, settings
from ..deferred.image import DeferredImage, defer, with_step
from ..deferred.tensor import DeferredTensor, computed, from_image
from ..engines import Declined
from ..records.steps import Crop, ToTensor
from . import arguments, arrays, tensors
from .mechanics import intercepting, standing_in

Maker = Callable[[Any], Any]


def _is_ours(image: Any) -> bool:
    return isinstance(image, DeferredImage) or (
        isinstance(image, Image.Image) and settings.backend() == "npu"
    )


def _attempting(operation: str, attempt: Callable[..., Any]) -> Callable[..., Any]:
    def handle(original: Any, image: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_ours(image):
            return handle_image(original, image, *args, **kwargs)
        if arrays.is_image(image):
            return arrays.to_array(handle_image(original, arrays.to_image(image), *args, **kwargs))
        return original(image, *args, **kwargs)

    def handle_image(original: Any, image: Image.Image, *args: Any, **kwargs: Any) -> Any:
        try:
            return attempt(original, image, args, kwargs)
        except Declined as declined:
            reason = str(declined)
        with report.declined(operation, reason):
            return original(image, *args, **kwargs)

    return handle


def deferring(operation: str) -> Maker:
    """For functionals that end in a method which the deferred image records."""
    return intercepting(_attempting(operation, lambda original, image, a, k: original(defer(image), *a, **k)))


def recording(operation: str, translator: arguments.Translator, keeps_info: bool) -> Maker:
    def attempt(original: Any, image: Image.Image, args: Any, kwargs: Any) -> Image.Image:
        (step,) = arguments.translate(translator, image.size[::-1], args, kwargs)
        return with_step(image, step, keeps_info)

    return intercepting(_attempting(operation, attempt))


def _snapshot_of_box(image: Image.Image, args: Any, kwargs: Any) -> Image.Image:
    (box,) = arguments.translate(arguments.crop, image.size[::-1], args, kwargs)
    assert isinstance(box, Crop)
    return defer(image, box)


def _crop(original: Any, image: Any, args: Any, kwargs: Any) -> Any:
    if isinstance(image, DeferredImage):
        return original(image, *args, **kwargs)
    return _snapshot_of_box(image, args, kwargs)


def _resized_crop(original: Any, image: Any, args: Any, kwargs: Any) -> Any:
    if isinstance(image, DeferredImage) or args:
        return original(defer(image), *args, **kwargs)
    box = _snapshot_of_box(image, map(kwargs.get, ("top", "left", "height", "width")), {})
    return original(box, **{**kwargs, "top": 0, "left": 0})


crop = intercepting(_attempting("crop", _crop))
resized_crop = intercepting(_attempting("resize", _resized_crop))


def _converting(convert: Callable[[DeferredImage], torch.Tensor]) -> Callable[..., Any]:
    def attempt(original: Any, image: Image.Image, args: Any, kwargs: Any) -> torch.Tensor:
        arguments.require(not args and not kwargs)
        return convert(defer(image))

    return attempt


_image_to_tensor = _attempting(
    "to_tensor", _converting(lambda image: from_image(image, (ToTensor(torch.get_default_dtype()),)))
)


@intercepting
def to_tensor(original: Any, pic: Any, *args: Any, **kwargs: Any) -> Any:
    is_from_loader = isinstance(pic, torch.Tensor) and pic.dtype == torch.uint8 and pic.ndim in (3, 4)
    if is_from_loader and settings.backend() in ("npu", "moal") and not args and not kwargs:
        return tensors.to_tensor(pic)
    return _image_to_tensor(original, pic, *args, **kwargs)


pil_to_tensor = intercepting(_attempting("pil_to_tensor", _converting(lambda image: from_image(image, ()))))
_image_to_image = _attempting(
    "to_image", _converting(lambda image: from_image(image, ()).as_subclass(tv_tensors.Image))
)


@intercepting
def to_image(original: Any, inpt: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(inpt, DeferredTensor) and not args and not kwargs:
        return inpt.as_subclass(tv_tensors.Image)
    return _image_to_image(original, inpt, *args, **kwargs)


def wrap(original: Any) -> Any:
    """Stock code would cast real data to the deferred class."""

    def wrap_like(wrappee: Any, *, like: Any, **kwargs: Any) -> Any:
        if isinstance(like, DeferredTensor) and isinstance(like, tv_tensors.Image):
            return wrappee.as_subclass(tv_tensors.Image)
        return original(computed(wrappee), like=like, **kwargs)

    return standing_in(original, wrap_like)


def to_dlpack(original: Any) -> Any:
    """It reads the tensor's memory without asking the tensor."""
    return functools.wraps(original)(lambda tensor, **options: original(computed(tensor), **options))
