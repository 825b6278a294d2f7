"""`set_image_backend`, and how child processes inherit it."""

from __future__ import annotations

import multiprocessing
import warnings
from typing import Any

import torchvision

from .. import settings
from ..deferred import image
from ..engines import selection
from ..engines.host import engine as host
from .mechanics import standing_in

_has_warned = False


def _begin_using_npu() -> None:
    settings.npu_was_used = True
    image.begin_use()


def _store(backend: str) -> None:
    settings.process_backend = torchvision._image_backend = backend
    if backend == "npu":
        _begin_using_npu()


def _inherit(backend: str, has_warned: bool, script_is_unedited: bool) -> _Inheritance:
    global _has_warned
    _has_warned |= has_warned
    settings.script_is_unedited = script_is_unedited
    _store(backend)
    return _Inheritance()


class _Inheritance:
    """Travels with every process that multiprocessing spawns, and sets the backend there.

    The environment would also reach unrelated programs, and would miss a fork server already running.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherit, (settings.process_backend, _has_warned, settings.script_is_unedited)


def inherited_state() -> dict[str, Any]:
    return multiprocessing.current_process()._config  # type: ignore[attr-defined]


def is_starting_as_child() -> bool:
    """A spawned child runs the script's top level again, before it has inherited anything."""
    return getattr(multiprocessing.current_process(), "_inheriting", False)


def prepare_npu() -> None:
    """Raises if the environment asks for something impossible. Says once if the user gets less than DVPP."""
    global _has_warned
    settings.precision()
    settings.cache_bound()
    choice = selection.choice()
    _begin_using_npu()
    inherited_state()["torchvision_npu"] = _Inheritance()
    if _has_warned or is_starting_as_child():
        return
    notes = []
    if choice.device_engine is None and settings.requested_engine() == "auto":
        notes.append(f"using the host engine, because {choice.passed_over['dvpp']}")
    if shortfall := host.shortfall():
        notes.append(shortfall)
    if notes:
        _has_warned = True
        warnings.warn(f"torchvision_npu: {'. '.join(notes)}.", stacklevel=3)


def setter(original: Any) -> Any:
    def set_image_backend(backend: str) -> None:
        if backend not in settings.BACKENDS:
            raise ValueError(
                f"Invalid backend '{backend}'. Options are {', '.join(map(repr, settings.BACKENDS))}"
            )
        if backend == "npu":
            prepare_npu()
        inherited_state()["torchvision_npu"] = _Inheritance()
        _store(backend)
        if backend in settings.STOCK_BACKENDS:
            original(backend)

    settings.process_backend = torchvision.get_image_backend()
    return standing_in(original, set_image_backend)


def getter(original: Any) -> Any:
    def get_image_backend() -> str:
        return settings.backend()

    return standing_in(original, get_image_backend)


def reset() -> None:
    if settings.process_backend in settings.ADDED_BACKENDS:
        _store("PIL")
    inherited_state().pop("torchvision_npu", None)
