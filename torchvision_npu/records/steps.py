"""The vocabulary: what one transform call does, as a small frozen value that an engine can run.

Sizes are (height, width). A step recorded from a PIL image has Pillow's arithmetic, and one recorded from a
tensor has torch's; the two differ for most operations. `api` tells which of torchvision's two sets of
functionals was called, where they round differently.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeVar

if TYPE_CHECKING:
    import numpy as np
    import torch

Size = tuple[int, int]
Api = Literal["v1", "v2"]
Color = tuple[float, float, float]
StepT = TypeVar("StepT", bound="Step")

PILLOW, TORCH = "Pillow", "torch"


@dataclass(frozen=True, eq=False)
class Step:
    """Each trait permits a shortcut, so a step that declares none is merely slow."""

    arithmetic: str = field(default=PILLOW, init=False)
    has_alpha: bool = field(default=False, init=False)  # its picture's fourth byte is alpha, and not spare
    rounding: Any = field(default=None, init=False)  # the installed torch's, once it is known

    operation: ClassVar[str]  # the name in profiles
    selects_pixels: ClassVar[bool] = False  # it drops or reorders pixels, and changes none
    is_pointwise: ClassVar[bool] = False  # it changes each pixel in a way that no other pixel decides
    converts_values: ClassVar[bool] = False  # a tensor's value depends only on the old one and its channel
    commutes_with_flip: ClassVar[bool] = False
    flipped_axis: ClassVar[int | None] = None
    handles_alpha: ClassVar[bool] = False
    is_recorded_on_tensors: ClassVar[bool] = False  # a deferred tensor stays deferred through it

    def replace(self: StepT, **changes: Any) -> StepT:
        """`dataclasses.replace` would reset the fields above."""
        step = object.__new__(type(self))
        vars(step).update(vars(self), **changes)
        return step

    @property
    def keeps_values(self) -> bool:
        """Whether it never mixes or changes values, and so suits a palette's indices."""
        return self.selects_pixels or getattr(self, "interpolation", None) == "nearest"

    def size_after(self, size: Size) -> Size:
        return size

    def dtype_after(self, dtype: torch.dtype) -> torch.dtype:
        return dtype

    def channels_after(self, channels: int) -> int:
        return channels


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
    selects_pixels = is_recorded_on_tensors = handles_alpha = True
    top: int
    left: int


@dataclass(frozen=True)
class Resize(_Resizing):
    operation = "resize"
    is_recorded_on_tensors = handles_alpha = True
    interpolation: str  # a value of torchvision's InterpolationMode
    antialias: bool = True
    api: Api = "v1"
    reads_view: bool = False  # stock's tensor has gaps between its rows, which decide the result's strides


@dataclass(frozen=True)
class ResizeBox(_Resizing):
    """Pillow's resize of a box. Unlike a crop and a resize, it also weighs the pixels around the box."""

    operation = "resize"
    handles_alpha = True
    interpolation: str
    box: tuple[float, float, float, float]  # left, top, right, bottom


