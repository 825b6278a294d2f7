"""Applies and undoes patches."""

from __future__ import annotations

import functools
import warnings
from dataclasses import dataclass
from operator import attrgetter
from types import FunctionType, ModuleType
from typing import Any, Callable

import torch
import torchvision

_ABSENT = object()
_TESTED = (0, 16), (0, 29)

is_compiling: Callable[[], bool] = getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling


@dataclass
class Patch:
    """Replaces an attribute, or with `input_type`, the kernel that a v2 functional has for that type."""

    path: str
    make: Callable[[Any], Any]  # from the original, or from None for an addition
    purpose: str
    input_type: type | None = None
    is_addition: bool = False
    _undo: Callable[[], None] | None = None

    def apply(self) -> None:
        """Raises AttributeError or KeyError if the target has moved."""
        if self._undo:
            return
        root, *middle, name = self.path.split(".")
        owner = functools.reduce(getattr, middle, {"torch": torch, "torchvision": torchvision}[root])
        if self.input_type:
            registry = attrgetter("_utils._KERNEL_REGISTRY")(owner)[getattr(owner, name)]
            kernel = registry[self.input_type]
            registry[self.input_type] = self.make(kernel)
            self._undo = lambda: registry.__setitem__(self.input_type, kernel)
        else:
            self._undo = self._replace_attribute(owner, name)

    def _replace_attribute(self, owner: Any, name: str) -> Callable[[], None]:
        original = vars(owner).get(name, _ABSENT) if self.is_addition else vars(owner)[name]
        setattr(owner, name, self.make(None if original is _ABSENT else original))
        # Pickle finds a function by its name, which now leads to the replacement.
        renames = (
            isinstance(owner, ModuleType)
            and isinstance(original, FunctionType)
            and (original.__module__, original.__qualname__) == (owner.__name__, name)
        )
        if renames:
            original.__qualname__ = f"{name}.__wrapped__"

        def undo() -> None:
            if renames:
                original.__qualname__ = name
            if original is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, original)

        return undo

    def undo(self) -> None:
        if self._undo:
            self._undo()
            self._undo = None


def apply_all(patches: list[Patch]) -> None:
    moved = []
    for patch in patches:
        try:
            patch.apply()
        except (AttributeError, KeyError):
            moved.append(patch.path)
    release = tuple(int(part) for part in torchvision.__version__.split(".")[:2])
    if moved:
        warnings.warn(
            f"torchvision_npu: torchvision {torchvision.__version__} with torch {torch.__version__} has no "
            f"{', '.join(dict.fromkeys(moved))}. That part runs at stock speed.",
            stacklevel=3,
        )
    elif not _TESTED[0] <= release <= _TESTED[1]:
        warnings.warn(
            f"torchvision_npu has not been tested with torchvision {torchvision.__version__}", stacklevel=3
        )


def standing_in(original: Any, replacement: Any) -> Any:
    """Gives `replacement` the original's name and signature, and shows TorchScript the original."""
    functools.update_wrapper(replacement, original)
    replacement.__prepare_scriptable__ = lambda: original
    return replacement


def intercepting(handle: Callable[..., Any]) -> Callable[[Any], Any]:
    """Makes functionals that call `handle(original, image, ...)`, except under `torch.compile`."""

    def make(original: Any) -> Any:
        code = getattr(original, "__wrapped__", original).__code__
        image_name, compiling = code.co_varnames[0], is_compiling

        def functional(*args: Any, **kwargs: Any) -> Any:
            if compiling() or not (args or image_name in kwargs):
                return original(*args, **kwargs)
            return handle(original, *(args or (kwargs.pop(image_name),)), **kwargs)

        # TorchScript in torch 2.1 compiles the original against the replacement's globals.
        at_home = FunctionType(functional.__code__, original.__globals__, closure=functional.__closure__)
        return standing_in(original, at_home)

    return make
