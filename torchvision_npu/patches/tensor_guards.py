"""What reads a tensor's memory without asking the tensor. Deferred tensors exist only behind these."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torchvision import tv_tensors

from ..deferred import tensor
from ..deferred.tensor import DeferredTensor, computed
from .mechanics import Group, Patch, standing_in


def _to_dlpack(original: Any) -> Any:
    return functools.wraps(original)(lambda tensor, **options: original(computed(tensor), **options))


def _data(original: Any) -> property:
    stock: Any = original or torch.Tensor.data
    return property(stock.__get__, lambda self, value: stock.__set__(self, computed(value)), stock.__delete__)


def _wrap(original: Any) -> Any:
    """Stock code would cast real data to the deferred class."""

    def wrap_like(wrappee: Any, *, like: Any, **kwargs: Any) -> Any:
        if isinstance(like, DeferredTensor) and isinstance(like, tv_tensors.Image):
            return wrappee.as_subclass(tv_tensors.Image)
        return original(computed(wrappee), like=like, **kwargs)

    return standing_in(original, wrap_like)


def _start() -> None:
    tensor.is_supported = True


def _stop() -> None:
    tensor.is_supported = False
    tensor.compute_all()


_PURPOSE = "Computes a deferred tensor first"
GUARDS = Group(
    [
        Patch("torch.to_dlpack", _to_dlpack, _PURPOSE),
        Patch("torch.utils.dlpack.to_dlpack", _to_dlpack, _PURPOSE),
        Patch("torch.Tensor.data", _data, _PURPOSE, is_addition=True),
        Patch("torchvision.tv_tensors.wrap", _wrap, "Wraps like an `Image` when given a deferred one"),
    ],
    needs=(
        "torch.Tensor._make_subclass",
        "torch.Tensor._make_wrapper_subclass",
        "torch._C.DisableTorchFunctionSubclass",
        "torch._C._DisableFuncTorch",
        "torch._C._DisableTorchDispatch",
        # For the memory of the batches that they go into.
        "torch._C._storage_Use_Count",
        "torch.UntypedStorage._cdata",
        "torch.UntypedStorage._get_shared_fd",
        "torch.UntypedStorage._new_shared",
        "torch.multiprocessing.reductions.fd_id",
        "torch.multiprocessing.reductions.shared_cache",
    ),
    start=_start,
    stop=_stop,
)
