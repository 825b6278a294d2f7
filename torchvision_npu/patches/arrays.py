"""The 'cv2' backend: images are HWC uint8 arrays in RGB order, and mean what the same PIL image would."""

from __future__ import annotations

from typing import Any

import numpy as np
from PIL import Image

from .. import settings
from .mechanics import Patch, intercepting


def is_image(value: Any) -> bool:
    return (
        isinstance(value, np.ndarray)
        and settings.backend() == "cv2"
        and value.dtype == np.uint8
        and (value.ndim == 2 or (value.ndim == 3 and value.shape[2] in (1, 3, 4)))
    )


def to_image(array: np.ndarray) -> Image.Image:
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


def to_array(result: Any) -> Any:
    """Leaves what is not an image, such as `to_tensor`'s result."""
    return np.array(result) if isinstance(result, Image.Image) else result


@intercepting
def through_pillow(original: Any, image: Any, *args: Any, **kwargs: Any) -> Any:
    if is_image(image):
        return to_array(original(to_image(image), *args, **kwargs))
    return original(image, *args, **kwargs)


@intercepting
def measuring(original: Any, image: Any) -> Any:
    """Asks a blank image of the same shape, which needs no pixels copied."""
    if is_image(image):
        image = Image.new(to_image(image[:1, :1]).mode, (image.shape[1], image.shape[0]), None)
    return original(image)


_V1_PIL, _PURPOSE = "torchvision.transforms._functional_pil", "Takes arrays under the 'cv2' backend"
# The functionals that record steps on PIL images take arrays already.
PATCHES = [
    Patch(f"{_V1_PIL}.adjust_gamma", through_pillow, _PURPOSE),
    *(
        Patch(f"torchvision.transforms.functional.{name}", through_pillow, _PURPOSE)
        for name in ("to_grayscale", "elastic_transform")
    ),
    *(
        Patch(f"{_V1_PIL}.{name}", measuring, _PURPOSE)
        for name in ("get_dimensions", "get_image_size", "get_image_num_channels")
    ),
]
