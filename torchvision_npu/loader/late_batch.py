"""The late batch: a CPU tensor whose pixels are computed wherever the script first needs them."""

from __future__ import annotations

import os
import threading
from typing import Any, Callable
from weakref import WeakSet

import torch
from torchvision import tv_tensors

from ..deferred import tensor as deferred
from ..deferred.tensor import DeferredTensor, computed
from ..engines import selection
from .device import run, trial, unpack
from .device.pack import PackedBatches
from .sending import sends_descriptors
from .usage import Order, Usage

# Each of these ends in one of the two operators below if it moves a tensor.
_MAY_MOVE = frozenset(("to", "type", "type_as", "as_tensor", "asarray", "tensor", "copy_"))
_TO_COPY, _COPY = torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default
_WHOLE_IN_INFERENCE = torch.ops.aten.to, torch.ops.aten.type_as  # elsewhere autograd takes them apart

_lock = threading.RLock()
_living: WeakSet[LateFields] = WeakSet()
_inherited: set[LateFields] = set()  # a forked child may neither use nor free device or pinned memory


def _after_fork() -> None:
    _lock._at_fork_reinit()  # type: ignore[attr-defined]
    _inherited.update(_living)


os.register_at_fork(after_in_child=_after_fork)


class LateFields:
    """The packed fields of one collation. They are built together, since they may share files."""

    def __init__(self, packed: PackedBatches, order: Order, is_from_worker: bool) -> None:
        self.packed, self.order, self.is_from_worker = packed, order, is_from_worker
        self.usage = Usage.of(order)
        self.unpacker = unpack.Unpacker(packed, self.usage.pool)
        if is_from_worker:
            self.usage.pool.start_batch()
            if not sends_descriptors():
                packed.payload = packed.payload.clone()
        self._unused = set(range(len(packed.layouts)))
        self._device: run.Device | None = None
        self._built: dict[int, torch.Tensor] = {}  # on that device, by field
        self.excess = max(packed.payload.numel() - packed.stock_bytes, 0)  # in bytes
        with _lock:
            _living.add(self)
        if packed.files:
            self.usage.holding_files[order.number] = self

    def _start(self, index: int, fields: set[int]) -> run.Device | None:
        """None if the host has to do it after all."""
        engine = selection.opened(index).device_engine
        if engine is None or not (self.usage.may_build and self.packed.operators <= engine.operators):
            return None
        device = run.device_of(engine, index)
        if trial.differing(device) & self.packed.relies_on:
            return None
        if device is not self._device or not fields <= self._built.keys():
            self._drop(set(self._built))
            batches = device.build(self.packed)
            self._device, self._built = device, {field: batches[field] for field in fields | self._unused}
        return device

    def build_ahead(self) -> bool:
        """Queues the device's work, if the script has named a device. It goes on while the model runs."""
        usage = self.usage
        index = self.packed.device_index if usage.device_index is None else usage.device_index
        with _lock:
            usage.built_ahead.discard(self)
            if index is None or not (usage.may_build_ahead and self._start(index, self._unused)):
                return False
            usage.built_ahead.add(self)
        return True

    def wait(self) -> None:
        if device := self._device:
            device.wait(only_for=self.packed)

    def _drop(self, fields: set[int]) -> None:
        self._built = {field: batch for field, batch in self._built.items() if field not in fields}

    def forget(self, index: int) -> None:
        """What was built on that device."""
        if self._device and self._device.index == index:
            self._device, self._built = None, {}
            self.usage.built_ahead.discard(self)

    def _use(self, field: int) -> None:
        self._unused.discard(field)
        self._drop({field})
        self.usage.built_ahead.discard(self)

    def move(self, field: int, index: int, copy: run.Copy, blocks: bool) -> torch.Tensor | None:
        with _lock:
            if not (device := self._start(index, {field})):
                return None
            batch = self._built[field]
            self._use(field)
            self.usage.note_move(self.order, index)
        device.wait(only_for=self.packed)
        return device.hand_over(batch, copy, blocks)

    def read(self, field: int, is_pinned: bool) -> torch.Tensor:
        if self in _inherited:
            return self.unpacker.unpack(field, False, self.is_from_worker)
        with _lock:
            self.usage.note_read(self.order, was_moved=field not in self._unused)
            self._use(field)
        return self.unpacker.unpack(field, is_pinned, self.is_from_worker)


def after_restart(index: int) -> None:
    """The device has dropped its queued work. Batches still have their files, so they are built again."""
    with _lock:
        run.forget(index)
        for fields in list(_living):
            fields.forget(index)


