"""Whether torch is compiling or autocasting, which its releases tell in different ways."""

from __future__ import annotations

from typing import Callable

import torch

is_compiling: Callable[[], bool] = getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling


def is_autocasting() -> bool:
    if hasattr(torch, "get_autocast_dtype"):  # since torch 2.4, which warns of the older call
        return torch.is_autocast_enabled("cpu")
    return torch.is_autocast_cpu_enabled()
