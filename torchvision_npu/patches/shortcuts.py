"""Records the commonest calls on a deferred image at once, sparing their way through torchvision and Pillow.

They take only plain arguments, on which nothing along that way would raise or warn.
"""

from __future__ import annotations

from typing import Any, Callable

from PIL import Image
from torchvision.transforms import InterpolationMode

from ..deferred.image import derived, pixels_of
from ..deferred.pixels import DeferredPixels
from ..records import Declined
from ..records.steps import Crop, Resize, Step
from .arguments import require

Handler = Callable[..., Any]

_FILTERS = {InterpolationMode(name): name for name in ("nearest", "bilinear", "bicubic", "lanczos")}
_TALLEST = 100  # times its width. Pillow resizes a taller image in two calls


def first(shortcut: Callable[..., DeferredPixels], otherwise: Handler) -> Handler:
    def handle(original: Any, image: Any, *args: Any, **kwargs: Any) -> Any:
        if type(image) is Image.Image and not image.palette and (pixels := pixels_of(image)):
            try:
                return derived(image, shortcut(pixels, *args, **kwargs))
            except (Declined, TypeError):
                pass
        return otherwise(original, image, *args, **kwargs)

    return handle


def of_step(step: Step) -> Callable[[DeferredPixels], DeferredPixels]:
    return lambda pixels: pixels.then((step,))


def resized_crop(
    pixels: DeferredPixels,
    top: Any,
    left: Any,
    height: Any,
    width: Any,
    size: Any,
    interpolation: Any = InterpolationMode.BILINEAR,
    antialias: Any = True,
) -> DeferredPixels:
    require(type(size) in (tuple, list) and len(size) == 2 and interpolation in _FILTERS)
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
    return pixels.then((Crop(height, width, top, left), Resize(rows, columns, _FILTERS[interpolation])))
