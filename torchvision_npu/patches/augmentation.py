"""v1's automatic augmentations rebuild their table of magnitudes for every image. This keeps it."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import torch
from torchvision.transforms import autoaugment

from .. import settings
from .mechanics import Patch, intercepting

_CLASSES = ("AutoAugment", "RandAugment", "TrivialAugmentWide", "AugMix")


@lru_cache(maxsize=64)
def _table(original: Any, augment: Any, dtype: torch.dtype, all_ops: Any, *args: Any) -> Any:
    """`dtype` and AugMix's `all_ops` are here for the key: the table depends on them."""
    return original(augment, *args)


@intercepting
def _keeping_table(original: Any, augment: Any, *args: Any, **kwargs: Any) -> Any:
    is_subclass = type(augment).__module__ != autoaugment.__name__  # which may edit the table
    has_default_device = torch._C._len_torch_function_stack() > 0
    if settings.backend() != "npu" or is_subclass or has_default_device or kwargs:
        return original(augment, *args, **kwargs)
    return dict(_table(original, augment, torch.get_default_dtype(), vars(augment).get("all_ops"), *args))


PATCHES = [
    Patch(
        f"{autoaugment.__name__}.{name}._augmentation_space", _keeping_table, "Keeps its table of magnitudes"
    )
    for name in _CLASSES
]
