"""The image and video processors of transformers: what they do to pixels is recorded, and run at the end.

Only the methods that all of them share are patched, once the script has imported those.
"""

from __future__ import annotations

import functools
import math
import os
from contextlib import suppress
from types import FunctionType
from typing import Any, Callable

import numpy as np
import torch
from PIL import Image

from .. import report, settings
from ..deferred import recorded, recording
from ..deferred import tensor as deferred
from ..deferred.image import deferred_pixels
from ..deferred.recording import Recording
from ..engines.host import engine, threads
from ..engines.host.tensor import layouts
from ..loader import joining
from ..modes import is_autocasting, is_compiling
from ..records import Declined
from . import tensors
from .arguments import require
from .mechanics import Patch, PatchOrGroup, resolve
from .on_import import OnImport

_LIBRARY = "transformers"
_CALLED_AROUND = {"__call__": ("__init__", "__call__"), "preprocess": ("__init__", "__call__", "preprocess")}
_PURPOSE = "Records what a processor's call does to pixels, and runs it in one pass at the end"
_SHORTEST_SIDE = 5  # a shorter one may be taken for the channels


def _is_foreign(member: Any) -> bool:
    """It goes by the code's globals, because `functools.wraps` copies a function's own names."""
    if type(member) is FunctionType:
        home = member.__globals__.get("__name__", "").partition(".")[0]
        if home not in (_LIBRARY, "torch", "torchvision_npu", "huggingface_hub"):
            return True
    elif isinstance(member, (staticmethod, classmethod)):
        return _is_foreign(member.__func__)
    return hasattr(member, "__wrapped__") and _is_foreign(member.__wrapped__)


def _require_own_code(processor: Any, entry: str) -> None:
    """A script's code may hand a tensor to a compiled extension. Only its overrides get any."""
    classes = type(processor).__mro__
    own = [vars(cls) for cls in classes if cls.__module__.partition(".")[0] == _LIBRARY]
    for members in vars(processor), *map(vars, classes):
        for name, member in members.items():
            is_replaced = callable(member) if members is vars(processor) else _is_foreign(member)
            if is_replaced and name not in _CALLED_AROUND[entry] and any(name in each for each in own):
                raise Declined(f"the script, or a remote model, has its own `{name}`")


def _recording(original: Any, entry: str) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or settings.backend() != "npu" or recording.current():
            return original(self, *args, **kwargs)
        try:
            engine.require_core()
            require(deferred.is_supported and deferred.can_become_ordinary, "it needs torch 2.3 or later")
            require(
                not (tensors.is_in_mode() or torch.jit.is_tracing() or is_autocasting()),
                "a torch mode is active",
            )
            _require_own_code(self, entry)
        except Declined as declined:
            if entry == "preprocess":
                report.note(recording.OPERATION, report.STOCK, reason=declined.reason)
        else:
            with Recording(joining.shared):
                return original(self, *args, **kwargs)
        return original(self, *args, **kwargs)

    return method


def _borrowed(call: Recording, value: Any) -> Any:
    is_plain = type(value) is torch.Tensor and value.is_cpu and value.layout == torch.strided
    if (
        not is_plain
        or value.dtype not in (torch.uint8, torch.float32)
        or value.requires_grad
        or value.is_neg()
    ):
        call.decline("the pixels are not a plain CPU tensor of uint8 or float32")
    elif value.is_nested or tensors.is_being_traced(value) or value.numel() < recorded.LEAST_VALUES:
        call.decline(recording.SMALL)
    else:
        return recorded.borrowed(call, value)
    return value


_rules: dict[tuple[Any, ...], layouts.StrideRule | None] = {}


def _stride_rule(convert: Callable[[Any], Any], key: tuple[Any, ...], like: Any) -> layouts.StrideRule:
    """Declines unless `convert` only moves the channels of such RGB pixels ahead, as an example shows."""
    ndim = like.ndim if type(like) is np.ndarray else 0
    if (key := (*key, ndim)) not in _rules:
        expected = layouts.example(layouts.Layout(((2, 0),) * (ndim - 3), 3, True), (7, 11))
        pixels = expected.movedim(-3, -1).numpy().copy()
        actual: Any = None
        with report.muted(), settings.using("PIL"), suppress(ValueError):
            actual = convert(pixels if ndim else Image.fromarray(pixels))
        agrees = type(actual) is torch.Tensor and actual.dtype is torch.uint8 and actual.equal(expected)
        _rules[key] = layouts.stride_rule(actual) if agrees else None
    if (rule := _rules[key]) is None:
        raise Declined("it does more than take the pixels")
    return rule


def _is_rgb(value: Any, ndim: int) -> bool:
    if type(value) is np.ndarray:
        is_dense = value.dtype == np.uint8 and value.ndim == ndim and value.flags.c_contiguous
        shape = value.shape if is_dense else (0,)
    else:
        is_opaque = (
            isinstance(value, Image.Image) and value.mode == "RGB" and "transparency" not in value.info
        )
        shape = (*value.size, 3) if is_opaque and ndim == 3 else (0,)
    return (
        shape[-1] == 3 and min(shape[-3:-1]) >= _SHORTEST_SIDE and math.prod(shape) >= recorded.LEAST_VALUES
    )


