"""Chooses the engine that `TORCHVISION_NPU_ENGINE` asks for."""

from __future__ import annotations

import threading
from functools import cache
from importlib import import_module
from typing import NamedTuple

from torch.utils.data import get_worker_info

from .. import settings
from . import DeviceEngine, Unusable


class Choice(NamedTuple):
    device_engine: DeviceEngine | None  # None leaves everything to the host engine
    passed_over: dict[str, str]  # why each other engine was not chosen

    @property
    def name(self) -> str:
        return self.device_engine.name if self.device_engine else "host"


def choice() -> Choice:
    """Raises `Unusable` if an engine was asked for by name and cannot work."""
    return _choose(settings.requested_engine())


def engine_for_loading() -> DeviceEngine | None:
    """The engine that this process may send files to. Workers and forked children have none."""
    if get_worker_info() is not None:
        return None
    engine = choice().device_engine
    return engine if engine and engine.is_open_to_this_process() else None


def why_no_engine_for_loading() -> str:
    """For the profile. '' in a worker, and where the machine has no device."""
    if get_worker_info() is not None:
        return ""
    if choice().device_engine:
        return "a forked process cannot use its parent's device"
    return choice().passed_over["dvpp"] if settings.requested_engine() == "host" else ""


_main_thread_devices: dict[DeviceEngine, int] = {}


def training_device(engine: DeviceEngine) -> int:
    """The current device. A background thread starts on device 0, whichever one its rank has chosen."""
    runtime = engine.runtime
    index = runtime.current_device()
    if threading.current_thread() is threading.main_thread():
        _main_thread_devices[engine] = index
    elif index == 0:
        index = _main_thread_devices.get(engine)
    # Where the main thread has never loaded anything, the model's memory tells.
    return max(range(runtime.device_count()), key=runtime.memory_allocated) if index is None else index


@cache
def _create(name: str) -> DeviceEngine:
    """Once for `auto` and for its own name, because each engine takes streams."""
    return import_module(f".{name}", __package__).create()


@cache
def _choose(requested: str) -> Choice:
    wanted = "dvpp" if requested == "auto" else requested
    passed_over = {
        name: f"TORCHVISION_NPU_ENGINE is {requested}" for name in ("dvpp", "cuda") if name != wanted
    }
    if wanted == "host":
        return Choice(None, passed_over)
    try:
        return Choice(_create(wanted), passed_over)
    except Unusable as cause:
        if requested != "auto":
            raise Unusable(f"TORCHVISION_NPU_ENGINE is {requested}, but {cause}") from cause
        return Choice(None, {wanted: str(cause), **passed_over})
