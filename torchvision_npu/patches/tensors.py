"""Functionals on tensors: one dispatcher that records a call, or offers it to the tensor's engine."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, Callable

import torch
from torchvision import tv_tensors
from torchvision.transforms.v2 import functional as v2

from .. import report, settings
from ..deferred import recorded
from ..deferred.sample import pending, with_steps
from ..deferred.tensor import DeferredTensor, computed
from ..engines import Declined, selection, stock
from ..engines.host import engine as host
from ..engines.host import samples
from ..engines.host.tensor.kernels import TENSOR_KERNELS, applied
from ..records.steps import TORCH, Api, Crop, Resize, Steps, ToTensor
from ..video.tensor import DeferredClip
from . import arguments
from .mechanics import intercepting

Runner = Callable[[torch.Tensor, Steps], torch.Tensor]

NEEDS = (
    "torch._C._is_tracing",
    "torch._C._len_torch_function_stack",
    "torch._C._len_torch_dispatch_stack",
    "torch._C.DisableTorchFunctionSubclass",
    "torch._C._functorch.is_functorch_wrapped_tensor",
    "torch.autograd.forward_ad._current_level",
)

_TV_CLASSES = (tv_tensors.Image, tv_tensors.Video)
_IMAGE_CLASSES = (torch.Tensor, *_TV_CLASSES)
_HOST_KERNELS = {step.operation: kernel for step, kernel in TENSOR_KERNELS.items()}


def _run_on_host(tensor: torch.Tensor, steps: Steps) -> torch.Tensor:
    host.require_core()
    for step in steps:
        tensor = applied(tensor, step)
    return tensor


def _translated(translator: arguments.Translator, subject: Any, args: Any, kwargs: Any) -> Steps:
    steps = arguments.translate(translator, subject, args, kwargs)
    if steps and steps[0].arithmetic != TORCH:  # a conversion has no other
        return tuple(step.replace(arithmetic=TORCH) for step in steps)
    return steps


def is_in_mode() -> bool:
    """A mode changes what stock's tensors are made of, or watches them being made."""
    return bool(torch._C._len_torch_function_stack() or torch._C._len_torch_dispatch_stack())


def is_being_traced(tensor: torch.Tensor) -> bool:
    """A tracer would not see an engine write through a pointer."""
    return (
        torch.jit.is_tracing()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        or torch.autograd.forward_ad._current_level >= 0
    )


def _is_for_torch(tensor: torch.Tensor, operation: str) -> bool:
    """Asked first, so that the many calls on CPU tensors where the core cannot win cost next to nothing."""
    if not tensor.is_cpu:
        return False
    kernel = _HOST_KERNELS.get(operation)
    if kernel is None or tensor.dtype is not kernel.takes:
        return True
    return torch.jit.is_tracing() or not kernel.wins(tensor)  # a tracer warns when a size is tested


def _runner_for(tensor: Any, operation: str) -> Runner | None:
    """None means that no engine is concerned, which the profile does not count as declining."""
    cls, backend = type(tensor), settings.backend()
    if backend in settings.STOCK_BACKENDS or cls not in _IMAGE_CLASSES:
        return None
    if cls is torch.Tensor:
        return None if _is_for_torch(tensor, operation) else _engine_for(tensor, backend)
    with torch._C.DisableTorchFunctionSubclass():  # which costs a TVTensor microseconds for each attribute
        return None if _is_for_torch(tensor, operation) else _engine_for(tensor, backend)


def _engine_for(tensor: torch.Tensor, backend: str) -> Runner | None:
    if tensor.is_cpu:
        runner: Runner | None = _run_on_host
    elif backend != "npu":
        return None
    else:
        engine = selection.choice().device_engine
        is_its_own = engine and tensor.device.type == engine.device_type
        engine = selection.opened(tensor.device.index).device_engine if is_its_own else None
        runner = engine.run if engine else None
    if runner is None or tensor.requires_grad or tensor.layout != torch.strided or is_being_traced(tensor):
        return None
    return runner if tensor.ndim >= 3 and not tensor.is_nested and tensor.numel() else None


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if type(tensor) is torch.Tensor else tensor.as_subclass(torch.Tensor)


def _run(runner: Runner, tensor: torch.Tensor, steps: Steps, cls: type) -> torch.Tensor:
    result = runner(_plain(tensor), steps)
    return result if cls is torch.Tensor else result.as_subclass(cls)


def _is_aliasing(kwargs: dict[str, Any]) -> bool:
    """Spares the commonest resize that the host declines from being translated first."""
    return (
        kwargs.get("antialias") is False
        and arguments.interpolation_name(kwargs.get("interpolation")) != "nearest"
    )


def _keeps_tv_class(operation: str, tensor: torch.Tensor) -> bool:
    """For v1. `clone` and `to` keep it, as every operation does after `set_return_type("TVTensor")`."""
    if operation == "erase" or (operation == "to_dtype" and tensor.dtype.is_floating_point):
        return True
    return type(torch.empty(0, device="cpu").as_subclass(tv_tensors.Image).neg()) is not torch.Tensor