@dataclass(frozen=True)
class Reduce(Step):
    """The mean of each block of pixels."""

    operation = "reduce"
    handles_alpha = True
    across: int
    down: int

    def size_after(self, size: Size) -> Size:
        return -(-size[0] // self.down), -(-size[1] // self.across)


@dataclass(frozen=True)
class _Flip(Step):
    selects_pixels = commutes_with_flip = is_recorded_on_tensors = handles_alpha = True


class HorizontalFlip(_Flip):
    operation = "hflip"
    flipped_axis = -1


class VerticalFlip(_Flip):
    operation = "vflip"
    flipped_axis = -2


@dataclass(frozen=True)
class Transpose(Step):
    """Swaps rows and columns. With a flip it makes a quarter turn."""

    operation = "transpose"
    selects_pixels = handles_alpha = True

    def size_after(self, size: Size) -> Size:
        return size[1], size[0]


@dataclass(frozen=True)
class Pad(Step):
    operation = "pad"
    handles_alpha = True
    left: int
    top: int
    right: int
    bottom: int
    mode: str
    fill: Color
    fill_alpha: int = 255  # or the spare byte

    def size_after(self, size: Size) -> Size:
        return size[0] + self.top + self.bottom, size[1] + self.left + self.right

    def reflection_fits(self, size: Size) -> bool:
        """Whether it mirrors less than the whole image, if it mirrors at all."""
        return self.mode in ("constant", "edge") or (
            max(self.left, self.right) < size[1] and max(self.top, self.bottom) < size[0]
        )


@dataclass(frozen=True)
class Warp(_Resizing):
    """Maps output to input as Pillow does, from the top left corner, with pixel centres on the halves."""

    operation = "warp"
    matrix: tuple[float, ...]  # 6 coefficients, or 8 for a perspective
    interpolation: str
    fill: Color
    fill_alpha: int = 255  # the spare byte


@dataclass(frozen=True)
class _Recoloring(Step):
    """Leaves every pixel in its place."""

    commutes_with_flip = True


@dataclass(frozen=True)
class _Adjustment(_Recoloring):
    factor: float


class Brightness(_Adjustment):
    operation = "adjust_brightness"
    is_pointwise = True


class Contrast(_Adjustment):
    operation = "adjust_contrast"


class Saturation(_Adjustment):
    operation = "adjust_saturation"


class Hue(_Adjustment):
    operation = "adjust_hue"


class Sharpness(_Adjustment):
    operation = "adjust_sharpness"


@dataclass(frozen=True)
class Grayscale(_Recoloring):
    operation = "rgb_to_grayscale"
    channels: int

    def channels_after(self, channels: int) -> int:
        return self.channels


class GrayToRgb(_Recoloring):
    operation = "gray_to_rgb"

    def channels_after(self, channels: int) -> int:
        return 3


@dataclass(frozen=True)
class ConvertAlpha(_Recoloring):
    """Pillow's `convert` between two modes of four bytes."""

    operation = "convert"
    is_pointwise = True
    before: str
    after: str


@dataclass(frozen=True)
class Band(_Recoloring):
    operation = "getchannel"
    is_pointwise = True
    byte: int  # of a pixel's four

    def channels_after(self, channels: int) -> int:
        return 1


@dataclass(frozen=True)
class ApplyPalette(_Recoloring):
    operation = "apply_palette"
    is_pointwise = True
    colors: bytes  # 256, of four bytes each

    def channels_after(self, channels: int) -> int:
        return 3


@dataclass(frozen=True)
class AlphaComposite(_Recoloring):
    """Over a background of one colour."""

    operation = "alpha_composite"
    is_pointwise = handles_alpha = True
    color: tuple[int, ...]  # with its alpha


@dataclass(frozen=True)
class Posterize(_Recoloring):
    operation = "posterize"
    is_pointwise = True
    bits: int


@dataclass(frozen=True)
class Solarize(_Recoloring):
    operation = "solarize"
    is_pointwise = True
    threshold: float


@dataclass(frozen=True)
class LookUp(_Recoloring):
    """Pillow's `point`."""

    operation = "point"
    is_pointwise = True
    tables: bytes  # 256 levels for each channel


class Invert(_Recoloring):
    operation = "invert"
    is_pointwise = True


class Autocontrast(_Recoloring):
    operation = "autocontrast"


class Equalize(_Recoloring):
    operation = "equalize"


@dataclass(frozen=True)
class GaussianBlur(Step):
    """It does not commute with a flip, which would change the order of its sums."""

    operation = "gaussian_blur"
    kernel_size: tuple[int, int]  # (x, y), as in torchvision
    sigma: tuple[float, float]
    api: Api
    weights: bytes = field(default=b"", repr=False)  # for an image: the 2-D kernel, in float32


@dataclass(frozen=True)
class BoxBlur(_Recoloring):
    """Pillow's `ImageFilter.GaussianBlur`, which is three box blurs along each axis."""

    operation = "box_blur"
    radius: tuple[float, float]  # (x, y)


class _Conversion(Step):
    arithmetic = TORCH
    converts_values = commutes_with_flip = is_recorded_on_tensors = True


@dataclass(frozen=True)
class _Cast(_Conversion):
    dtype: torch.dtype

    def dtype_after(self, dtype: torch.dtype) -> torch.dtype:
        return self.dtype


class ToTensor(_Cast):
    """uint8 to contiguous floats in [0, 1]."""

    operation = "to_tensor"


@dataclass(frozen=True)
class ToDtype(_Cast):
    operation = "to_dtype"
    scale: bool
    api: Api


@dataclass(frozen=True)
class Normalize(_Conversion):
    operation = "normalize"
    mean: tuple[float, ...]  # one for each channel
    std: tuple[float, ...]
    inplace: bool = False
    api: Api = "v2"  # they differ only in the strides of a single channel


@dataclass(frozen=True, eq=False)
class Erase(Step):
    operation, arithmetic = "erase", TORCH
    is_recorded_on_tensors = True
    top: int
    left: int
    height: int
    width: int
    value: np.ndarray  # not a tensor, which would cost a shared-memory file to send from a worker
    inplace: bool = False


Steps = tuple[Step, ...]


def dtype_after(steps: Steps, dtype: torch.dtype) -> torch.dtype:
    for step in steps:
        dtype = step.dtype_after(dtype)
    return dtype