def _from_rgb(call: Recording, value: Any, rule: layouts.StrideRule) -> torch.Tensor:
    if type(value) is np.ndarray:
        pixels = recorded.borrowed(call, torch.from_numpy(value).movedim(-1, -3))
        return recorded.laid_out(pixels, layouts.strides_of(pixels.shape, rule))
    record = deferred_pixels(value).record()
    require(_is_rgb(value, 3))  # loading may have found a transparent colour
    shape = 3, value.height, value.width
    return recorded.of_record(call, record, shape, layouts.strides_of(shape, rule))


def _call_on_cpu(kwargs: dict[str, Any]) -> Recording | None:
    call = None if is_compiling() else recording.current()
    if call and str(kwargs.get("device")) not in ("None", "cpu"):
        call.decline(recording.TO_DEVICE)
        return None
    return call


def _options(processor: Any, kwargs: dict[str, Any]) -> tuple[Any, ...]:
    return type(processor), *map(kwargs.get, ("do_convert_rgb", "input_data_format"))


def _taking_image(original: Any, name: str) -> Callable[..., Any]:
    def method(self: Any, image: Any, *args: Any, **kwargs: Any) -> Any:
        if args or not (call := _call_on_cpu(kwargs)):
            return original(self, image, *args, **kwargs)
        if type(image) is torch.Tensor:
            return original(self, _borrowed(call, image), **kwargs)
        with suppress(Declined):
            require(_is_rgb(image, 3))
            rule = _stride_rule(lambda it: original(self, it, **kwargs), _options(self, kwargs), image)
            return _from_rgb(call, image, rule)
        result = original(self, image, **kwargs)
        return result if isinstance(image, torch.Tensor) else _borrowed(call, deferred.computed(result))

    return method


def _taking_videos(original: Any, name: str) -> Callable[..., Any]:
    def method(self: Any, videos: Any, *args: Any, **kwargs: Any) -> Any:
        if args or type(videos) is not list or not (call := _call_on_cpu(kwargs)):
            return original(self, videos, *args, **kwargs)
        with suppress(Declined):
            require(videos and all(_is_rgb(video, 4) for video in videos))
            rule = _stride_rule(
                lambda it: original(self, [it], **kwargs)[0], _options(self, kwargs), videos[0]
            )
            return [_from_rgb(call, video, rule) for video in videos]
        given = [_borrowed(call, it) if type(it) is torch.Tensor else it for it in videos]
        pairs = zip(videos, original(self, given, **kwargs))
        return [it if isinstance(video, torch.Tensor) else _borrowed(call, it) for video, it in pairs]

    return method


def _fetching(original: Any, name: str) -> Callable[..., Any]:
    """A file has to be decoded at once, since a damaged one must raise here. Threads can share that."""

    def method(self: Any, paths: Any, *args: Any, **kwargs: Any) -> Any:
        is_on = not (is_compiling() or args or kwargs) and settings.backend() == "npu" and type(paths) is list
        if is_on and len(paths) > 1 and (count := threads.available()) > 1 and not tensors.is_in_mode():
            with suppress(Declined):
                require(all(type(path) is str and os.path.isfile(path) for path in paths))
                _require_own_code(self, "preprocess")
                return threads.mapped(functools.partial(original, self), paths, count)
        return original(self, paths, *args, **kwargs)

    return method


def _patch(path: str, name: str, wrap: Callable[[Any, str], Any]) -> Patch:
    """Releases differ in which class defines the method, and the Pillow-backed classes share some."""

    def make(own: Any) -> Any:
        cls = resolve(path)

        def inherited(self: Any, *args: Any, **kwargs: Any) -> Any:
            return getattr(super(cls, self), name)(*args, **kwargs)

        return functools.wraps(own or getattr(cls, name))(wrap(own or inherited, name))

    return Patch(f"{path}.{name}", make, _PURPOSE, is_addition=True)


def _patches_of(module: str, cls: str, **wraps: Callable[[Any, str], Any]) -> OnImport:
    module = f"{_LIBRARY}.{module}"
    wraps |= dict.fromkeys(_CALLED_AROUND, _recording)
    patches = [_patch(f"{module}.{cls}", name, wrap) for name, wrap in wraps.items()]
    # A module that only stands for its successor has no file, and warns when it is asked for the class.
    return OnImport(patches, (*tensors.NEEDS, *recorded.NEEDS), feature=f"{module}.__file__", module=module)


PATCHES: list[PatchOrGroup] = [
    _patches_of(
        "image_processing_backends", "TorchvisionBackend", process_image=_taking_image, fetch_images=_fetching
    ),
    _patches_of("image_processing_utils_fast", "BaseImageProcessorFast", _process_image=_taking_image),
    _patches_of("video_processing_utils", "BaseVideoProcessor", _prepare_input_videos=_taking_videos),
]
