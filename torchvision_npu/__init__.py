"""Faster torchvision image loading with the same results.

import torchvision, torchvision_npu
torchvision.set_image_backend("npu")
"""

from importlib import import_module as _import_module
from typing import Any as _Any

import torchvision

from .deferred.loading import open_image
from .loader.iterator import keep_on_cpu
from .patches.table import patch, unpatch
from .report import profile

__version__ = "0.3.0"
__all__ = [
    "get_image_backend",
    "keep_on_cpu",
    "open_image",
    "patch",
    "profile",
    "set_image_backend",
    "unpatch",
]


def set_image_backend(backend: str) -> None:
    """The same as `torchvision.set_image_backend`."""
    torchvision.set_image_backend(backend)


def get_image_backend() -> str:
    """The same as `torchvision.get_image_backend`."""
    return torchvision.get_image_backend()


def __getattr__(name: str) -> _Any:
    """These load on first use, which keeps the import quick."""
    if name in ("ops", "testing"):
        return _import_module(f".{name}", __name__)
    if name == "read_frames":
        return _import_module(".video", __name__).read_frames
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


patch()
