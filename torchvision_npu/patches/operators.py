"""Registers NPU kernels for torchvision's operators. They are imported by the first call."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Callable

import torch

from .mechanics import Patch, resolve

_NEEDS = (
    "torch._C._dispatch_has_kernel_for_dispatch_key",
    "torch._C._DisableAutocast",
    "torch._disable_dynamo",
)


@dataclass
class Kernel(Patch):
    """Gives the operator at `path` a kernel for a dispatch key. `make` takes the operator's name."""

    key: str = "PrivateUse1"

    def apply(self) -> None:
        for need in _NEEDS:
            resolve(need)
        name = self.path.rpartition(".")[2]
        getattr(torch.ops.torchvision, name)  # AttributeError if torchvision was built without it
        # Either this one, or that of a library which knows the device better.
        if torch._C._dispatch_has_kernel_for_dispatch_key(f"torchvision::{name}", self.key):
            return
        library = torch.library.Library("torchvision", "IMPL")
        library.impl(name, self.make(name), self.key)
        # Where torch has no `_destroy`, dropping the last reference unregisters.
        self._undo = lambda: getattr(library, "_destroy", lambda: None)()


def _computing(name: str) -> Callable[..., Any]:
    def kernel(*args: Any) -> Any:
        from ..ops._detection import KERNELS

        return KERNELS[name](*args)

    return kernel


def _autocasting(name: str) -> Callable[..., Any]:
    def kernel(*args: Any) -> Any:
        from ..ops._detection import in_float32

        return in_float32(name, *args)

    return kernel


def _kernels() -> Iterator[Patch]:
    for name in "nms", "roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool", "deform_conv2d":
        path = f"torch.ops.torchvision.{name}"
        yield Kernel(path, _computing, "Adds a kernel for NPU tensors", is_addition=True)
        purpose = "Computes in float32 under `torch.autocast('npu')`"
        yield Kernel(path, _autocasting, purpose, is_addition=True, key="AutocastPrivateUse1")
        if name != "nms":
            path = f"torch.ops.torchvision._{name}_backward"
            yield Kernel(path, _computing, "Adds a kernel for NPU tensors", is_addition=True)


PATCHES: list[Patch] = list(_kernels())
