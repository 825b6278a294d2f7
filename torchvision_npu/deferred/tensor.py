"""A CPU tensor that has no memory until something reads it: a deferred sample, or a late batch.

Any torch operation fills it on the host first, and from torch 2.3 the object itself then becomes an ordinary
tensor.
"""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Callable

import torch

from .stand_in import StandIn
from .weak_id_set import WeakIdSet

is_supported = False  # whether the patches are in place that keep torch from reading memory that is not there
existing: WeakIdSet[DeferredTensor] = WeakIdSet()

_CPU = torch.device("cpu")
# Compiled code that asks for the memory then gets an error, not a null pointer. From torch 2.4.
_forbid_pointer = getattr(torch._C, "_set_throw_on_mutable_data_ptr", lambda tensor: None)
_swap = getattr(torch._C, "_swap_tensor_impl", None) if hasattr(torch.Tensor, "_use_count") else None
can_become_ordinary = _swap is not None
_METADATA = frozenset(
    """device is_cpu is_cuda is_npu is_xpu is_xla is_meta is_mps is_sparse is_nested is_quantized layout
    requires_grad nbytes itemsize size dim ndimension numel nelement element_size is_floating_point is_complex
    get_device __len__""".split()  # noqa: SIM905
)
LAYOUT = frozenset(("stride", "is_contiguous"))
_CASTS = {"float": torch.float32, "half": torch.float16, "bfloat16": torch.bfloat16, "byte": torch.uint8}
_TENSOR_TYPES: dict[Any, torch.dtype] = {torch.FloatTensor: torch.float32, torch.ByteTensor: torch.uint8}
_CONTENTS, _PLAIN = "_torchvision_npu_contents", "_torchvision_npu_plain"

_swapping = threading.RLock()
os.register_at_fork(after_in_child=_swapping._at_fork_reinit)  # type: ignore[attr-defined]


@contextmanager
def outside_modes(is_inference: bool) -> Iterator[None]:
    """Stock's tensor would have been made earlier, before the caller entered whatever mode it is in."""
    with torch.inference_mode(is_inference), torch._C._DisableFuncTorch(), torch._C._DisableTorchDispatch():
        yield


class Contents:
    """Shared by a tensor and its aliases: how to compute its value, and that value once it is needed."""

    value: torch.Tensor | None = None
    pending: Any = None  # its record, if it can still join the batch being made
    base: Contents | None = None  # what it is a view of
    layout: Any = None  # a meta tensor with the value's shape, strides and offset, if those are known

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self.shape, self.dtype, self.is_inference = shape, dtype, torch.is_inference_mode_enabled()

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def _compute(self) -> torch.Tensor | None:
        """None if another thread has just done it."""
        raise NotImplementedError

    def _forget(self) -> None:
        """Lets go of what `_compute` needed."""

    def track(self, tensor: DeferredTensor) -> None:
        existing.add(tensor)

    def is_waiting(self) -> bool:
        return self.value is None

    def fill(self, value: torch.Tensor | None) -> None:
        vars(self).setdefault("value", value)  # threads must agree on one
        self._forget()

    def compute(self) -> torch.Tensor:
        if self.value is None:
            with outside_modes(self.is_inference):
                self.fill(self._compute())
        assert self.value is not None
        return self.value


class _TensorStandIn(StandIn, type(torch.Tensor)):  # type: ignore[misc]
    pass


