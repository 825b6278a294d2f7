"""The loaders, and the datasets that call them."""

from __future__ import annotations

import functools
import os
import pkgutil
import re
import sys
import threading
from typing import Any, Callable

from torch.utils.data import Dataset, get_worker_info
from torchvision.datasets import VisionDataset, folder

from .. import settings
from ..deferred import fetch, loading
from ..engines import selection
from . import arrays, backend
from .mechanics import standing_in

_BACKEND, _DEVICE = "_torchvision_npu_backend", "_torchvision_npu_device"
_ENABLED = "accelerate_enable"
_STOCK_LOADER = folder.default_loader
_pil_loaders: set[object] = set()  # ours, as a script's own has to be called
# The last is for a generator that `__iter__` returns. `__iter__` itself may be a progress bar's.
_MAKES_SAMPLES = re.compile(r"\b__getitems?__\b|\b__iter__\.<locals>")


def _own_backend(dataset: Any) -> str | None:
    state = dataset.__dict__
    name = state[_BACKEND] if _BACKEND in state else None  # noqa: SIM401  (it runs for every sample)
    return "PIL" if name == "npu" and _ENABLED in state and state[_ENABLED] is False else name


def _as_path(path: Any) -> Any:
    """To `open_image`, bytes are the file itself."""
    return os.fsdecode(path) if isinstance(path, bytes) else path


def _load_image(path: Any) -> Any:
    if settings.backend() == "cv2":
        return arrays.to_array(loading.open_image(_as_path(path)))
    return _STOCK_LOADER(path)


def _is_in_a_dataset(frame: Any) -> bool:
    """A dataset need not be a `Dataset`."""
    while frame:
        code = frame.f_code
        if _MAKES_SAMPLES.search(getattr(code, "co_qualname", code.co_name)):
            return True
        if code.co_varnames[:1] == ("self",) and issubclass(type(frame.f_locals.get("self")), Dataset):
            return True
        frame = frame.f_back
    return False


def _is_for_a_dataset() -> bool:
    """Whether a loader or a dataset's method is among the callers, or may be waiting for this thread."""
    if not fetch.current().is_idle or get_worker_info() is not None:
        return True
    if threading.current_thread() is threading.main_thread():
        return _is_in_a_dataset(sys._getframe(2))
    return any(map(_is_in_a_dataset, sys._current_frames().values()))


class DefaultLoader:
    """Pickles under torchvision's name for it, so a saved dataset also opens without this package."""

    def __init__(self, original: Any) -> None:
        functools.update_wrapper(self, original)

    def __call__(self, path: Any) -> Any:
        if settings.backend() == "npu" and not (settings.script_is_unedited or _is_for_a_dataset()):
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
    if name == "npu" == settings.thread.backend and type(path) is str and folder.pil_loader in _pil_loaders:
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
        state = dataset.__dict__ if dataset is not None else {}
        if self.name not in state:
            return getattr(
                super(VisionDataset, owner if dataset is None else dataset), self.name
            )  # a mixin's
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
        if _DEVICE in self.__dict__:  # a custom loader would not pass it on
            fetch.current().device_index = self.__dict__[_DEVICE]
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
