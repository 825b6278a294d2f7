"""Turns the calls that Pillow's methods make on its C object into steps. It declines whatever is unusual."""

from __future__ import annotations

from array import array
from numbers import Integral
from typing import Any

import PIL
from PIL import Image, ImageFilter

from ..engines.host.kernels import ALPHA_CONVERSIONS
from ..native import FILTERS
from ..records import Declined, steps
from ..records.steps import Steps

UNUSUAL = "unusual arguments"
FILTER_NAMES = {number: name for name, number in FILTERS.items()}
GRAY, GRAY_AS_RGB, SMOOTH = steps.Grayscale(1), steps.Grayscale(3), steps.Sharpness(0)

CONVERSIONS: dict[tuple[str, str], Steps] = {
    **{modes: (steps.ConvertAlpha(*modes),) for modes in ALPHA_CONVERSIONS},
    ("RGB", "L"): (GRAY,),
    ("RGBA", "L"): (GRAY,),
    ("LA", "L"): (steps.Band(0),),
    ("RGB", "LA"): (steps.ConvertAlpha("RGB", "RGBA"), steps.ConvertAlpha("RGBA", "LA")),
    ("L", "RGB"): (steps.GrayToRgb(),),
    ("L", "RGBA"): (steps.GrayToRgb(),),
    ("L", "LA"): (steps.GrayToRgb(),),
}

_ACROSS, _DOWN, _SWAP = steps.HorizontalFlip(), steps.VerticalFlip(), steps.Transpose()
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
    is_sequence = isinstance(values, (tuple, list)) and len(values) == count
    if not (is_sequence and all(isinstance(value, (int, Integral)) for value in values)):
        raise Declined(UNUSUAL)
    return tuple(map(int, values))


def floats(values: Any, count: int) -> tuple[float, ...]:
    is_sequence = isinstance(values, (tuple, list)) and len(values) == count
    if not (is_sequence and all(isinstance(value, (int, float)) and abs(value) < 1e30 for value in values)):
        raise Declined(UNUSUAL)
    return tuple(values)


def crop(image: Any, box: Any) -> Steps:
    left, top, right, bottom = box
    if not (0 <= left < right <= image.size[0] and 0 <= top < bottom <= image.size[1]):
        raise Declined("the box is empty or leaves the image")
    return (steps.Crop(bottom - top, right - left, top, left),)


def resize(image: Any, size: Any, resample: Any, box: Any) -> Steps:
    width, height = ints(size, 2)
    if min(width, height) < 1 or not isinstance(resample, int) or resample not in FILTER_NAMES:
        raise Declined(UNUSUAL)
    if type(box) is tuple and box == (0, 0, *image.size):
        return (steps.Resize(height, width, FILTER_NAMES[resample]),)
    left, top, right, bottom = array("f", floats(box, 4))  # as Pillow takes them
    if (right - left, bottom - top) == (width, height) and left.is_integer() and top.is_integer():
        return crop(image, (int(left), int(top), int(right), int(bottom)))
    return (steps.ResizeBox(height, width, FILTER_NAMES[resample], (left, top, right, bottom)),)


def reduce(image: Any, factor: Any, box: Any) -> Steps:
    across, down = ints(factor, 2)
    if min(across, down) < 1:
        raise Declined(UNUSUAL)
    box = ints(box, 4)
    cropping = () if box == (0, 0, *image.size) else crop(image, box)
    return cropping if across == down == 1 else (*cropping, steps.Reduce(across, down))


def transpose(image: Any, method: Any) -> Steps:
    if not (isinstance(method, int) and method in _TURNS):
        raise Declined(UNUSUAL)
    return _TURNS[method]


def point(image: Any, table: Any, mode: Any) -> Steps:
    try:
        if mode is None and isinstance(table, list) and len(table) == image.bands * 256:
            overshoots = 255 < max(table) < 2**31  # as `ImageOps.equalize`'s often does; Pillow clips it
            levels = bytes([min(value, 255) for value in table] if overshoots else table)
            return (steps.LookUp(levels * (3 // image.bands)),)
    except (TypeError, ValueError):
        pass
    raise Declined("a table that changes the mode, or leaves 0 to 255")


def gaussian_blur(image: Any, radius: Any) -> Steps:
    x, y = floats((radius, radius) if _BLUR_TAKES_ONE_RADIUS else radius, 2)
    return (steps.BoxBlur((x, y)),)


def filter(image: Any, *kernel: Any) -> Steps:
    if kernel != ImageFilter.SMOOTH.filterargs:
        raise Declined("the host engine has no kernel for it")
    return (SMOOTH,)