class DeferredTensor(torch.Tensor, metaclass=_TensorStandIn):  # type: ignore[metaclass]
    stands_for = torch.Tensor
    known_without_memory = _METADATA

    def __new__(cls, contents: Contents) -> DeferredTensor:
        layout = contents.layout
        # torch 2.1 takes no None for the strides.
        place: Any = () if layout is None else (layout.stride(), layout.storage_offset())
        self = torch.Tensor._make_wrapper_subclass(  # type: ignore[misc]
            cls, contents.shape, *place, dtype=contents.dtype, device=_CPU
        )
        self.__dict__[_CONTENTS] = contents
        _forbid_pointer(self)
        contents.track(self)
        return self

    # Every transform reads these, and `__torch_function__` is a slow way to them.
    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        contents = waiting_contents(self)
        return torch.Size(contents.shape) if contents else computed(self).shape

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return len(self.shape)

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return (waiting_contents(self) or computed(self)).dtype

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_of(func)
        if is_idle_cast(name, args, kwargs):
            return args[0]
        if name in cls.known_without_memory and args and waiting_contents(args[0]):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        return _call(func, computed, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Catches what skips the method above, such as `torch.tensor(x)`."""
        return _call(func, _value, args, kwargs)

    def as_subclass(self, cls: Any) -> Any:
        return computed(self).as_subclass(getattr(cls, "stands_for", cls))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _with_attributes(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return _with_attributes(self).__deepcopy__(memo)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(computed(self))


def name_of(func: Any) -> str:
    """An attribute is read through its descriptor's `__get__`."""
    name = getattr(func, "__name__", "")
    if name != "__get__":
        return name
    if getattr(torch.Tensor, "is_npu", None) is func.__self__:  # a property, whose name is not its own
        return "is_npu"
    return getattr(func.__self__, "__name__", "")


def is_idle_cast(name: str, args: Any, kwargs: Any) -> bool:
    """To the dtype that the tensor has, which gives the tensor itself. Naming the CPU counts as a read."""
    if not ((name in _CASTS or name in ("to", "type")) and args and (contents := waiting_contents(args[0]))):
        return False
    options = dict(zip(("dtype", "non_blocking", "copy"), args[1:]), **kwargs or {})
    dtype = options.pop("dtype", _CASTS.get(name))
    if name == "type":
        dtype = _TENSOR_TYPES.get(dtype, dtype)
    options.pop("non_blocking", None)
    copies = any(value is not False and value is not torch.preserve_format for value in options.values())
    return dtype is contents.dtype and not copies and args[0].stands_for is torch.Tensor


def contents_of(tensor: Any) -> Contents | None:
    return tensor.__dict__.get(_CONTENTS) if isinstance(tensor, DeferredTensor) else None


def waiting_contents(tensor: Any) -> Contents | None:
    contents = contents_of(tensor)
    return contents if contents and contents.is_waiting() else None


def _value(tensor: Any) -> Any:
    contents = contents_of(tensor)
    return contents.compute() if contents else tensor


def computed(tensor: Any) -> Any:
    """An ordinary tensor for a deferred one: the same object, if torch allows. Anything else passes."""
    return _become_ordinary(tensor) if isinstance(tensor, DeferredTensor) else tensor


def for_reading(tensor: Any) -> Any:
    """The same, but a view is copied, since computing a view of a clip would decode all of that clip."""
    contents = waiting_contents(tensor)
    return tensor.clone() if contents and contents.base else computed(tensor)


@torch.compiler.disable
def _become_ordinary(tensor: Any) -> torch.Tensor:
    value = _value(tensor)
    with _swapping, torch._C.DisableTorchFunctionSubclass():
        state, cls = vars(tensor), type(tensor)
        if _CONTENTS not in state:
            return tensor  # another thread was first
        if _PLAIN not in state:
            with outside_modes(value.is_inference()):
                plain = torch.Tensor._make_subclass(cls.stands_for, value)
            if _swap and tensor._use_count() == 1:  # or C++ is using it as it is
                _swap(tensor, plain)
                tensor.__class__, plain.__class__ = cls.stands_for, cls
                vars(plain)[_CONTENTS] = state.pop(_CONTENTS)
                existing.discard(tensor)
                return tensor
            state[_PLAIN] = plain
        return state[_PLAIN]


def _with_attributes(tensor: DeferredTensor) -> torch.Tensor:
    plain = computed(tensor)
    vars(plain).update({name: own for name, own in vars(tensor).items() if name not in (_CONTENTS, _PLAIN)})
    return plain


def compute_all() -> None:
    for tensor in existing.pop_all():
        computed(tensor)


def _unwrapped(value: Any, unwrap: Callable[[Any], Any]) -> Any:
    if not isinstance(value, (list, tuple)):
        return unwrap(value)
    items = [_unwrapped(item, unwrap) for item in value]
    if all(new is old for new, old in zip(items, value)):
        return value
    return items if isinstance(value, list) else tuple(items)


def _call(func: Any, unwrap: Callable[[Any], Any], args: Any, kwargs: Any) -> Any:
    options = {name: _unwrapped(value, unwrap) for name, value in (kwargs or {}).items()}
    return func(*_unwrapped(args, unwrap), **options)
