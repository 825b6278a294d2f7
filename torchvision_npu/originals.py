"""Notices when a script has replaced a function that a shortcut does not call, before our import or after."""

from __future__ import annotations

import os
from operator import attrgetter
from types import FunctionType
from typing import Any, Callable

import torch

NEEDS = ("torch._C._VariableFunctions",)
WRAPPED = "the script has wrapped a function that Pillow calls for this"
_PATCHES = os.path.join(os.path.dirname(__file__), "patches")


def _keeps_results(wrapper: FunctionType) -> bool:
    """Our patches do. So does torch_npu's `transfer_to_npu`, which wraps torch's factories."""
    return (
        os.path.dirname(wrapper.__code__.co_filename) == _PATCHES
        or wrapper.__globals__.get("__name__") == "torch_npu.contrib.transfer_to_npu"
    )


def is_original(function: Any, path: str, module: str) -> bool:
    """It goes by the code and its globals, because `functools.wraps` copies a function's own names."""
    name = path.rpartition(".")[2]
    while type(function) is FunctionType and hasattr(function, "__wrapped__") and _keeps_results(function):
        function = function.__wrapped__
    if module == "torch":
        return function is getattr(torch._C._VariableFunctions, name)
    return (
        type(function) is FunctionType
        and f"{function.__globals__.get('__name__')}.".startswith(f"{module}.")
        and function.__code__.co_name == name
    )


def watching(root: Any, modules: dict[str, str]) -> Callable[[], bool]:
    """Makes a check that each dotted path from `root` leads to the given module's function of that name."""
    read = attrgetter(*modules)
    latest: tuple[Any, bool] = None, False

    def are_originals() -> bool:
        nonlocal latest
        try:
            functions = read(root)
        except AttributeError:
            return False
        checked, verdict = latest
        if functions != checked:
            verdict = all(map(is_original, functions, modules, modules.values()))
            latest = functions, verdict
        return verdict

    return are_originals


def with_subclasses(base: type) -> list[type]:
    """The class and all that derive from it, a script's own included."""
    classes = [base]
    for cls in classes:
        classes.extend(type.__subclasses__(cls))
    return classes
