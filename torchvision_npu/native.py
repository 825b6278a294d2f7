"""Loads the C core, which an installation may lack."""

from __future__ import annotations

from .reasons import Cure, Reason

MISSING: str = ""  # why there is no core
CURE = (
    "For full speed install a C compiler and libjpeg-turbo's headers "
    "(apt install gcc libjpeg-dev, or yum install gcc libjpeg-turbo-devel), "
    "then install torchvision_npu again with pip's --force-reinstall --no-deps --no-cache-dir"
)

try:
    import torchvision_npu._core as core
except ModuleNotFoundError:
    core, MISSING = None, Reason("the C core was not built", Cure.INSTALL_CORE)  # type: ignore[assignment]
except ImportError as error:
    core, MISSING = None, Reason(f"the C core does not load ({error})", Cure.INSTALL_CORE)  # type: ignore[assignment]

# Pillow's numbers for its filters, which the core shares.
FILTERS = {"nearest": 0, "lanczos": 1, "bilinear": 2, "bicubic": 3, "box": 4, "hamming": 5}
DEPTHS = {1: 1, 3: 4}  # a pixel's bytes, by its channels, in Pillow's memory as in the core's
