"""The deferred tensor: a sample whose record runs on past `ToTensor`, until `default_collate` takes it.

It exists only while a DataLoader makes a batch. Any torch operation computes it on the host first.
"""

from __future__ import annotations

import threading
from typing import Any, Callable

import torch
from torchvision import tv_tensors

from ..engines import Declined, stock
from ..engines.host import kernels, tensors
from ..engines.host.sources import PixelSource
from ..records.record import Record
from ..records.steps import Crop, Resize, Step, Steps, ToTensor
from .image import DeferredImage, record_of
from .stand_in import StandIn


class _Fetch(threading.local):
    defers = False  # true while this thread makes samples that `default_collate` will join
    token: object = None  # a new one for each batch
    device_index: int | None = None  # from `set_accelerate_npu`
    is_for_device = False  # the batch will be built on one
    will_be_pinned = False  # so the samples have to stay on the host


fetch = _Fetch()

_CPU = torch.device("cpu")
# Compiled code that asks for the memory then gets an error, not a null pointer. From torch 2.4.
_forbid_pointer = getattr(torch._C, "_set_throw_on_mutable_data_ptr", lambda tensor: None)
_METADATA = frozenset(
    (
        *(getattr(torch.Tensor, name).__get__ for name in ("device", "requires_grad")),
        *(torch.Tensor.size, torch.Tensor.dim, torch.Tensor.numel, torch.Tensor.is_floating_point),
    )
)


class _Contents:
    """Shared by a tensor and its `as_subclass` aliases: a record, and its value once that is needed.

    Stock's crop is a view, so a change to either side shows in the other. A crop therefore knows its
    `base`, and takes its value as a view of the base's.
    """

    __slots__ = ("base", "box", "dtype", "has_views", "image", "record", "shape", "token", "value")

    def __init__(self, record: Record, shape: tuple[int, int, int], dtype: torch.dtype) -> None:
        self.record: Record | None = record
        self.shape, self.dtype, self.token = shape, dtype, fetch.token
        self.value: torch.Tensor | None = None
        self.image: torch.Tensor | None = None  # the value as a `tv_tensors.Image`
        self.base: _Contents | None = None
        self.box: Step | None = None
        self.has_views = False

    def pending(self) -> Record | None:
        """One left from an earlier batch is in a user's cache, and should keep its value from now on."""
        return self.record if self.token is fetch.token and (not self.base or self.base.pending()) else None

    def compute(self) -> torch.Tensor:
        if record := self.record:
            if self.base and self.box:
                self.value = stock.run(self.base.compute(), self.box)
            else:
                self.value = tensors.compute(record, self.shape, self.dtype)
            self.record = None
        assert self.value is not None
        return self.value


class _TensorStandIn(StandIn, type(torch.Tensor)):  # type: ignore[misc]
    pass


class DeferredTensor(torch.Tensor, metaclass=_TensorStandIn):  # type: ignore[metaclass]
    stands_for = torch.Tensor

    _contents: _Contents

    def __new__(cls, contents: _Contents) -> DeferredTensor:
        self = torch.Tensor._make_wrapper_subclass(cls, contents.shape, dtype=contents.dtype, device=_CPU)
        self._contents = contents
        _forbid_pointer(self)
        return self

    # Every transform reads these, and `__torch_function__` is a slow way to them.
    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return torch.Size(self._contents.shape) if pending(self) else computed(self).shape

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return len(self.shape)

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self._contents.dtype if pending(self) else computed(self).dtype

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _METADATA and pending(args[0]):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        return _call(func, computed, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Catches what skips the method above, such as `torch.tensor(x)`."""
        return _call(func, _value, args, kwargs)

    def as_subclass(self, cls: Any) -> Any:
        if pending(self) and cls in _DEFERRED_CLASSES:
            return _DEFERRED_CLASSES[cls](self._contents)
        return _value(self).as_subclass(getattr(cls, "stands_for", cls))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return computed(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return computed(self).clone()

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


def pending(tensor: Any) -> Record | None:
    """The record of a deferred tensor that can still join the batch being made."""
    return tensor._contents.pending() if isinstance(tensor, DeferredTensor) else None


def _value(tensor: Any) -> Any:
    return tensor._contents.compute() if isinstance(tensor, DeferredTensor) else tensor


def computed(tensor: Any) -> Any:
    """The ordinary tensor behind a deferred one. Anything else passes through."""
    if not isinstance(tensor, DeferredTvImage):
        return _value(tensor)
    contents = tensor._contents
    if contents.image is None:
        contents.image = contents.compute().as_subclass(tv_tensors.Image)
    return contents.image


def _call(func: Any, unwrap: Callable[[Any], Any], args: Any, kwargs: Any) -> Any:
    def unwrapped(value: Any) -> Any:
        if not isinstance(value, (list, tuple)):
            return unwrap(value)
        items = [unwrapped(item) for item in value]
        if all(new is old for new, old in zip(items, value)):
            return value
        return items if isinstance(value, list) else tuple(items)

    return func(*unwrapped(args), **{name: unwrapped(value) for name, value in (kwargs or {}).items()})


def from_image(image: DeferredImage, tensor_steps: tuple[ToTensor, ...]) -> torch.Tensor:
    source, image_steps, _ = record_of(image)
    shape, dtype = (3, image.height, image.width), tensor_steps[0].dtype if tensor_steps else torch.uint8
    if not fetch.defers:
        return tensors.compute(Record(source, image_steps, tensor_steps), shape, dtype)
    # Pixels in memory are used now. Waiting would keep a full-sized image for each sample of the batch.
    if image_steps and source.is_decoded:
        source, image_steps = kernels.detached(source, image_steps), ()
    return DeferredTensor(_Contents(Record(source, image_steps, tensor_steps), shape, dtype))


def with_steps(tensor: DeferredTensor, steps: Steps, cls: type) -> torch.Tensor:
    """Returns a deferred `cls`. An in-place step changes `tensor` too."""
    contents = tensor._contents
    record, size, dtype = contents.record, contents.shape[1:], contents.dtype
    assert record, "only a pending tensor takes steps"
    for step in steps:
        if not step.is_recorded_on_tensors:
            raise Declined("it is not recorded on tensors")
        if isinstance(step, Resize) and isinstance(record.source, PixelSource) and not fetch.is_for_device:
            raise Declined(tensors.NO_TENSOR_KERNEL)  # and waiting would keep the full-sized image
        record, size = record.then(step), step.size_after(size)
        dtype = step.dtype_after(dtype)
    if not steps:
        return tensor
    if getattr(steps[-1], "inplace", False):
        if contents.base or contents.has_views:
            raise Declined("an in-place step on a crop, or on what was cropped")
        contents.record = record
        return tensor
    result = _Contents(record, (3, *size), dtype)
    if len(steps) == 1 and isinstance(steps[0], Crop):
        result.base, result.box, contents.has_views = contents, steps[0], True
    return _DEFERRED_CLASSES[cls](result)
