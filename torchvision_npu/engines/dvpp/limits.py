"""What DVPP takes. Each limit sits beside the reason that `profile()` gives when a call breaks it.

docs/dvpp-support.md is generated from these tables. Sizes in sentences are width x height.
"""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

import torch

from ... import settings
from ...reasons import Cure, Reason
from ...records.steps import Size
from ...sources.jpeg_header import Jpeg
from .. import Declined
from . import warps

FEW_IMAGES = 4


class Call(NamedTuple):
    step: Any
    images: int
    channels: int
    size: Size
    dtype: torch.dtype

    @property
    def size_after(self) -> Size:
        return self.step.size_after(self.size)

    @property
    def is_float(self) -> bool:
        return self.dtype is torch.float32


class Limit(NamedTuple):
    reason: str
    holds: Callable[[Any], object]
    only_for_match: bool = False  # DVPP can run the call, but is not known to stay within the bound


class Coding(NamedTuple):
    functionals: str
    bound: float | None  # in levels from Pillow; None where a result only has to show the same picture
    limits: tuple[Limit, ...]


def _is_within(size: Size, smallest: Size, largest: Size) -> bool:
    return smallest[0] <= size[0] <= largest[0] and smallest[1] <= size[1] <= largest[1]


def _range(
    smallest: Size, largest: Size, applies: Callable[[Call], bool] | None = None, of: str = ""
) -> Limit:
    def holds(call: Call) -> bool:
        if applies and not applies(call):
            return True
        return _is_within(call.size, smallest, largest) and _is_within(call.size_after, smallest, largest)

    return Limit(f"{of}a size outside {smallest[1]}x{smallest[0]} to {largest[1]}x{largest[0]}", holds)


def _are_levels(values: Any, call: Call) -> bool:
    if call.is_float:
        return all(0 <= value <= 1 for value in values)
    return all(0 <= value <= 255 and value == int(value) for value in values)


def _shrinks(call: Call) -> bool:
    return call.step.height < call.size[0] or call.step.width < call.size[1]


EVERY_CALL = (
    Limit("a dtype other than uint8 and float32", lambda call: call.dtype in (torch.uint8, torch.float32)),
    Limit("a channel count other than 1 and 3", lambda call: call.channels in (1, 3)),
)
VIEW = "torchvision's crop is a view, which costs nothing"
OUTSIDE_UNIT_RANGE = "float values outside [0, 1]"

SMALL = _range((4, 6), (8192, 4096))
LARGE = _range((4, 6), (32768, 32768))
UINT8 = Limit("a float image", lambda call: not call.is_float)
COLOUR = Limit("a gray image", lambda call: call.channels == 3)
FEW = Limit(
    f"a batch of more than {FEW_IMAGES}, which torch does whole where DVPP needs a launch per image",
    lambda call: call.images <= FEW_IMAGES,
)
# torch flips uint8 on the AI CPU, which is slower than any number of launches.
FEW_FLOATS = Limit(
    f"a float batch of more than {FEW_IMAGES}, which torch does whole",
    lambda call: call.images <= FEW_IMAGES or not call.is_float,
)
FILL = Limit("a fill that is not a level of the image", lambda call: _are_levels(call.step.fill, call))
WEAKENS = Limit("a factor above 1, which magnifies DVPP's rounding", lambda call: call.step.factor <= 1, True)
UNMEASURED = Limit("no bound is known for DVPP's result", lambda call: False, True)