def dispatching(operation: str, translator: arguments.Translator, api: Api) -> Callable[[Any], Any]:
    kernel = _HOST_KERNELS.get(operation)
    host_operation = operation if kernel and (api == "v2" or not kernel.is_v2_only) else ""

    takes = kernel.takes if kernel and host_operation else None
    wins: Any = kernel and kernel.wins

    def is_for_stock(it: Any) -> bool:
        """`_is_for_torch` in one frame, since on a tiny tensor each one shows."""
        return (
            type(it) is torch.Tensor
            and it.is_cpu
            and (it.dtype is not takes or torch._C._is_tracing() or not wins(it))
        )

    def in_processor(original: Any, tensor: Any, args: Any, kwargs: Any) -> Any:
        """torchvision's own crops, padding and arithmetic end in operations that the tensor records."""
        if operation != Resize.operation:
            return original(tensor, *args, **kwargs)
        try:
            arguments.require(tensor.ndim >= 3)
            steps = _translated(translator, tensor, args, kwargs)
            if not steps:
                return original(tensor, *args, **kwargs)
            arguments.require(len(steps) == 1 and isinstance(steps[0], Resize))
            return recorded.resized(tensor, steps[0])
        except Declined as declined:
            recorded.decline((tensor,), f"{operation}: {declined.reason}")
        return handle(original, computed(tensor), *args, **kwargs)

    def handle(original: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        cls = type(tensor)
        if cls is recorded.RecordedTensor:
            return in_processor(original, tensor, args, kwargs)
        on_host = "" if _is_aliasing(kwargs) else host_operation
        if not on_host and cls is torch.Tensor and tensor.is_cpu:
            return original(tensor, *args, **kwargs)
        if api == "v1" and cls is not torch.Tensor:
            if isinstance(tensor, _TV_CLASSES) and _keeps_tv_class(operation, tensor):
                return original(computed(tensor), *args, **kwargs)
            cls = torch.Tensor  # only v2 keeps an Image an Image
        if isinstance(tensor, DeferredClip):
            if operation in ("crop", "center_crop", "erase", "normalize"):  # they may give a view, or write
                return original(tensor, *args, **kwargs)
            return tensor.reading(lambda frames: handle(original, frames, *args, **kwargs))
        try:
            if isinstance(tensor, DeferredTensor):
                with suppress(Declined):
                    if pending(tensor):
                        return with_steps(tensor, _translated(translator, tensor, args, kwargs), cls)
                return handle(original, computed(tensor), *args, **kwargs)
            if runner := _runner_for(tensor, on_host):
                plain = _plain(tensor)
                if steps := _translated(translator, plain, args, kwargs):
                    return _run(runner, plain, steps, cls)
        except Declined as declined:
            reason = declined.reason
        else:
            return original(tensor, *args, **kwargs)
        with report.declined(operation, reason):
            return stock.call(original, computed(tensor), *args, **kwargs)

    return intercepting(handle, is_for_stock)


def resizing_masks(translator: arguments.Translator) -> Callable[[Any], Any]:
    """Only on the host, which is exact."""

    def handle(original: Any, mask: Any, *args: Any, **kwargs: Any) -> Any:
        if settings.backend() in settings.STOCK_BACKENDS or type(mask) is not tv_tensors.Mask:
            return original(mask, *args, **kwargs)
        plain = _plain(mask)
        planes = plain[None] if plain.ndim == 2 else plain
        try:
            if planes.is_cpu and _runner_for(planes, "resize"):
                steps = _translated(translator, tuple(planes.shape[-2:]), args, kwargs)
                if steps and isinstance(steps[-1], Resize):
                    result = _run_on_host(planes, steps)
                    return (result if planes is plain else result[0]).as_subclass(tv_tensors.Mask)
        except Declined as declined:
            reason = declined.reason
        else:
            return original(mask, *args, **kwargs)
        with report.declined("resize", reason):
            return original(mask, *args, **kwargs)

    return intercepting(handle)


@intercepting
def five_crop(original: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    """v2's kernel calls the crop kernel directly, where no patch sees it."""
    runner = _runner_for(tensor, Crop.operation)
    if runner is None:
        return original(tensor, *args, **kwargs)
    try:
        crops = _translated(arguments.of_size(arguments.five_crop), tensor, args, kwargs)
        return tuple(_run(runner, tensor, (crop,), type(tensor)) for crop in crops)
    except Declined as declined:
        reason = declined.reason
    with report.declined(Crop.operation, reason):
        return original(tensor, *args, **kwargs)


@intercepting
def ten_crop(original: Any, tensor: Any, size: Any, vertical_flip: Any = False) -> Any:
    if _runner_for(tensor, Crop.operation) is None:
        return original(tensor, size, vertical_flip)
    crops = v2.five_crop(tensor, size)
    return crops + v2.five_crop((v2.vertical_flip if vertical_flip else v2.horizontal_flip)(tensor), size)


def to_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """For the loader's uint8 tensor, which stock `to_tensor` refuses."""
    step, reason = ToTensor(torch.get_default_dtype()), "no engine takes this tensor"
    try:
        if runner := _runner_for(tensor, step.operation):
            return _run(runner, tensor, (step,), torch.Tensor)
        if tensor.is_cpu and tensor.numel():
            host.require_core()
            out = torch.empty(tensor.shape, dtype=step.dtype, device="cpu")
            samples.expand(computed(tensor), (step,), out)
            return out
    except Declined as declined:
        reason = declined.reason
    with report.declined(step.operation, reason):
        return stock.run(tensor, step)
