"""Loads the C core, which an installation may lack, and copies Pillow's pixels into it."""

from __future__ import annotations

from PIL import Image

MISSING = ""  # why there is no core
CURE = (
    "For full speed install a C compiler and libjpeg-turbo's headers "
    "(apt install gcc libjpeg-dev, or yum install gcc libjpeg-turbo-devel), "
    "then install torchvision_npu again with pip's --force-reinstall --no-deps --no-cache-dir"
)

try:
    import torchvision_npu.engines.host._core as core
except ModuleNotFoundError:
    core, MISSING = None, "the C core was not built"  # type: ignore[assignment]
except ImportError as error:
    core, MISSING = None, f"the C core does not load ({error})"  # type: ignore[assignment]

# Pillow's numbers for its filters, which the core shares.
FILTERS = {"nearest": 0, "lanczos": 1, "bilinear": 2, "bicubic": 3, "box": 4, "hamming": 5}
DEPTHS = {1: 1, 3: 4}  # a pixel's bytes, by its channels, in Pillow's memory as in the core's


def copied(picture: core.Picture) -> core.Picture:
    return core.Picture(picture.tobytes(), *picture.size, DEPTHS[picture.channels])


def from_pillow(image: Image.Image, box: tuple[int, int, int, int] | None = None) -> core.Picture:
    """A copy of a loaded RGB, L or P image, or of (left, top, width, height) within it."""
    left, top, width, height = box or (0, 0, *image.size)
    depth = DEPTHS[len(image.mode)]
    try:
        # From Pillow 11.2, an image that owns one block of unpadded rows lends it, which spares two copies.
        is_dense = not image.readonly and Image.core.get_alignment() <= depth
        lent = core.borrow(image.im.__arrow_c_array__(), *image.size, depth) if is_dense else None
    except (AttributeError, ValueError):
        lent = None
    if lent:
        return copied(lent.crop(left, top, width, height))
    part = image.crop((left, top, left + width, top + height)) if box else image
    return core.Picture(part.tobytes("raw", "RGBX" if depth == 4 else image.mode), width, height, depth)
