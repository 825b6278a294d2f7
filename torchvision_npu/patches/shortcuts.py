"""Records the commonest calls on a deferred image at once, sparing their way through torchvision and Pillow.

They take only plain arguments, on which nothing along that way would raise or warn, and only while the
script has replaced nothing along it.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any, Callable

from PIL import Image
from torchvision.transforms import InterpolationMode
from torchvision.transforms import functional as v1

from ..deferred.image import derived, pixels_of
from ..deferred.pixels import FILTER_NAMES, DeferredPixels
from ..records import Declined
from ..records.steps import Crop, Resize, Step
from .arguments import V2_TAKES_NAMES, require

Handler = Callable[..., Any]

_MODES = {name: InterpolationMode(name) for name in ("nearest", "bilinear", "bicubic", "lanczos")}
_FILTERS = {mode: name for name, mode in _MODES.items()}
_LIBRARIES = "PIL", "torchvision", "torchvision_npu"
_V1 = vars(v1)
_TALLEST = 100  # times its width. Pillow resizes a taller image in two calls


def _is_librarys(function: Any) -> bool:
    if getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0] not in _LIBRARIES:
        return False
    return not hasattr(function, "__wrapped__") or _is_librarys(function.__wrapped__)


@lru_cache(maxsize=16)
def _are_unreplaced(*functions: Any) -> bool:
    return all(map(_is_librarys, functions))


def first(shortcut: Callable[..., DeferredPixels], otherwise: Handler) -> Handler:
    def handle(original: Any, image: Any, *args: Any, **kwargs: Any) -> Any:
        if type(image) is Image.Image and not image.palette and (pixels := pixels_of(image)):
            try:
                return derived(image, shortcut(pixels, *args, **kwargs))
            except (Declined, TypeError):  # a shortcut runs none of the script's code, so nothing runs twice
                pass
        return otherwise(original, image, *args, **kwargs)

    return handle


def flip(step: Step) -> Callable[[DeferredPixels], DeferredPixels]:
    def shortcut(pixels: DeferredPixels) -> DeferredPixels:
        require(_are_unreplaced(Image.Image.transpose))
        return pixels.then((step,))

    return shortcut


def _resized_crop(
    pixels: DeferredPixels,
    top: Any,
    left: Any,
    height: Any,
    width: Any,
    size: Any,
    interpolation: Any = InterpolationMode.BILINEAR,
    antialias: Any = True,
) -> DeferredPixels:
    require(type(size) in (tuple, list) and len(size) == 2)
    require(type(interpolation) is InterpolationMode and interpolation in _FILTERS)
    name = _FILTERS[interpolation]
    require(FILTER_NAMES.get(_V1.get("pil_modes_mapping", {}).get(interpolation)) == name)
    (rows, columns), most_pixels = size, Image.MAX_IMAGE_PIXELS
    require(
        antialias is True
        and int is type(top) is type(left) is type(height) is type(width) is type(rows) is type(columns)
        and 0 <= top < top + height <= pixels.size[1]
        and 0 <= left < left + width <= pixels.size[0]
        and min(rows, columns) > 0
        and (rows, columns) != (height, width)
        and height <= _TALLEST * width
        and (most_pixels is None or height * width <= most_pixels)
    )
    pixels.count_crop()
    return pixels.then((Crop(height, width, top, left), Resize(rows, columns, name)))


def resized_crop_v1(pixels: DeferredPixels, *args: Any, **kwargs: Any) -> DeferredPixels:
    on_pil = getattr(_V1.get("F_pil"), "__dict__", {})
    on_the_way = _V1.get("crop"), _V1.get("resize"), on_pil.get("crop"), on_pil.get("resize")
    require(_are_unreplaced(*on_the_way, Image.Image.crop, Image.Image.resize))
    return _resized_crop(pixels, *args, **kwargs)


def resized_crop_v2(pixels: DeferredPixels, *args: Any, **kwargs: Any) -> DeferredPixels:
    require(_are_unreplaced(Image.Image.crop, Image.Image.resize))
    if V2_TAKES_NAMES and type(name := kwargs.get("interpolation")) is str:
        kwargs["interpolation"] = _MODES.get(name)
    return _resized_crop(pixels, *args, **kwargs)
