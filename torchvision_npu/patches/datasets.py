"""The loaders, and the datasets that call them."""

from __future__ import annotations

import functools
import gc
import inspect
import multiprocessing
import os
import pkgutil
import re
import sys
import threading
import weakref
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any, Callable

from torch.utils.data import Dataset
from torchvision.datasets import VisionDataset, folder

from .. import settings
from ..deferred import fetch, loading
from ..engines import selection
from ..originals import with_subclasses
from . import arrays, backend
from .mechanics import standing_in

_BACKEND, _DEVICE = "_torchvision_npu_backend", "_torchvision_npu_device"
_ENABLED = "accelerate_enable"
_STOCK_LOADER = folder.default_loader
_pil_loaders: set[object] = set()  # our own, which may be skipped, unlike a script's replacement
_IMPORTING_PROCESS = os.getpid()
# A generator that `__iter__` returns counts too. `__iter__` itself does not, as it may be a progress bar's.
_MAKES_SAMPLES = re.compile(r"\b__getitems?__\b|\b__iter__\.<locals>")


def _own_backend(dataset: Any) -> str | None:
    name = vars(dataset).get(_BACKEND)
    return "PIL" if name == "npu" and vars(dataset).get(_ENABLED) is False else name


def _as_path(path: Any) -> Any:
    """Decodes a path given as bytes, which `open_image` would take for the file's contents."""
    return os.fsdecode(path) if isinstance(path, bytes) else path


def _load_image(path: Any) -> Any:
    if settings.backend() == "cv2":
        return arrays.to_array(loading.open_image(_as_path(path)))
    return _STOCK_LOADER(path)


def _enclosed(function: Any) -> list[Any]:
    return gc.get_referents(*getattr(function, "__closure__", None) or ())


def _methods_of(classes: list[type]) -> Iterator[FunctionType]:
    """Gives the functions that the classes define or inherit, and those behind their decorators."""
    bases = {base for cls in classes for base in cls.__mro__}
    members = [member for base in bases for member in list(vars(base).values())]
    seen: set[object] = set()
    for member in members:
        kind = type(member)
        if kind is FunctionType and member not in seen:
            seen.add(member)
            if hasattr(member, "__wrapped__"):  # the wrapper's code also serves other classes
                members.append(member.__wrapped__)
                continue
            yield member
            members += _enclosed(member)
        elif kind is not FunctionType and hasattr(kind, "__get__") and id(member) not in seen:
            seen.add(id(member))  # a property, a classmethod, or a decorator that is an object
            for part in *gc.get_referents(member), *_enclosed(kind.__get__):
                members.extend(part.values() if type(part) is dict else [part])


@functools.lru_cache(maxsize=64)
def _has_dataset_method(codes: tuple[CodeType, ...], classes: tuple[weakref.ref[type], ...]) -> bool:
    """The search takes as long as a decode, so its answer is kept. `classes` is here for the key."""
    return any(method.__code__ in codes for method in _methods_of(with_subclasses(Dataset)))


def _is_in_a_dataset(frame: FrameType | None) -> bool:
    """It goes by each caller's code. Before Python 3.13, reading `f_locals` keeps the locals alive."""
    methods = []
    while frame:
        code = frame.f_code
        if _MAKES_SAMPLES.search(getattr(code, "co_qualname", code.co_name)):  # it need not be a `Dataset`
            return True
        if code.co_argcount or not code.co_flags & inspect.CO_VARARGS:  # and so no shared wrapper
            methods.append(code)
        frame = frame.f_back
    return bool(methods) and _has_dataset_method(
        tuple(methods), tuple(map(weakref.ref, with_subclasses(Dataset)))
    )


def _is_main_thread_of_main_process() -> bool:
    return (
        threading.current_thread() is threading.main_thread()
        and os.getpid() == _IMPORTING_PROCESS
        and multiprocessing.parent_process() is None
        and not backend.is_starting_as_child()
    )


def _gives_tensor() -> bool:
    return (
        settings.backend() == "npu"
        and not settings.script_is_unedited
        and _is_main_thread_of_main_process()
        and fetch.current().is_idle
        and not _is_in_a_dataset(sys._getframe(2))
    )


