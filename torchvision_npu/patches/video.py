"""Patches for torchvision's video, which has readers up to 0.25 and none after that."""

from __future__ import annotations

import functools
import sys
import threading
from operator import attrgetter
from types import ModuleType
from typing import Any, Callable

import torchvision

from .. import report, video
from ..deferred import image
from ..engines import Declined
from ..video import api, backend
from .backend import inherited_state, prepare_npu
from .mechanics import Patch, standing_in

_MODULE = "torchvision.io.video"
_READERS = "read_video", "read_video_timestamps"
_INHERITED = "torchvision_npu.video"
_HAS_STOCK_READERS = hasattr(torchvision.io, "read_video")


class _ThreadState(threading.local):
    sees_pyav = False


_thread = _ThreadState()


class _Inheritance:
    """Travels with every process that multiprocessing spawns, and sets the backend there."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherit, (backend.name,)


def _inherit(name: str | None) -> _Inheritance:
    backend.name = name
    if backend.is_npu():
        image.begin_use()  # a deferred clip needs the guards on tensors
    return _Inheritance()


def _setter(original: Any) -> Any:
    def set_video_backend(backend: str) -> None:
        if backend == "npu":
            prepare_npu()
        elif backend not in ("pyav", "video_reader", "cuda"):
            raise ValueError(f"Invalid video backend '{backend}'. Options are 'pyav' and 'npu'")
        elif original:
            original(backend)
        inherited_state()[_INHERITED] = _inherit(backend)

    return standing_in(original, set_video_backend) if original else set_video_backend


def _getter(original: Any) -> Any:
    def get_video_backend() -> str:
        if backend.is_npu():
            return "pyav" if _thread.sees_pyav else "npu"
        return original() if original else "pyav"

    return standing_in(original, get_video_backend) if original else get_video_backend


def _reader(name: str, original: Any) -> Any:
    ours = getattr(video, name)
    if not _HAS_STOCK_READERS:
        return ours

    def read(*args: Any, **kwargs: Any) -> Any:
        if backend.is_npu():
            return ours(*args, **kwargs)
        if not backend.is_on():
            return original(*args, **kwargs)
        try:
            return api.before_stock(ours, args, kwargs)
        except Declined as declined:
            reason = declined.reason
        with report.declined(name, reason):
            return original(*args, **kwargs)

    return standing_in(original, read)


def _supplied_module(original: Any) -> ModuleType:
    module = ModuleType(_MODULE)
    vars(module)["_check_av_available"] = api.require_pyav  # Open-Sora imports it
    return module


def _alias(name: str, original: Any) -> Any:
    return getattr(torchvision.io.video, name)


def _seeing_pyav(original: Any) -> Any:
    """For code that takes every backend but 'pyav' to mean a C++ decoder."""

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        before, _thread.sees_pyav = _thread.sees_pyav, True
        try:
            return original(*args, **kwargs)
        finally:
            _thread.sees_pyav = before

    return method


class _BackendPatch(Patch):
    def undo(self) -> None:
        super().undo()
        backend.name = None
        inherited_state().pop(_INHERITED, None)


class _ModulePatch(Patch):
    """From 0.26 torchvision's own `io/video.py` fails to import."""

    def _replace_attribute(self, owner: Any, name: str) -> Callable[[], None]:
        if _HAS_STOCK_READERS:
            return lambda: None
        undo_attribute = super()._replace_attribute(owner, name)
        sys.modules[self.path] = getattr(owner, name)

        def undo() -> None:
            undo_attribute()
            del sys.modules[self.path]

        return undo


class _OldPatch(Patch):
    """Has a target only in releases that have their own readers."""

    def apply(self) -> None:
        try:
            attrgetter(self.path.partition(".")[2])(torchvision)
        except AttributeError:
            return
        if _HAS_STOCK_READERS:
            super().apply()


def _table() -> list[Patch]:
    patches: list[Patch] = [
        _BackendPatch("torchvision.set_video_backend", _setter, "Accepts `'npu'`", is_addition=True),
        Patch("torchvision.get_video_backend", _getter, "Reports `'npu'`", is_addition=True),
        _ModulePatch(_MODULE, _supplied_module, "Supplied where missing", is_addition=True),
    ]
    reads = "Reads video under `'npu'`, defers a long clip, and is supplied where missing"
    early = "Up to 0.25: serves a reader that was imported before the patches"
    for name in _READERS:
        reader, alias = functools.partial(_reader, name), functools.partial(_alias, name)
        patches += [
            Patch(f"{_MODULE}.{name}", reader, reads, is_addition=True),
            Patch(f"torchvision.io.{name}", alias, reads, is_addition=True),
            _OldPatch(f"torchvision.datasets.video_utils.{name}", alias, "Up to 0.25: video datasets use it"),
            _OldPatch(f"torchvision.io._video_opt._{name}", reader, early),
        ]
    purpose = "Up to 0.25: treats `'npu'` as `'pyav'`"
    return [
        *patches,
        _OldPatch("torchvision.datasets.video_utils.VideoClips.get_clip", _seeing_pyav, purpose),
        _OldPatch("torchvision.io.VideoReader.__init__", _seeing_pyav, purpose),
    ]


PATCHES = _table()
