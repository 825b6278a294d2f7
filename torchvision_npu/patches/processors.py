"""The image and video processors of transformers: what they do to pixels is recorded, and run at the end.

Only the methods that all of them share are patched, once the script has imported those.
"""

from __future__ import annotations

import functools
import inspect
import math
import os
from contextlib import suppress
from itertools import chain
from types import FunctionType
from typing import Any, Callable, NamedTuple

import numpy as np
import torch
from PIL import Image

from .. import report, settings
from ..deferred import recorded, recording
from ..deferred import tensor as deferred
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
_TRUSTED = _LIBRARY, "torch", "torchvision_npu", "huggingface_hub"  # whose decorators its methods have
_CALLED_AROUND = {"__call__": ("__init__", "__call__"), "preprocess": ("__init__", "__call__", "preprocess")}
_PURPOSE = "Records what a processor's call does to pixels, and runs it in one pass at the end"
_SHORTEST_SIDE = 5  # a shorter one may be taken for the channels


class _Method(NamedTuple):
    cls: type
    name: str
    original: Callable[..., Any]


def _is_foreign(member: Any) -> bool:
    """It goes by the code's globals, because `functools.wraps` copies a function's own names."""
    kind = type(member)
    if kind is FunctionType:
        home = member.__globals__.get("__name__", "").partition(".")[0]
        return home not in _TRUSTED or _is_foreign(vars(member).get("__wrapped__"))
    if isinstance(member, type) or not (callable(member) or hasattr(kind, "__get__")):
        return False
    for name in "__func__", "__wrapped__", "fget", "func":
        if hasattr(member, name):
            return _is_foreign(getattr(member, name))
    return kind.__module__ != "builtins"


def _replaced_in(classes: tuple[type, ...], method: _Method, around: tuple[str, ...]) -> list[str]:
    replaced = [method.name] * _is_foreign(method.original)
    for cls in classes:
        replaced += (name for name, member in vars(cls).items() if name not in around and _is_foreign(member))
        around = ("__init__",) if cls is method.cls else around
    return replaced


# With the members that were looked at, which keeps their ids their own.
_replaced: dict[tuple[type, _Method], tuple[list[int], list[Any], list[str]]] = {}


def _require_own_code(processor: Any, method: _Method) -> None:
    """A script's code may hand a tensor to a compiled extension. Code around the call gets none."""
    classes, key = type(processor).__mro__[:-1], (type(processor), method)
    around = _CALLED_AROUND.get(method.name, _CALLED_AROUND["preprocess"])
    members = list(chain.from_iterable(vars(cls).values() for cls in classes))
    if _replaced.get(key, [None])[0] != (ids := list(map(id, members))):
        _replaced[key] = ids, members, _replaced_in(classes, method, around)
    on_self = [name for name, member in vars(processor).items() if callable(member) and name not in around]
    for name in on_self + _replaced[key][2]:
        if any(name in vars(cls) and cls.__module__.partition(".")[0] == _LIBRARY for cls in classes):
            raise Declined(f"the script, or a remote model, has its own `{name}`")


def _recording(method: _Method, processor: Any, call: Callable[[Any], Any], pixels: Any, options: Any) -> Any:
    if recording.current():
        return call(pixels)
    try:
        engine.require_core()
        require(deferred.is_supported and deferred.can_become_ordinary, "it needs torch 2.3 or later")
        is_in_mode = tensors.is_in_mode() or torch.jit.is_tracing() or is_autocasting()
        require(not is_in_mode, "a torch mode is active")
        _require_own_code(processor, method)
    except Declined as declined:
        if method.name == "preprocess":
            report.note(recording.OPERATION, report.STOCK, reason=declined.reason)
    else:
        with Recording(joining.shared):
            return call(pixels)
    return call(pixels)


def _borrowed(into: Recording, value: Any) -> Any:
    if not isinstance(value, torch.Tensor) or type(value) is recorded.RecordedTensor:
        return value
    value = deferred.for_reading(value)
    is_plain = type(value) is torch.Tensor and value.is_cpu and value.layout == torch.strided
    is_special = not is_plain or value.requires_grad or value.is_neg() or value.is_nested
    if is_special or value.dtype not in (torch.uint8, torch.float32) or tensors.is_being_traced(value):
        into.decline("the pixels are not a plain CPU tensor of uint8 or float32")
    elif value.numel() < recorded.LEAST_VALUES:
        into.decline(recording.SMALL)
    else:
        return recorded.borrowed(into, value)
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
    if type(value) is np.ndarray and value.dtype == np.uint8 and value.flags.c_contiguous:
        shape = value.shape
    elif isinstance(value, Image.Image) and type(value).__module__.startswith("PIL."):
        shape = (*value.size, 3) if value.mode == "RGB" and "transparency" not in value.info else ()
    else:
        return False
    is_rgb = len(shape) == ndim and shape[-1] == 3 and min(shape[-3:-1]) >= _SHORTEST_SIDE
    return is_rgb and math.prod(shape) >= recorded.LEAST_VALUES