class _Contents(deferred.Contents):
    def __init__(self, collated: LateFields, field: int, is_pinned: bool = False) -> None:
        layout = collated.packed.layouts[field]
        super().__init__(layout.shape, layout.dtype)
        self.collated: LateFields | None = collated
        self.field, self.is_pinned = field, is_pinned

    def _compute(self) -> torch.Tensor | None:
        collated = self.collated
        return collated.read(self.field, self.is_pinned) if collated else None

    def _forget(self) -> None:
        self.collated = None


def _waiting(tensor: Any) -> tuple[_Contents, LateFields] | None:
    contents = deferred.contents_of(tensor)
    collated = contents.collated if isinstance(contents, _Contents) and contents.value is None else None
    return (contents, collated) if collated else None  # type: ignore[return-value]


def _moving(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Lets the call reach `__torch_dispatch__`. One that moves nothing is a use like any other."""
    late = [argument for argument in (*args, *kwargs.values()) if isinstance(argument, LateBatch)]
    with torch._C.DisableTorchFunctionSubclass():
        result = function(*args, **kwargs)
        is_moved = isinstance(result, torch.Tensor) and not result.is_cpu
    if not is_moved:
        for batch in late:
            computed(batch)
    is_copy = type(result) is torch.Tensor and late and args and late[0] is args[0]
    return (
        result.as_subclass(tv_tensors.Image) if is_copy and isinstance(args[0], tv_tensors.Image) else result
    )


class LateBatch(DeferredTensor):
    known_without_memory = DeferredTensor.known_without_memory | {
        "stride",
        "is_contiguous",
    }  # unlike a sample's

    # These are methods because `npu` loses `non_blocking` on its way to `__torch_function__`.
    def npu(self, *args: Any, **kwargs: Any) -> Any:
        return _moving(torch.Tensor.npu, (self, *args), kwargs)  # type: ignore[attr-defined]

    def cuda(self, *args: Any, **kwargs: Any) -> Any:
        return _moving(torch.Tensor.cuda, (self, *args), kwargs)

    # torch_npu replaces this one with a function that `__torch_function__` does not know by name.
    def type(self, *args: Any, **kwargs: Any) -> Any:
        return self if deferred.is_idle_cast("type", (self, *args), kwargs) else super().type(*args, **kwargs)

    def is_pinned(self, *args: Any, **kwargs: Any) -> bool:
        waiting = _waiting(self)
        return waiting[0].is_pinned if waiting else computed(self).is_pinned(*args, **kwargs)

    def pin_memory(self, *args: Any, **kwargs: Any) -> Any:
        if not (waiting := _waiting(self)):
            return computed(self).pin_memory(*args, **kwargs)
        contents, collated = waiting
        if contents.is_pinned:
            return self
        collated.packed.pin(*args, **kwargs)
        return type(self)(_Contents(collated, contents.field, is_pinned=True))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _MAY_MOVE and not deferred.is_idle_cast(name, args, kwargs):
            return _moving(func, args, kwargs or {})
        return super().__torch_function__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func.overloadpacket in _WHOLE_IN_INFERENCE:
            with torch._C.DisableTorchFunctionSubclass():
                return func.decompose(*args, **kwargs or {})
        moved = None
        if func is _TO_COPY and (device := (kwargs or {}).get("device")):
            moved = _move(args[0], device, lambda batch: func(batch, **kwargs), kwargs.get("non_blocking"))
        elif func is _COPY and not isinstance(args[0], DeferredTensor):
            moved = _move(args[1], args[0].device, lambda batch: func(args[0], batch), args[2:] == (True,))
        return super().__torch_dispatch__(func, types, args, kwargs) if moved is None else moved


class LateTvImage(LateBatch, tv_tensors.Image):
    stands_for = tv_tensors.Image


@torch.compiler.disable
def _move(tensor: Any, device: torch.device, copy: run.Copy, non_blocking: Any) -> torch.Tensor | None:
    engine, waiting = selection.choice().device_engine, _waiting(tensor)
    if not (waiting and engine and engine.device_type == device.type):
        return None
    index = engine.runtime.current_device() if device.index is None else device.index
    return waiting[1].move(waiting[0].field, index, copy, not non_blocking)


def late_batch(collated: LateFields, field: int) -> torch.Tensor:
    is_plain = collated.packed.layouts[field].cls is torch.Tensor
    batch = (LateBatch if is_plain else LateTvImage)(_Contents(collated, field))
    return batch if deferred.is_supported else computed(batch)  # a loop may outlive `unpatch()`


def late_fields_of(leaf: Any) -> LateFields | None:
    waiting = _waiting(leaf)
    return waiting[1] if waiting else None
