"""The vocabulary: what one transform call does, as a small frozen value that an engine can run.

Sizes are (height, width). A step recorded from a PIL image keeps Pillow's meaning, and one recorded
from a tensor keeps torchvision's tensor meaning; the two differ for most operations. `api` tells which
of torchvision's two sets of functionals was called, where they round differently.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal

if TYPE_CHECKING:
    import numpy as np
    import torch

Size = tuple[int, int]
Api = Literal["v1", "v2"]
Color = tuple[float, float, float]


class Step:
    operation: ClassVar[str]  # the name in profiles

    def size_after(self, size: Size) -> Size:
        return size


@dataclass(frozen=True)
class _Resizing(Step):
    height: int
    width: int

    def size_after(self, size: Size) -> Size:
        return self.height, self.width


@dataclass(frozen=True)
class Crop(_Resizing):
    """The box lies inside the image."""

    operation = "crop"
    top: int
    left: int


@dataclass(frozen=True)
class Resize(_Resizing):
    operation = "resize"
    interpolation: str  # a value of torchvision's InterpolationMode
    antialias: bool = True
    api: Api = "v1"


@dataclass(frozen=True)
class HorizontalFlip(Step):
    operation = "hflip"


@dataclass(frozen=True)
class VerticalFlip(Step):
    operation = "vflip"


@dataclass(frozen=True)
class Pad(Step):
    operation = "pad"
    left: int
    top: int
    right: int
    bottom: int
    mode: str
    fill: Color

    def size_after(self, size: Size) -> Size:
        return size[0] + self.top + self.bottom, size[1] + self.left + self.right


@dataclass(frozen=True)
class Warp(_Resizing):
    """Maps output to input as Pillow does, from the top left corner, with pixel centres on the halves."""

    operation = "warp"
    matrix: tuple[float, ...]  # 6 coefficients, or 8 for a perspective
    interpolation: str
    fill: Color


@dataclass(frozen=True)
class _Adjustment(Step):
    factor: float


class Brightness(_Adjustment):
    operation = "adjust_brightness"


class Contrast(_Adjustment):
    operation = "adjust_contrast"


class Saturation(_Adjustment):
    operation = "adjust_saturation"


class Hue(_Adjustment):
    operation = "adjust_hue"


class Sharpness(_Adjustment):
    operation = "adjust_sharpness"


@dataclass(frozen=True)
class Grayscale(Step):
    operation = "rgb_to_grayscale"
    channels: int


@dataclass(frozen=True)
class Posterize(Step):
    operation = "posterize"
    bits: int


@dataclass(frozen=True)
class Solarize(Step):
    operation = "solarize"
    threshold: float


@dataclass(frozen=True)
class Invert(Step):
    operation = "invert"


@dataclass(frozen=True)
class Autocontrast(Step):
    operation = "autocontrast"


@dataclass(frozen=True)
class Equalize(Step):
    operation = "equalize"


@dataclass(frozen=True)
class GaussianBlur(Step):
    operation = "gaussian_blur"
    kernel_size: tuple[int, int]  # (x, y), as in torchvision
    sigma: tuple[float, float]


@dataclass(frozen=True)
class ToTensor(Step):
    """uint8 to contiguous floats in [0, 1]."""

    operation = "to_tensor"
    dtype: torch.dtype


@dataclass(frozen=True)
class ToDtype(Step):
    operation = "to_dtype"
    dtype: torch.dtype
    scale: bool
    api: Api


@dataclass(frozen=True)
class Normalize(Step):
    operation = "normalize"
    mean: tuple[float, ...]  # one for each channel
    std: tuple[float, ...]
    inplace: bool = False


@dataclass(frozen=True, eq=False)
class Erase(Step):
    operation = "erase"
    top: int
    left: int
    height: int
    width: int
    value: np.ndarray  # not a tensor, which would cost a shared-memory file to send from a worker
    inplace: bool = False


Steps = tuple[Step, ...]

# Steps that only choose pixels, and steps whose result depends only on a value and its channel.
# The two kinds commute.
SELECTING = (Crop, HorizontalFlip, VerticalFlip)
PER_VALUE = (ToTensor, ToDtype, Normalize)