def _from_rgb(into: Recording, value: Any, rule: layouts.StrideRule) -> torch.Tensor:
    if type(value) is np.ndarray:
        pixels = recorded.borrowed(into, torch.from_numpy(value).movedim(-1, -3))
        return recorded.laid_out(pixels, layouts.strides_of(pixels.shape, rule))
    value.load()
    require(_is_rgb(value, 3))  # loading may have found a transparent colour
    return recorded.of_image(into, value, layouts.strides_of((3, value.height, value.width), rule))


def _recording_on_cpu(options: dict[str, Any]) -> Recording | None:
    into = recording.current()
    if into and str(options.get("device")) not in ("None", "cpu"):
        into.decline(recording.TO_DEVICE)
        return None
    return into


def _key(processor: Any, options: dict[str, Any]) -> tuple[Any, ...]:
    return type(processor), *map(options.get, ("do_convert_rgb", "input_data_format"))


def _taking_image(
    method: _Method, processor: Any, call: Callable[[Any], Any], image: Any, options: Any
) -> Any:
    if not (into := _recording_on_cpu(options)):
        return call(image)
    if isinstance(image, torch.Tensor):
        return call(_borrowed(into, image))
    with suppress(Declined):
        require(_is_rgb(image, 3))
        return _from_rgb(into, image, _stride_rule(call, _key(processor, options), image))
    return _borrowed(into, call(image))


def _taking_videos(
    method: _Method, processor: Any, call: Callable[[Any], Any], videos: Any, options: Any
) -> Any:
    if type(videos) is not list or not (into := _recording_on_cpu(options)):
        return call(videos)
    with suppress(Declined):
        require(videos and all(_is_rgb(video, 4) for video in videos))
        rule = _stride_rule(lambda it: call([it])[0], _key(processor, options), videos[0])
        return [_from_rgb(into, video, rule) for video in videos]
    pairs = zip(videos, call([_borrowed(into, video) for video in videos]))
    return [it if isinstance(video, torch.Tensor) else _borrowed(into, it) for video, it in pairs]


def _fetching(method: _Method, processor: Any, call: Callable[[Any], Any], paths: Any, options: Any) -> Any:
    """A file has to be decoded at once, since a damaged one must raise here. Threads can share that."""
    if type(paths) is list and len(paths) > 1 and (count := threads.available()) > 1:
        with suppress(Declined):
            require(all(type(path) is str and os.path.isfile(path) for path in paths))
            require(not tensors.is_in_mode())
            _require_own_code(processor, method)
            return threads.mapped(call, paths, count)
    return call(paths)


def _patch(path: str, name: str, handle: Callable[..., Any]) -> Patch:
    """`handle` is given the method's first argument, and a function that calls the method with another."""

    def make(own: Any) -> Any:
        cls = resolve(path)
        first = list(inspect.signature(getattr(cls, name)).parameters)[1]

        def inherited(self: Any, *args: Any, **kwargs: Any) -> Any:
            return getattr(super(cls, self), name)(*args, **kwargs)

        # Releases differ in which class defines it, and the Pillow-backed classes share some of those.
        method = _Method(cls, name, own or inherited)

        @functools.wraps(getattr(cls, name))
        def replacement(self: Any, *args: Any, **kwargs: Any) -> Any:
            original = method.original
            if is_compiling() or settings.backend() != "npu" or bool(args) == (first in kwargs):
                return original(self, *args, **kwargs)
            if not args:
                return handle(
                    method, self, lambda it: original(self, **kwargs | {first: it}), kwargs[first], kwargs
                )
            if len(args) > 1 and handle is not _recording:  # the others read options by their names
                return original(self, *args, **kwargs)
            return handle(method, self, lambda it: original(self, it, *args[1:], **kwargs), args[0], kwargs)

        return replacement

    return Patch(f"{path}.{name}", make, _PURPOSE, is_addition=True)


def _patches_of(module: str, cls: str, **handles: Callable[..., Any]) -> OnImport:
    module = f"{_LIBRARY}.{module}"
    handles |= dict.fromkeys(_CALLED_AROUND, _recording)
    patches = [_patch(f"{module}.{cls}", name, handle) for name, handle in handles.items()]
    # A module that only stands for its successor has no file, and warns when it is asked for the class.
    return OnImport(patches, (*tensors.NEEDS, *recorded.NEEDS), feature=f"{module}.__file__", module=module)


PATCHES: list[PatchOrGroup] = [
    _patches_of(
        "image_processing_backends", "TorchvisionBackend", process_image=_taking_image, fetch_images=_fetching
    ),
    _patches_of("image_processing_utils_fast", "BaseImageProcessorFast", _process_image=_taking_image),
    _patches_of("video_processing_utils", "BaseVideoProcessor", _prepare_input_videos=_taking_videos),
]
