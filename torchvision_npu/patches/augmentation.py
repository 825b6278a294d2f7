"""v1's automatic augmentations rebuild their table of magnitudes for every image. This keeps it."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import torch
from torchvision.transforms import autoaugment

from .. import originals, settings
from . import tensors
from .mechanics import Patch, intercepting

_CLASSES = ("AutoAugment", "RandAugment", "TrivialAugmentWide", "AugMix")
# The table is made with these functions of torch's, and a replaced `forward` might edit it.
_are_originals = originals.watching(
    autoaugment,
    {
        **{f"torch.{name}": "torch" for name in ("arange", "linspace", "tensor")},
        **{f"{name}.forward": autoaugment.__name__ for name in _CLASSES},
    },
)


@lru_cache(maxsize=64, typed=True)
def _table(original: Any, augment: Any, dtype: torch.dtype, all_ops: Any, *args: Any) -> Any:
    """`dtype` and AugMix's `all_ops` are here for the key: the table depends on them."""
    return original(augment, *args)


def _is_customised(original: Any, augment: Any) -> bool:
    """A subclass, or a wrapper on either side of this patch, may edit the table or vary it."""
    return (
        type(augment).__module__ != autoaugment.__name__
        or original.__globals__ is not vars(autoaugment)
        or getattr(augment._augmentation_space, "__wrapped__", None) is not original
        or hasattr(type(augment), "all_ops")  # the key has only the instance's own value
        or not _are_originals()
    )


@intercepting
def _keeping_table(original: Any, augment: Any, *args: Any, **kwargs: Any) -> Any:
    if settings.backend() != "npu" or tensors.is_in_mode() or kwargs or _is_customised(original, augment):
        return original(augment, *args, **kwargs)
    return dict(_table(original, augment, torch.get_default_dtype(), vars(augment).get("all_ops"), *args))


PATCHES = [
    Patch(
        f"{autoaugment.__name__}.{name}._augmentation_space",
        _keeping_table,
        "Keeps its table of magnitudes",
        needs=(*tensors.NEEDS, *originals.NEEDS),
    )
    for name in _CLASSES
]
