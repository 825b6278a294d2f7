"""The deferred tensor: a sample whose record runs on past `ToTensor`, until `default_collate` takes it.

It is made only while a DataLoader makes a batch. Any torch operation computes it on the host first, and
from torch 2.3 the object itself then becomes an ordinary tensor.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Callable

import torch
from torchvision import tv_tensors

from ..engines import host, stock
from ..engines.host.tensors import NO_TENSOR_KERNEL
from ..records import Declined
from ..records.record import Record
from ..records.steps import Crop, Resize, Step, Steps, ToTensor
from . import fetch
from .living import Living
from .pixels import DeferredPixels
from .stand_in import StandIn

is_supported = False  # whether the patches are in place that keep torch from reading memory that is not there
_living: Living[DeferredTensor] = Living()  # for `compute_all`

_CPU = torch.device("cpu")
# Compiled code that asks for the memory then gets an error, not a null pointer. From torch 2.4.
_forbid_pointer = getattr(torch._C, "_set_throw_on_mutable_data_ptr", lambda tensor: None)
_swap = getattr(torch._C, "_swap_tensor_impl", None) if hasattr(torch.Tensor, "_use_count") else None
_METADATA = frozenset(
    (
        *(getattr(torch.Tensor, name).__get__ for name in ("device", "requires_grad")),
        *(torch.Tensor.size, torch.Tensor.dim, torch.Tensor.numel, torch.Tensor.is_floating_point),
    )
)
_CONTENTS, _PLAIN = "_torchvision_npu_contents", "_torchvision_npu_plain"

_becoming = threading.RLock()
os.register_at_fork(after_in_child=_becoming._at_fork_reinit)  # type: ignore[attr-defined]


@contextmanager
def _outside_modes(is_inference: bool) -> Iterator[None]:
    """Stock's tensor would have been made earlier, before the caller entered whatever mode it is in."""
    with torch.inference_mode(is_inference), torch._C._DisableFuncTorch(), torch._C._DisableTorchDispatch():
        yield


class _Contents:
    """Shared by a tensor and its `as_subclass` aliases: a record, and its value once that is needed.

    Stock's crop is a view, so a change to either side shows in the other. A crop therefore knows its
    `base`, and takes its value as a view of the base's.
    """

    value: torch.Tensor | None = None
    base: _Contents | None = None
    box: Step | None = None
    has_views = False

    def __init__(self, record: Record, shape: tuple[int, int, int], dtype: torch.dtype) -> None:
        self.record: Record | None = record
        self.shape, self.dtype, self.fetch = shape, dtype, fetch.current()
        self.is_inference = torch.is_inference_mode_enabled()
        source = record.source
        if source.jpeg and source.nbytes > max(4, 3 * dtype.itemsize) * shape[1] * shape[2]:
            self.fetch.limit_wait(self, source)

    def pending(self) -> Record | None:
        """One left from an earlier batch is in a user's cache, and should keep its value from now on."""
        is_pending = self.fetch is fetch.current() and self.value is None
        return self.record if is_pending and (not self.base or self.base.pending()) else None

    def settle(self) -> None:
        if record := self.record:
            if record.stages().per_sample:  # the image may be far larger than the tensor
                self.compute()
            else:
                self.record = host.engine.settled(record)

    def compute(self) -> torch.Tensor:
        if (record := self.record) and self.value is None:
            with _outside_modes(self.is_inference):
                if self.base and self.box:
                    value = stock.run(self.base.compute(), self.box)
                else:
                    value = host.engine.compute(record, self.shape, self.dtype)
            vars(self).setdefault("value", value)  # threads must agree on one
        self.record = None
        assert self.value is not None
        return self.value


class _TensorStandIn(StandIn, type(torch.Tensor)):  # type: ignore[misc]
    pass


