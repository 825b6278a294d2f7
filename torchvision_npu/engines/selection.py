"""Chooses the engine that `TORCHVISION_NPU_ENGINE` asks for."""

from __future__ import annotations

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


@cache
def _choose(requested: str) -> Choice:
    wanted = "dvpp" if requested == "auto" else requested
    passed_over = {
        name: f"TORCHVISION_NPU_ENGINE is {requested}" for name in ("dvpp", "cuda") if name != wanted
    }
    if wanted == "host":
        return Choice(None, passed_over)
    try:
        return Choice(import_module(f".{wanted}", __package__).create(), passed_over)
    except Unusable as cause:
        if requested != "auto":
            raise Unusable(f"TORCHVISION_NPU_ENGINE is {requested}, but {cause}") from cause
        return Choice(None, {wanted: str(cause), **passed_over})
