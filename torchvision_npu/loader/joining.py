"""While a worker collates, large results of `torch.stack` and `torch.cat` go straight into shared blocks.

They are replaced for that long only. A `TorchFunctionMode` would slow every other call, and change some.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Callable

import torch

from ..deferred.recorded import RecordedTensor
from ..modes import is_autocasting, is_compiling
from ..originals import with_subclasses
from ..pool import LARGE, Pool
from .sending import sends_descriptors

is_supported = False  # whether torch has the internals that this file uses

_LIBRARIES = "torch", "torchvision", "torchvision_npu", "torch_npu"
_cat = torch.cat
_pool: Pool | None = None  # of the collation that is going on


def _can_write_result(tensors: Any, dim: Any) -> bool:
    """Not if torch would have to promote a dtype, record a gradient, or show the call to other code."""
    first = tensors[0]
    return (
        type(dim) is int
        and all(
            type(each) is torch.Tensor
            and (each.dtype, each.layout, each.ndim) == (first.dtype, torch.strided, first.ndim)
            and each.is_cpu
            and not (each.requires_grad or each.is_nested or each.is_quantized)
            and not torch._C._functorch.is_functorch_wrapped_tensor(each)
            for each in tensors
        )
        and -first.ndim <= dim < first.ndim
        and not (torch._C._is_tracing() or torch._C._len_torch_dispatch_stack() or is_autocasting())
    )


def shared(size: int) -> torch.UntypedStorage | None:
    """For a large result of the collation that is going on in a worker."""
    return _pool.shared(size) if _pool and size > LARGE else None


def _concatenated(tensors: Any, dim: int) -> torch.Tensor | None:
    """An empty `out` takes the shape and the strides that torch would choose by itself."""
    storage = shared(sum(each.nbytes for each in tensors))
    if storage is None:
        return None
    return _cat(tensors, dim, out=tensors[0].new_empty(0).set_(storage, 0, (0,), (1,)))


def _stacked(tensors: Any, dim: int) -> torch.Tensor | None:
    """Before the last axis, torch's own `stack` is such a view of a `cat`."""
    shape = list(tensors[0].shape)
    dim += len(shape) + 1 if dim < 0 else 0
    if dim == len(shape) or any(each.shape != tensors[0].shape for each in tensors):
        return None
    joined = _concatenated(tensors, dim)
    return None if joined is None else joined.view(*shape[:dim], len(tensors), *shape[dim:])


def _joining(original: Any, join: Callable[[Any, int], torch.Tensor | None]) -> Any:
    @functools.wraps(original)
    def function(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or not (_pool and args and type(args[0]) in (list, tuple) and args[0]):
            return original(*args, **kwargs)
        tensors, *options = *args, *kwargs.values()
        dim = options[0] if options else 0
        if torch.overrides.has_torch_function(
            [it for it in tensors if type(it) is not RecordedTensor] or [0]
        ):
            _restore()  # a subclass or a mode may compare the function that it is given with `torch.stack`
        elif len(options) < 2 and set(kwargs) <= {"dim"} and _can_write_result(tensors, dim):
            joined = join(tensors, dim)
            if joined is not None:
                return joined
        return original(*args, **kwargs)

    return function


_REPLACEMENTS = {
    name: (getattr(torch, name), _joining(getattr(torch, name), join))
    for name, join in (("stack", _stacked), ("cat", _concatenated), ("concat", _concatenated))
}


def _new_shared(cls: Any, size: int, *, device: Any = "cpu") -> Any:
    """`default_collate` stacks into this, and so do the many functions that follow its example."""
    storage = _pool.known_as_shared(size) if _pool and size > LARGE and str(device) == "cpu" else None
    return super(torch.UntypedStorage, cls)._new_shared(size, device=device) if storage is None else storage


def _restore() -> None:
    for name, (original, replacement) in _REPLACEMENTS.items():
        if getattr(torch, name) is replacement:
            setattr(torch, name, original)


def _scripts_subclass_sees_calls() -> bool:
    """It may be called through a name taken earlier, and compare that function with `torch.stack`."""
    return any(
        "__torch_function__" in vars(cls) and cls.__module__.partition(".")[0] not in _LIBRARIES
        for cls in with_subclasses(torch.Tensor)
    )


@contextmanager
def into(pool: Pool) -> Iterator[None]:
    global _pool
    if _pool or not (is_supported and sends_descriptors()) or "_new_shared" in vars(torch.UntypedStorage):
        yield
        return
    may_replace = not (torch._C._len_torch_function_stack() or _scripts_subclass_sees_calls())
    for name, (original, replacement) in _REPLACEMENTS.items():
        if getattr(torch, name) is original and may_replace:  # and not a script's wrapper
            torch.jit._builtins._register_builtin(replacement, f"aten::{name}")
            setattr(torch, name, replacement)
    _pool, torch.UntypedStorage._new_shared = pool, classmethod(_new_shared)  # type: ignore[assignment]
    try:
        yield
    finally:
        _pool = None
        del torch.UntypedStorage._new_shared
        _restore()
