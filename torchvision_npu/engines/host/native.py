"""Loads the C core, which an installation may lack, and moves pixels between it and Pillow."""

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


def from_pillow(image: Image.Image) -> core.Picture:
    return core.Picture(image.tobytes("raw", "RGBX"), *image.size)


def to_pillow(picture: core.Picture) -> Image.Image:
    return Image.frombytes("RGB", picture.size, picture.tobytes(), "raw", "RGBX")