class DeferredTensor(torch.Tensor, metaclass=_TensorStandIn):  # type: ignore[metaclass]
    stands_for = torch.Tensor

    def __new__(cls, contents: _Contents) -> DeferredTensor:
        self = torch.Tensor._make_wrapper_subclass(cls, contents.shape, dtype=contents.dtype, device=_CPU)
        vars(self)[_CONTENTS] = contents
        _forbid_pointer(self)
        _living.add(self)
        return self

    # Every transform reads these, and `__torch_function__` is a slow way to them.
    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        contents = _pending_contents(self)
        return torch.Size(contents.shape) if contents else computed(self).shape

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return len(self.shape)

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return (_pending_contents(self) or computed(self)).dtype

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A tracer has to see the operation on the very tensor that it was given.
        if (func in _METADATA and pending(args[0])) or torch.jit.is_tracing():
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        return _call(func, computed, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Catches what skips the method above, such as `torch.tensor(x)`."""
        return _call(func, _value, args, kwargs)

    def as_subclass(self, cls: Any) -> Any:
        if (contents := _pending_contents(self)) and cls in _DEFERRED_CLASSES:
            return _DEFERRED_CLASSES[cls](contents)
        return computed(self).as_subclass(getattr(cls, "stands_for", cls))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _with_attributes(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return _with_attributes(self).__deepcopy__(memo)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(computed(self))


class DeferredTvImage(DeferredTensor, tv_tensors.Image):
    stands_for = tv_tensors.Image

    @classmethod
    def wrap(cls, tensor: torch.Tensor, like: torch.Tensor, **kwargs: Any) -> torch.Tensor:
        return tensor.as_subclass(tv_tensors.Image)


_DEFERRED_CLASSES: dict[type, type[DeferredTensor]] = {
    torch.Tensor: DeferredTensor,
    tv_tensors.Image: DeferredTvImage,
}


def _contents_of(tensor: Any) -> _Contents | None:
    return vars(tensor).get(_CONTENTS) if isinstance(tensor, DeferredTensor) else None


def _pending_contents(tensor: DeferredTensor) -> _Contents | None:
    contents = vars(tensor).get(_CONTENTS)
    return contents if contents and contents.pending() else None


def pending(tensor: Any) -> Record | None:
    """The record of a deferred tensor that can still join the batch being made."""
    contents = _contents_of(tensor)
    return contents.pending() if contents else None


def _value(tensor: Any) -> Any:
    contents = _contents_of(tensor)
    return contents.compute() if contents else tensor


def computed(tensor: Any) -> Any:
    """An ordinary tensor for a deferred one: the same object, if torch allows. Anything else passes."""
    return _become_ordinary(tensor) if isinstance(tensor, DeferredTensor) else tensor


@torch.compiler.disable
def _become_ordinary(tensor: Any) -> torch.Tensor:
    value = _value(tensor)
    with _becoming, torch._C.DisableTorchFunctionSubclass():
        state, cls = vars(tensor), type(tensor)
        if _CONTENTS not in state:
            return tensor  # another thread was first
        if _PLAIN not in state:
            with _outside_modes(value.is_inference()):
                plain = torch.Tensor._make_subclass(cls.stands_for, value)
            if _swap and tensor._use_count() == 1:  # or C++ is using it as it is
                _swap(tensor, plain)
                tensor.__class__, plain.__class__ = cls.stands_for, cls
                vars(plain)[_CONTENTS] = state.pop(_CONTENTS)
                _living.discard(tensor)
                return tensor
            state[_PLAIN] = plain
        return state[_PLAIN]


def _with_attributes(tensor: DeferredTensor) -> torch.Tensor:
    plain = computed(tensor)
    vars(plain).update({name: own for name, own in vars(tensor).items() if name not in (_CONTENTS, _PLAIN)})
    return plain


def any_exist() -> bool:
    return bool(_living)


def compute_all() -> None:
    for tensor in _living.pop_all():
        computed(tensor)


def _call(func: Any, unwrap: Callable[[Any], Any], args: Any, kwargs: Any) -> Any:
    def unwrapped(value: Any) -> Any:
        if not isinstance(value, (list, tuple)):
            return unwrap(value)
        items = [unwrapped(item) for item in value]
        if all(new is old for new, old in zip(items, value)):
            return value
        return items if isinstance(value, list) else tuple(items)

    return func(*unwrapped(args), **{name: unwrapped(value) for name, value in (kwargs or {}).items()})


def from_image(pixels: DeferredPixels, tensor_steps: tuple[ToTensor, ...]) -> torch.Tensor:
    source, image_steps, _ = pixels.record()
    record, batch = Record(source, image_steps, tensor_steps), fetch.current()
    shape = pixels.bands, pixels.size[1], pixels.size[0]
    dtype = tensor_steps[0].dtype if tensor_steps else torch.uint8
    # Gray images and masks are ordinary tensors, so their batches stay exact and on the CPU.
    if not (batch.defers_tensors and is_supported and pixels.bands == 3):
        return host.engine.compute(record, shape, dtype)
    # Pixels in memory are used now. Waiting would keep a full-sized image for each sample of the batch.
    if image_steps and (source.is_decoded or batch.settles_at_once):
        record = host.engine.settled(record)
    return DeferredTensor(_Contents(record, shape, dtype))


def with_steps(tensor: DeferredTensor, steps: Steps, cls: type) -> torch.Tensor:
    """Returns a deferred `cls`. An in-place step changes `tensor` too."""
    contents = _contents_of(tensor)
    if not (contents and (record := contents.record)):
        raise Declined("other code has needed the pixels")  # another thread, just now
    size, dtype = contents.shape[1:], contents.dtype
    for step in steps:
        if not step.is_recorded_on_tensors:
            raise Declined("it is not recorded on tensors")
        if isinstance(step, Resize) and not record.source.jpeg and not contents.fetch.is_for_device:
            raise Declined(NO_TENSOR_KERNEL)  # and waiting would keep the full-sized image
        record, size, dtype = record.then(step), step.size_after(size), step.dtype_after(dtype)
    if not steps:
        return tensor
    if getattr(steps[-1], "inplace", False):
        if contents.base or contents.has_views or contents.is_inference > torch.is_inference_mode_enabled():
            raise Declined("an in-place step on a crop, or on what was cropped")
        contents.record = record
        return tensor
    result = _Contents(record, (3, *size), dtype)
    if len(steps) == 1 and isinstance(steps[0], Crop):
        result.base, result.box, contents.has_views = contents, steps[0], True
        result.is_inference = contents.is_inference
    return _DEFERRED_CLASSES[cls](result)
