"""Defines operators in the `torchvision_npu` namespace, with the calls that torch 2.1 already has."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch.autograd.forward_ad import unpack_dual

_library = torch.library.Library("torchvision_npu", "DEF")


def define(
    schema: str, kernel: Callable[..., Any], meta: Callable[..., Any], recording: Callable[..., Any]
) -> Any:
    """`recording` takes the calls that need a gradient. A schema with defaults would hide arguments."""
    name = _library.define(schema)
    operator = getattr(torch.ops.torchvision_npu, name).default

    def autograd(*args: Any) -> Any:
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        # torch would take the missing tangent for zero.
        if any(unpack_dual(tensor).tangent is not None for tensor in tensors):
            raise RuntimeError(f"{name} has no forward-mode derivative")
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            return recording(*args)
        with torch._C._AutoDispatchBelowAutograd():
            return operator(*args)

    _library.impl(name, kernel, "CompositeExplicitAutograd")
    _library.impl(name, meta, "Meta")
    _library.impl(name, autograd, "Autograd")
    return operator
