"""Chooses the engine that `TORCHVISION_NPU_ENGINE` asks for."""

from __future__ import annotations

from functools import cache
from importlib import import_module
from typing import NamedTuple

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
