"""Turns a functional's arguments into steps.

Each function takes the image's (height, width), then the functional's own arguments under their own
names. It declines whatever is unusual or wrong, so that stock code gives the result or the error.
"""

from __future__ import annotations

import inspect
import math
from functools import lru_cache
from typing import Any, Callable

import numpy as np
import torch
from PIL import Image
from torchvision.transforms import InterpolationMode
from torchvision.transforms import functional as v1
from torchvision.transforms.v2 import functional as v2

from ..deferred.translation import FILTER_NAMES, UNUSUAL
from ..engines import Declined
from ..records import steps
from ..records.steps import Api, Color, Size, Steps
from .mechanics import is_from_script

Translator = Callable[..., Steps]

RESIZE_NEEDS = ("torchvision.transforms.functional._compute_resized_output_size",)

_LARGEST_FLOAT32 = 3e38
V2_TAKES_NAMES = "str" in str(v2.resize.__annotations__.get("interpolation"))
_V2_HAS_LANCZOS = "LANCZOS" in inspect.unwrap(v2.resize_image).__code__.co_names  # for tensors


def translate(translator: Translator, subject: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Steps:
    try:
        return translator(subject, *args, **kwargs)
    except TypeError as error:
        if is_from_script(error):
            raise
        raise Declined(UNUSUAL) from None  # they do not fit the signature, which stock code will say better


def require(condition: object, reason: str = UNUSUAL) -> None:
    if not condition:
        raise Declined(reason)


def is_number(value: Any) -> bool:
    return isinstance(value, (int, float)) and abs(value) < _LARGEST_FLOAT32


def numbers(values: Any, count: int, kind: Any = (int, float)) -> tuple[Any, ...]:
    """`count` numbers, from that many or from one."""
    values = tuple(values) if isinstance(values, (tuple, list)) else (values,)
    require(len(values) in (1, count))
    for value in values:
        if not (isinstance(value, kind) and abs(value) < _LARGEST_FLOAT32):
            raise Declined(UNUSUAL)
    return values * (count // len(values))


def adjustment(
    step: Callable[[float], steps.Step], name: str, low: float = 0, high: float = math.inf
) -> Translator:
    def translator(size: Size, *args: Any, **kwargs: Any) -> Steps:
        values = (*args, *kwargs.values())
        require(
            len(values) == 1 and set(kwargs) <= {name} and is_number(values[0]) and low <= values[0] <= high
        )
        return (step(values[0]),)

    return translator


def constant(step: steps.Step) -> Translator:
    return lambda size: (step,)


def grayscale(size: Size, num_output_channels: Any = 1) -> Steps:
    require(isinstance(num_output_channels, int) and num_output_channels in (1, 3))
    return (steps.Grayscale(num_output_channels),)


def posterize(size: Size, bits: Any) -> Steps:
    require(isinstance(bits, int) and 1 <= bits <= 8)
    return (steps.Posterize(bits),)


def solarize(size: Size, threshold: Any) -> Steps:
    require(is_number(threshold))
    return (steps.Solarize(threshold),)


def gaussian_blur(api: Api, size: Size, kernel_size: Any, sigma: Any = None) -> Steps:
    require(isinstance(kernel_size, int) or len(kernel_size) == 2)
    sizes = numbers(kernel_size, 2, int)
    sigmas = tuple(side * 0.15 + 0.35 for side in sizes) if sigma is None else numbers(sigma, 2)
    require(all(side > 0 and side % 2 for side in sizes) and min(sigmas) > 1e-6)
    return (steps.GaussianBlur(sizes, sigmas, api),)


def _padding(padding: Any, padding_mode: Any, color: Color) -> Steps:
    is_pair = isinstance(padding, (tuple, list)) and len(padding) == 2
    left, top, right, bottom = numbers(padding, 2, int) * 2 if is_pair else numbers(padding, 4, int)
    require(bool not in map(type, (left, top, right, bottom)))
    require(min(left, top, right, bottom) >= 0, "negative padding")
    require(padding_mode in ("constant", "edge", "reflect", "symmetric"))
    return (steps.Pad(left, top, right, bottom, padding_mode, color),)


def pad(size: Size, padding: Any, fill: Any = 0, padding_mode: Any = "constant") -> Steps:
    color = numbers(0 if fill is None else fill, 3)
    require(
        all(0 <= value <= 255 and value == int(value) for value in color), "a fill that is not whole levels"
    )
    return _padding(padding, padding_mode, (int(color[0]), int(color[1]), int(color[2])))


def crop(size: Size, top: Any, left: Any, height: Any, width: Any) -> Steps:
    numbers((top, left, height, width), 4, int)
    inside = 0 <= top < top + height <= size[0] and 0 <= left < left + width <= size[1]
    require(inside, "the box is empty or leaves the image")
    return (steps.Crop(height, width, top, left),)


def center_crop(size: Size, output_size: Any) -> Steps:
    height, width = numbers(output_size, 2, int)
    return crop(size, round((size[0] - height) / 2), round((size[1] - width) / 2), height, width)


def five_crop(image_size: Size, size: Any) -> Steps:
    """Five separate results, not a sequence: the corners in reading order, then the centre."""
    height, width = numbers(size, 2, int)
    tops, lefts = (0, image_size[0] - height), (0, image_size[1] - width)
    corners = [crop(image_size, top, left, height, width)[0] for top in tops for left in lefts]
    return (*corners, *center_crop(image_size, size))


def interpolation_name(interpolation: Any) -> Any:
    return interpolation.value if isinstance(interpolation, InterpolationMode) else interpolation


def _resize(
    image_size: Size, size: Any, interpolation: Any, max_size: Any, antialias: Any, api: Api
) -> Steps:
    wanted = list(size) if isinstance(size, (tuple, list)) else [size]
    require(min(numbers(wanted, 2, int)) > 0 and isinstance(antialias, bool))
    require(max_size is None or (isinstance(max_size, int) and len(wanted) == 1 and max_size > wanted[0]))
    mode = interpolation_name(interpolation)
    is_lanczos = mode == "lanczos" and api == "v2" and antialias and _V2_HAS_LANCZOS
    require(is_lanczos or mode in ("nearest", "nearest-exact", "bilinear", "bicubic"))
    height, width = v1._compute_resized_output_size(image_size, wanted, max_size)
    require(min(height, width) > 0)
    return (steps.Resize(height, width, mode, antialias, api),) if (height, width) != image_size else ()


def resize_v1(image_size: Size, size: Any, interpolation: Any = "bilinear", antialias: Any = True) -> Steps:
    return _resize(image_size, size, interpolation, None, antialias, "v1")


def resize_v2(
    image_size: Size, size: Any, interpolation: Any = "bilinear", max_size: Any = None, antialias: Any = None
) -> Steps:
    require(V2_TAKES_NAMES or not isinstance(interpolation, str))
    if type(interpolation) in (int, Image.Resampling):
        interpolation = FILTER_NAMES.get(interpolation)
    return _resize(image_size, size, interpolation, max_size, antialias, "v2")


def resized_crop_v2(
    image_size: Size,
    top: Any,
    left: Any,
    height: Any,
    width: Any,
    size: Any,
    interpolation: Any = "bilinear",
    antialias: Any = None,
) -> Steps:
    cropping = crop(image_size, top, left, height, width)
    return cropping + resize_v2((height, width), size, interpolation, None, antialias)


def _for_masks(interpolation: Any) -> InterpolationMode:
    """Releases disagree on whether a mask follows 'nearest-exact', and on which values they check."""
    require(V2_TAKES_NAMES or not isinstance(interpolation, str))
    require(interpolation_name(interpolation) in ("nearest", "bilinear", "bicubic"))
    return InterpolationMode.NEAREST


def resize_mask(
    image_size: Size, size: Any, *, interpolation: Any, max_size: Any = None, antialias: Any = None
) -> Steps:
    return resize_v2(image_size, size, _for_masks(interpolation), max_size, False)


def resized_crop_mask(
    image_size: Size, *box: Any, interpolation: Any, antialias: Any = None, **others: Any
) -> Steps:
    return resized_crop_v2(
        image_size, *box, **{**others, "interpolation": _for_masks(interpolation), "antialias": False}
    )


def of_size(translator: Translator) -> Translator:
    """Adapts a function above to tensors. Those below need more than the size, and take the tensor."""
    return lambda tensor, *args, **kwargs: translator(tuple(tensor.shape[-2:]), *args, **kwargs)


def fill_color(tensor: torch.Tensor, fill: Any) -> Color:
    """A gray image's one value stands for all three."""
    red, green, blue = (numbers(0 if fill is None else fill, tensor.shape[-3]) * 3)[:3]
    return red, green, blue


def pad_v1(tensor: torch.Tensor, padding: Any, fill: Any = 0, padding_mode: Any = "constant") -> Steps:
    require(not isinstance(fill, (tuple, list)))
    return pad_v2(tensor, padding, fill, padding_mode)


def pad_v2(tensor: torch.Tensor, padding: Any, fill: Any = None, padding_mode: Any = "constant") -> Steps:
    require(padding_mode == "constant" or not isinstance(fill, (tuple, list)) or len(fill) == 1)
    return _padding(padding, padding_mode, fill_color(tensor, fill))


def _to_dtype(tensor: torch.Tensor, dtype: Any, scale: Any, api: Api) -> Steps:
    require(isinstance(dtype, torch.dtype) and isinstance(scale, bool))
    if dtype == tensor.dtype:
        return ()
    require(
        dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64), "a conversion to integers"
    )
    return (steps.ToDtype(dtype, scale, api),)


def convert_image_dtype(tensor: torch.Tensor, dtype: Any = torch.float) -> Steps:
    return _to_dtype(tensor, dtype, True, "v1")


def to_dtype(tensor: torch.Tensor, dtype: Any = torch.float, scale: Any = False) -> Steps:
    return _to_dtype(tensor, dtype, scale, "v2")


def _listed(values: Any) -> tuple[Any, ...]:
    """timm gives its statistics as tensors, and others as arrays."""
    if type(values) in (list, tuple):
        return tuple(values)
    if isinstance(values, np.ndarray):  # torch refuses or warns of any other kind
        is_plain = values.dtype.kind in "fi" and values.dtype.isnative and values.flags.writeable
        require(values.ndim == 1 and is_plain and values.flags.c_contiguous)
        return tuple(values.tolist())
    if type(values) is torch.Tensor and values.is_cpu and not values.requires_grad:
        require(values.ndim == 1)
        return tuple(values.tolist())
    require(is_number(values))
    return (values,)


@lru_cache(maxsize=16)
def _normalize(api: Api, channels: int, inplace: bool, mean: tuple[Any, ...], std: tuple[Any, ...]) -> Steps:
    means, stds = numbers(mean, channels), numbers(std, channels)
    require(min(map(abs, stds)) > 1e-6)  # not zero in any float type
    return (steps.Normalize(means, stds, inplace, api),)


def normalize_channels(api: Api, channels: int, mean: Any, std: Any, inplace: bool) -> Steps:
    mean, std = _listed(mean), _listed(std)
    try:
        return _normalize(api, channels, inplace, mean, std)
    except TypeError:  # nested lists cannot be hashed
        raise Declined(UNUSUAL) from None


def normalize(api: Api, tensor: torch.Tensor, mean: Any, std: Any, inplace: Any = False) -> Steps:
    require(tensor.dtype.is_floating_point)
    return normalize_channels(api, tensor.shape[-3], mean, std, bool(inplace))


def erase(tensor: torch.Tensor, i: Any, j: Any, h: Any, w: Any, v: Any, inplace: Any = False) -> Steps:
    channels, height, width = tensor.shape[-3:]
    crop((height, width), i, j, h, w)
    require(type(v) is torch.Tensor and v.is_cpu and v.dtype == torch.float32 and not v.requires_grad)
    require(v.shape in ((1, 1, 1), (channels, 1, 1), (channels, h, w)))
    return (steps.Erase(i, j, h, w, v.clone(memory_format=torch.contiguous_format).numpy(), bool(inplace)),)
