"""What reads a tensor's memory without asking the tensor. Deferred tensors exist only behind these."""

from __future__ import annotations

import functools
from typing import Any, Callable

import torch
from torchvision import tv_tensors

from ..deferred import tensor as deferred
from ..deferred.tensor import DeferredTensor, computed
from ..loader.containers import map_leaves
from .mechanics import Group, Patch, standing_in


def _to_dlpack(module: str) -> Callable[[Any], Any]:
    def make(original: Any) -> Any:
        @functools.wraps(original)
        def to_dlpack(tensor: Any, **options: Any) -> Any:
            return original(computed(tensor), **options)

        # Pickle finds a function by its name, and the original's is in `torch._C`.
        to_dlpack.__module__, to_dlpack.__qualname__ = module, "to_dlpack"
        return to_dlpack

    return make


class _Data(property):
    """torch gives `Tensor.data.__get__` to `__torch_function__` and the compiler, which know stock's."""

    def __init__(self, original: Any) -> None:
        stock: Any = original or torch.Tensor.data
        super().__init__(stock.__get__, lambda to, new: stock.__set__(to, computed(new)), stock.__delete__)
        vars(self).update(__get__=stock.__get__, __objclass__=stock.__objclass__, __doc__=stock.__doc__)
        self.__name__ = "data"


def _constructor(name: str) -> Callable[[Any], Any]:
    """torch gives a subclass only to the alias of an ordinary tensor."""

    def make(original: Any) -> Any:
        stock = original.__func__ if original else getattr(torch.Tensor, name)

        @functools.wraps(stock)
        def construct(*args: Any, **kwargs: Any) -> Any:
            return stock(*map(computed, args), **{key: computed(value) for key, value in kwargs.items()})

        return staticmethod(construct)

    return make


def _as_subclass(original: Any) -> Any:
    stock = original or torch.Tensor.as_subclass

    @functools.wraps(stock)
    def as_subclass(self: Any, cls: Any) -> Any:
        return stock(self if type(self) is torch.Tensor else computed(self), cls)

    return as_subclass


def _computing_arguments(original: Any) -> Any:
    """For code that knows a tensor by its contents, which change when a deferred one is computed."""

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return original(*map_leaves(args, computed), **map_leaves(kwargs, computed))

    return call


def _computing_all(original: Any) -> Any:
    """A traced function may read any tensor, and the trace must not show how that got its memory."""
    call = _computing_arguments(original)

    @functools.wraps(original)
    def trace(*args: Any, **kwargs: Any) -> Any:
        deferred.compute_all()
        return call(*args, **kwargs)

    return trace


def _wrap(original: Any) -> Any:
    """Stock code would cast real data to the deferred class."""

    def wrap_like(wrappee: Any, *, like: Any, **kwargs: Any) -> Any:
        if isinstance(like, DeferredTensor) and isinstance(like, tv_tensors.Image):
            return wrappee.as_subclass(tv_tensors.Image)
        return original(computed(wrappee), like=like, **kwargs)

    return standing_in(original, wrap_like)


def _start() -> None:
    deferred.is_supported = True


def _stop() -> None:
    deferred.is_supported = False
    deferred.compute_all()


_PURPOSE = "Computes a deferred tensor first"
_TRACERS = (
    "_create_function_from_trace",
    "_create_function_from_trace_with_dict",
    "_create_graph_by_tracing",
    "ScriptModule._create_method_from_trace",
    "ScriptModule._create_method_from_trace_with_dict",
)
GUARDS = Group(
    [
        Patch("torch.to_dlpack", _to_dlpack("torch"), _PURPOSE),
        Patch("torch.utils.dlpack.to_dlpack", _to_dlpack("torch.utils.dlpack"), _PURPOSE),
        Patch("torch.Tensor.data", _Data, _PURPOSE, is_addition=True),
        Patch("torch.Tensor.__new__", _constructor("__new__"), _PURPOSE, is_addition=True),
        Patch("torch.Tensor._make_subclass", _constructor("_make_subclass"), _PURPOSE, is_addition=True),
        Patch("torch.Tensor.as_subclass", _as_subclass, _PURPOSE, is_addition=True),
        Patch("torch.nn.Parameter.__new__", _constructor("__new__"), _PURPOSE),
        *(Patch(f"torch._C.{name}", _computing_all, _PURPOSE) for name in _TRACERS),
        Patch("torch.autograd.handle_torch_function", _computing_arguments, _PURPOSE),  # for torch before 2.3
        Patch("torchvision.tv_tensors.wrap", _wrap, "Wraps like an `Image` when given a deferred one"),
    ],
    needs=(
        "torch.Tensor._make_subclass",
        "torch.Tensor._make_wrapper_subclass",
        "torch._C.DisableTorchFunctionSubclass",
        "torch._C._DisableFuncTorch",
        "torch._C._DisableTorchDispatch",
    ),
    start=_start,
    stop=_stop,
)