class DefaultLoader:
    """Pickles under torchvision's name for it, so a saved dataset also opens without this package."""

    def __init__(self, original: Any) -> None:
        functools.update_wrapper(self, original)

    def __call__(self, path: Any) -> Any:
        if _gives_tensor():
            return loading.load_tensor(_as_path(path))
        return _load_image(path)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, ("torchvision.datasets.folder:default_loader",)


def pil_loader(original: Any) -> Any:
    """Classes that bound the stock `default_loader` before the import reach this when they call it."""

    def load(path: Any) -> Any:
        return loading.open_image(_as_path(path)) if settings.backend() == "npu" else original(path)

    _pil_loaders.add(load)
    return standing_in(original, load)


def _load_for_dataset(name: str, device_index: int | None, path: Any) -> Any:
    if device_index is not None:
        fetch.current().device_index = device_index
    is_backend_set = name == "npu" and settings.thread.backend == "npu"
    if is_backend_set and type(path) is str and folder.pil_loader in _pil_loaders:
        return loading.open_image(path)
    with settings.using(name):
        return _load_image(path)


class LoaderAttribute:
    """`dataset.loader`. In place of `default_loader` it gives an image, under the dataset's own backend.

    As an attribute it also serves subclasses that write their own `__getitem__`.
    """

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, dataset: Any, owner: type | None = None) -> Any:
        state = vars(dataset) if dataset is not None else {}
        if self.name not in state:  # a mixin may have an attribute of this name
            return getattr(super(VisionDataset, owner if dataset is None else dataset), self.name)
        loader = state[self.name]
        if loader is not _STOCK_LOADER and type(loader) is not DefaultLoader:
            return loader
        name = _own_backend(dataset) or settings.backend()
        if name in settings.STOCK_BACKENDS and name == settings.backend():
            return loader
        return functools.partial(_load_for_dataset, name, state.get(_DEVICE))

    def __set__(self, dataset: Any, loader: Any) -> None:
        vars(dataset)[self.name] = folder.default_loader if loader is _STOCK_LOADER else loader

    def __delete__(self, dataset: Any) -> None:
        del vars(dataset)[self.name]


def remembering_backend(original: Any) -> Any:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        vars(self)[_BACKEND] = settings.backend()
        original(self, *args, **kwargs)

    return functools.update_wrapper(__init__, original)


def under_own_backend(original: Any) -> Any:
    def __getitem__(self: Any, index: Any) -> Any:
        thread = settings.thread
        if _DEVICE in vars(self):  # a custom loader would not pass it on
            fetch.current().device_index = vars(self)[_DEVICE]
        outer, thread.backend = thread.backend, _own_backend(self) or thread.backend
        try:
            return original(self, index)
        finally:
            thread.backend = outer

    return functools.update_wrapper(__getitem__, original)


def set_accelerate_npu(self: Any, npu: int = -1) -> None:
    """Gives this dataset the 'npu' backend. Its batches start ahead on device `npu`; -1 waits for a move."""
    if not isinstance(npu, int) or npu < -1:
        raise ValueError(f"npu must be a device index or -1, not {npu!r}")
    backend.prepare_npu()
    vars(self).update({_BACKEND: "npu", _DEVICE: None if npu == -1 else npu})
    if _ENABLED in vars(self):
        vars(self)[_ENABLED] = True


def accelerate_enable(dataset: Any) -> bool:
    return (_own_backend(dataset) or settings.backend()) == "npu"


def device(dataset: Any) -> str:
    """Where to move its batches. Asking opens no device."""
    engine = selection.engine_for_loading() if accelerate_enable(dataset) else None
    if engine is None:
        return "cpu"
    index = vars(dataset).get(_DEVICE)
    if index is None:
        index = engine.runtime.current_device() if engine.runtime.is_initialized() else 0
    return f"{engine.device_type}:{index}"


class DefaultAttribute:
    """Computed at each read. It gives way to an attribute of the dataset, of a subclass or of a mixin."""

    def __init__(self, compute: Callable[[Any], Any]) -> None:
        self.compute = compute

    def __get__(self, dataset: Any, owner: type | None = None) -> Any:
        inherited = super(folder.DatasetFolder, owner if dataset is None else dataset)
        if dataset is None or hasattr(inherited, self.compute.__name__):
            return getattr(inherited, self.compute.__name__)
        return self.compute(dataset)
