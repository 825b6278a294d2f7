"""The deferred sample: a tensor whose record runs on past `ToTensor`, until it is collated.

It is made only while a DataLoader makes a batch.
"""

from __future__ import annotations

from typing import Any

import torch
from torchvision import tv_tensors

from ..engines import stock
from ..engines.host.tensor.kernels import NO_TENSOR_KERNEL
from ..records import Declined
from ..records.record import Record
from ..records.steps import Crop, Resize, Size, Step, Steps, dtype_after
from . import fetch, policy
from .pixels import COMPUTED, DeferredPixels
from .tensor import Contents, DeferredTensor, contents_of, waiting_contents


class _Contents(Contents):
    """Stock's crop is a view, so a change to either side shows in the other. A crop therefore knows its
    `base`, and takes its value as a view of the base's.
    """

    box: Step | None = None
    has_views = has_gaps = False  # the second is whether it is a view of part of each row

    def __init__(self, record: Record, shape: tuple[int, int, int], dtype: torch.dtype) -> None:
        super().__init__(shape, dtype)
        self.record: Record | None = record
        self.fetch = fetch.current()

    @property
    def pending(self) -> Record | None:
        """One left from an earlier batch is in a user's cache, and should keep its value from now on."""
        is_pending = self.fetch is fetch.current() and self.value is None
        return self.record if is_pending and (not self.base or self.base.pending) else None

    def is_waiting(self) -> bool:
        return self.pending is not None

    def adopt(self, materialized: Record) -> None:
        self.record = materialized if self.record else None

    def _compute(self) -> torch.Tensor | None:
        if self.base and self.box:
            return stock.run(self.base.compute(), self.box)
        return policy.tensors_of([record])[0] if (record := self.record) else None

    def _forget(self) -> None:
        self.record = None


class DeferredSample(DeferredTensor):
    def as_subclass(self, cls: Any) -> Any:
        if (contents := waiting_contents(self)) and cls in _DEFERRED_CLASSES:
            return _DEFERRED_CLASSES[cls](contents)
        return super().as_subclass(cls)


class DeferredTvImage(DeferredSample, tv_tensors.Image):
    stands_for = tv_tensors.Image

    @classmethod
    def wrap(cls, tensor: torch.Tensor, like: torch.Tensor, **kwargs: Any) -> torch.Tensor:
        return tensor.as_subclass(tv_tensors.Image)


_DEFERRED_CLASSES: dict[type, type[DeferredSample]] = {
    torch.Tensor: DeferredSample,
    tv_tensors.Image: DeferredTvImage,
}


def _contents_of(tensor: Any) -> _Contents | None:
    contents = contents_of(tensor)
    return contents if isinstance(contents, _Contents) else None


def pending(tensor: Any) -> Record | None:
    """The record of a deferred tensor that can still join the batch being made."""
    contents = _contents_of(tensor)
    return contents.pending if contents else None


def _deferred(record: Record, size: Size, dtype: torch.dtype) -> _Contents:
    contents = _Contents(record, (3, *size), dtype)
    policy.after_sample_step(contents, record, size[0] * size[1] * (3 * dtype.itemsize + 1))
    return contents


def from_image(pixels: DeferredPixels, tensor_steps: Steps) -> torch.Tensor:
    record = pixels.record().then(tensor_steps)
    if not policy.defers_sample(pixels.bands):
        return policy.tensors_of([record], channels=pixels.bands)[0]
    return DeferredSample(_deferred(record, pixels.size[::-1], dtype_after(tensor_steps, torch.uint8)))


def with_steps(tensor: torch.Tensor, steps: Steps, cls: type) -> torch.Tensor:
    """Returns a deferred `cls`. An in-place step changes `tensor` too."""
    contents = _contents_of(tensor)
    if not (contents and (record := contents.record)):
        raise Declined(COMPUTED)  # another thread, just now
    size, dtype = (contents.shape[1], contents.shape[2]), contents.dtype
    has_gaps = contents.has_gaps
    for step in steps:
        if not step.is_recorded_on_tensors:
            raise Declined("it is not recorded on tensors")
        if isinstance(step, Resize) and not policy.defers_resize_of_sample(record):
            raise Declined(NO_TENSOR_KERNEL)
        step = step.replace(reads_view=True) if has_gaps and isinstance(step, Resize) else step
        has_gaps = isinstance(step, Crop) and (has_gaps or step.width < size[1])
        record, size, dtype = record.then((step,)), step.size_after(size), step.dtype_after(dtype)
    if not steps:
        return tensor
    if getattr(steps[-1], "inplace", False):
        if contents.base or contents.has_views or contents.is_inference > torch.is_inference_mode_enabled():
            raise Declined("an in-place step on a crop, or on what was cropped")
        contents.record = record
        return tensor
    result = _deferred(record, size, dtype)
    result.has_gaps = has_gaps
    if len(steps) == 1 and isinstance(steps[0], Crop):
        result.base, result.box, contents.has_views = contents, steps[0], True
        result.is_inference = contents.is_inference
    return _DEFERRED_CLASSES[cls](result)
