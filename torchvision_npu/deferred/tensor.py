"""The deferred tensor: a sample whose record runs on past `ToTensor`, until `default_collate` takes it.

It exists only while a DataLoader makes a batch. Any torch operation computes it on the host first.
"""

from __future__ import annotations

import threading
from typing import Any

import torch
from torch.utils._pytree import tree_map
from torchvision import tv_tensors

from ..engines import Declined, stock
from ..engines.host import kernels, tensors
from ..engines.host.sources import JpegSource, PixelSource
from ..engines.record import Record
from ..steps import Steps, ToDtype, ToTensor
from .image import DeferredImage, record_of
from .stand_in import StandIn


class _Fetch(threading.local):
    defers = False  # true while this thread makes samples that `default_collate` will join
    device_index: int | None = None  # from `set_accelerate_npu`
    is_for_device = False  # the batch will be built on one
    will_be_pinned = False  # so the samples have to stay on the host


fetch = _Fetch()

_CPU = torch.device("cpu")
_METADATA = frozenset(
    (
        *(
            getattr(torch.Tensor, name).__get__
            for name in ("shape", "ndim", "dtype", "device", "requires_grad")
        ),
        *(torch.Tensor.size, torch.Tensor.dim, torch.Tensor.numel, torch.Tensor.is_floating_point),
    )
)


class _Contents:
    """Shared by a tensor and its `as_subclass` aliases. It holds the record, or else the value."""

    __slots__ = ("record", "value")

    def __init__(self, record: Record) -> None:
        self.record: Record | None = record
        self.value: torch.Tensor | None = None


class _TensorStandIn(StandIn, type(torch.Tensor)):  # type: ignore[misc]
    pass


class DeferredTensor(torch.Tensor, metaclass=_TensorStandIn):  # type: ignore[metaclass]
    stands_for = torch.Tensor

    _contents: _Contents
    _shape: tuple[int, int, int]
    _dtype: torch.dtype

    def __new__(cls, contents: _Contents, shape: tuple[int, int, int], dtype: torch.dtype) -> DeferredTensor:
        self = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=_CPU)
        self._contents, self._shape, self._dtype = contents, shape, dtype
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _METADATA and pending(args[0]):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        return func(*tree_map(computed, args), **tree_map(computed, kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Catches what skips the method above, such as `torch.tensor(x)`."""
        return func(*tree_map(_value, args), **tree_map(_value, kwargs or {}))

    def as_subclass(self, cls: Any) -> Any:
        if pending(self) and cls in _DEFERRED_CLASSES:
            return _DEFERRED_CLASSES[cls](self._contents, self._shape, self._dtype)
        return _value(self).as_subclass(getattr(cls, "stands_for", cls))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return computed(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return computed(self).clone()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(computed(self))


class DeferredTvImage(DeferredTensor, tv_tensors.Image):
    stands_for = tv_tensors.Image

    shape, ndim, dtype = (
        torch.Tensor.shape,
        torch.Tensor.ndim,
        torch.Tensor.dtype,
    )  # v2's would skip the value

    @classmethod
    def wrap(cls, tensor: torch.Tensor, like: torch.Tensor, **kwargs: Any) -> torch.Tensor:
        return tensor.as_subclass(tv_tensors.Image)


_DEFERRED_CLASSES: dict[type, type[DeferredTensor]] = {
    torch.Tensor: DeferredTensor,
    tv_tensors.Image: DeferredTvImage,
}


def pending(tensor: Any) -> Record | None:
    """The record of a deferred tensor that nothing has computed yet."""
    return tensor._contents.record if isinstance(tensor, DeferredTensor) else None


def _value(tensor: Any) -> Any:
    if not isinstance(tensor, DeferredTensor):
        return tensor
    contents = tensor._contents
    if contents.record:
        contents.value, contents.record = tensors.compute(contents.record, tensor._shape, tensor._dtype), None
    return contents.value


def computed(tensor: Any) -> Any:
    """The ordinary tensor behind a deferred one. Anything else passes through."""
    value = _value(tensor)
    return value.as_subclass(tv_tensors.Image) if isinstance(tensor, DeferredTvImage) else value


def from_image(image: DeferredImage, tensor_steps: tuple[ToTensor, ...]) -> torch.Tensor:
    source, image_steps, _ = record_of(image)
    shape, dtype = (3, image.height, image.width), tensor_steps[0].dtype if tensor_steps else torch.uint8
    if not fetch.defers:
        return tensors.compute(Record(source, image_steps, tensor_steps), shape, dtype)
    if image_steps and (not isinstance(source, JpegSource) or source.decoded):
        # Waiting for the batch would keep a full-sized image in memory for each of its samples.
        source, image_steps = PixelSource(kernels.render(source, image_steps)), ()
    return DeferredTensor(_Contents(Record(source, image_steps, tensor_steps)), shape, dtype)


def with_steps(tensor: DeferredTensor, steps: Steps, cls: type) -> torch.Tensor:
    """Returns a deferred `cls`. An in-place step changes `tensor` too."""
    record, size, dtype = tensor._contents.record, tensor._shape[1:], tensor._dtype
    if record is None:
        raise Declined("other code has needed the pixels")
    for step in steps:
        if not isinstance(step, stock.RECORDABLE):
            raise Declined("it is not recorded on tensors")
        record, size = record.then(step), step.size_after(size)
        dtype = step.dtype if isinstance(step, ToDtype) else dtype
    if not steps or getattr(steps[-1], "inplace", False):
        tensor._contents.record = record
        return tensor
    return _DEFERRED_CLASSES[cls](_Contents(record), (3, *size), dtype)
