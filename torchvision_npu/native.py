"""Loads the C core, which an installation may lack."""

from __future__ import annotations

from contextlib import suppress

from .reasons import Cure, Reason

MISSING: str = ""  # why there is no core
_REINSTALL = "then install torchvision_npu again with pip's --force-reinstall --no-deps --no-cache-dir"
CURE = (
    "For full speed install the manylinux wheel. Or install a C compiler and the headers "
    "(apt install gcc python3-dev libjpeg-dev libdeflate-dev libwebp-dev, "
    f"or yum install gcc python3-devel libjpeg-turbo-devel libwebp-devel), {_REINSTALL}"
)


def cure_for(library: str) -> str:
    return f"Install its headers (apt install {library}-dev, or yum install {library}-devel), {_REINSTALL}"


# Later requests for a library by name get the copy that was loaded first, and that must not be the core's.
with suppress(ImportError):
    import PIL._imaging
    import PIL._webp  # noqa: F401

try:
    import torchvision_npu._core as core
except ModuleNotFoundError:
    core, MISSING = None, Reason("the C core was not built", Cure.INSTALL_CORE)  # type: ignore[assignment]
except ImportError as error:
    core, MISSING = None, Reason(f"the C core does not load ({error})", Cure.INSTALL_CORE)  # type: ignore[assignment]

# Pillow's numbers for its filters, which the core shares.
FILTERS = {"nearest": 0, "lanczos": 1, "bilinear": 2, "bicubic": 3, "box": 4, "hamming": 5}
DEPTHS = {1: 1, 3: 4}  # a pixel's bytes, by its channels, in Pillow's memory as in the core's
