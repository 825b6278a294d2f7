"""Chooses the engine that `TORCHVISION_NPU_ENGINE` asks for."""

from __future__ import annotations

import warnings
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


# For each engine that has looked at its hardware: why it cannot work, or ''.
_verdicts: dict[DeviceEngine, str] = {}


def choice() -> Choice:
    """As far as can be told without the hardware. Raises `Unusable` if an engine asked for by name is so."""
    requested = settings.requested_engine()
    chosen = _choose(requested)
    if chosen.device_engine and (cause := _verdicts.get(chosen.device_engine)):
        return _without(chosen.name, cause, requested, chosen.passed_over)
    return chosen


def opened(index: int | None = None) -> Choice:
    """For the moment at which the script uses that device, or its current one.

    CANN reads ASCEND_RT_VISIBLE_DEVICES at its first call, and scripts set that after their imports.
    """
    engine = choice().device_engine
    if engine and engine not in _verdicts:
        try:
            engine.open(index)
        except Unusable as cause:
            _verdicts[engine] = str(cause)
            choice()  # an error, and no warning, if it was asked for by name
            warnings.warn(f"torchvision_npu: using the host engine, because {cause}.", stacklevel=2)
        else:
            _verdicts[engine] = ""
    return choice()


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
    has_device = settings.requested_engine() == "host" or any(_verdicts.values())
    return choice().passed_over["dvpp"] if has_device else ""


def _without(name: str, cause: str, requested: str, passed_over: dict[str, str]) -> Choice:
    if requested != "auto":
        raise Unusable(f"TORCHVISION_NPU_ENGINE is {requested}, but {cause}")
    return Choice(None, {name: cause, **passed_over})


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
        return _without(wanted, str(cause), requested, passed_over)
