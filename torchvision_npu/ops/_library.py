"""Defines operators in the `torchvision_npu` namespace, with the calls that torch 2.1 already has."""

from __future__ import annotations

from typing import Any, Callable

import torch

_library = torch.library.Library("torchvision_npu", "DEF")


def define(
    schema: str, kernel: Callable[..., Any], meta: Callable[..., Any], recording: Callable[..., Any]
) -> Any:
    """`recording` takes the calls that need a gradient. A schema with defaults would hide arguments."""
    name = _library.define(schema)
    operator = getattr(torch.ops.torchvision_npu, name).default

    def autograd(*args: Any) -> Any:
        if torch.is_grad_enabled() and any(
            isinstance(arg, torch.Tensor) and arg.requires_grad for arg in args
        ):
            return recording(*args)
        with torch._C._AutoDispatchBelowAutograd():
            return operator(*args)

    _library.impl(name, kernel, "CompositeExplicitAutograd")
    _library.impl(name, meta, "Meta")
    _library.impl(name, autograd, "Autograd")
    return operator