RESIZE = (
    LARGE,
    Limit(
        "an interpolation other than nearest, bilinear and bicubic",
        lambda call: call.step.interpolation in ("nearest", "bilinear", "bicubic"),
    ),
    Limit(
        "an output wider than 4096 from an input of 128x16 or less",
        lambda call: call.step.width <= 4096 or (call.size[0] > 16 and call.size[1] > 128),
    ),
    Limit(
        Reason("shrinking with antialiasing, which DVPP lacks", Cure.FAST),
        lambda call: not (call.step.antialias and call.step.interpolation == "bilinear" and _shrinks(call)),
        True,
    ),
    Limit(
        "antialiased bicubic, whose kernel differs from DVPP's",
        lambda call: not (call.step.antialias and call.step.interpolation == "bicubic"),
        True,
    ),
    Limit(
        "v2's bicubic on uint8, which on the CPU clips between its passes",
        lambda call: call.is_float or call.step.api != "v2" or call.step.interpolation != "bicubic",
        True,
    ),
)
PAD = (
    LARGE,
    FEW,
    FILL,
    Limit(
        "padding of 2048 or more",
        lambda call: max(call.step.left, call.step.top, call.step.right, call.step.bottom) < 2048,
    ),
    Limit("a reflection as large as the image", lambda call: call.step.reflection_fits(call.size)),
    Limit(
        "reflect or symmetric padding, which is untested on DVPP",
        lambda call: call.step.mode in ("constant", "edge"),
        True,
    ),
)
WARP = (
    UNMEASURED,
    LARGE,
    _range((6, 10), (8192, 4096), lambda call: len(call.step.matrix) == 8, "a perspective with "),
    _range((4, 6), (8192, 4096), lambda call: call.size_after != call.size, "an expanding rotation with "),
    FILL,
    Limit(
        "a singular matrix, or an expanded size that DVPP rounds differently",
        lambda call: warps.is_expressible(call.step, call.size),
    ),
)
ERASE = (
    SMALL,
    FEW,
    UINT8,
    Limit("erasing in place, where torch writes only the box", lambda call: not call.step.inplace),
    Limit(
        "a value that is not one colour in whole levels",
        lambda call: call.step.value.shape[1:] == (1, 1) and _are_levels(call.step.value.flat, call),
    ),
)
TO_FLOAT = Limit(
    "a conversion other than uint8 to float32 in [0, 1]",
    lambda call: not call.is_float and call.step.dtype is torch.float32 and getattr(call.step, "scale", True),
)
ABOVE_ZERO = Limit("a factor of 0", lambda call: call.step.factor > 1e-30)  # as a C float
NO_WRAPPING = Limit(
    "an int factor above 1 on uint8, with which v2's values wrap round",
    lambda call: call.is_float or not isinstance(call.step.factor, int) or call.step.factor <= 1,
)
KERNEL = Limit("a kernel larger than 5", lambda call: max(call.step.kernel_size) <= 5)
THRESHOLD = Limit("a threshold outside [0, 255]", lambda call: 0 <= call.step.threshold <= 255)

_SAMPLINGS = {((1, 1),), *(((across, down), (1, 1), (1, 1)) for across in (1, 2) for down in (1, 2))}

DECODE = Coding(
    "default_loader, decode_jpeg",
    0,
    (
        Limit(
            "a JPEG outside 32x32 to 16384x16384",
            lambda jpeg: _is_within(jpeg.size, (32, 32), (16384, 16384)),
        ),
        Limit("a JPEG that is not baseline", lambda jpeg: jpeg.is_baseline),
        Limit("a JPEG that is not YCbCr or gray", lambda jpeg: not jpeg.may_be_rgb),
        Limit(
            "chroma sampling other than 4:4:4, 4:2:2, 4:2:0 and 4:4:0",
            lambda jpeg: jpeg.sampling in _SAMPLINGS,
        ),
        Limit(
            "4:4:0 chroma, which DVPP rounds as an old libjpeg-turbo does",
            lambda jpeg: not jpeg.has_440_chroma,
            True,
        ),
        Limit("an EXIF rotation, which DVPP may or may not apply", lambda jpeg: jpeg.is_upright),
    ),
)


class Encoding(NamedTuple):
    channels: int
    size: Size
    quality: int

    @property
    def capacity(self) -> int:
        """The size of output buffer that the operator demands: 1.5 bytes a pixel, and headers."""
        height, width = (side + -side % 16 for side in self.size)
        needed = height * width * 3 // 2 + 768
        return needed + -needed % (2 << 20)


ENCODE = Coding(
    "encode_jpeg, write_jpeg",
    None,
    (
        Limit("a size outside 32x32 to 8192x8192", lambda job: _is_within(job.size, (32, 32), (8192, 8192))),
        Limit("an odd width or height", lambda job: not (job.size[0] % 2 or job.size[1] % 2)),
        Limit(
            "a quality above 90 on an image so large that noise could overflow DVPP's buffer",
            lambda job: job.quality <= 90 or job.capacity >= 3 * job.size[0] * job.size[1],
        ),
        Limit("a gray image, which DVPP may write as a colour file", lambda job: job.channels == 3, True),
    ),
)


def require(limits: tuple[Limit, ...], subject: Any) -> None:
    for reason, holds, only_for_match in limits:
        if not holds(subject) and not (only_for_match and settings.precision() == "fast"):
            raise Declined(reason)


def require_decodable(jpeg: Jpeg) -> None:
    require(DECODE.limits, jpeg)
