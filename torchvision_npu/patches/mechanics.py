"""Applies and undoes patches. Whatever has moved in a host library costs its speed, and one warning."""

from __future__ import annotations

import functools
import inspect
import sys
import traceback
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from types import FunctionType
from typing import Any, Callable, Union

import PIL
import torch
import torchvision

from ..modes import is_compiling
from ..originals import is_original

_ABSENT = object()
_TESTED = (0, 16), (0, 29)
_LIBRARIES = ("torch", "torchvision", "PIL", "numpy", "torchvision_npu")

# After a graph break it compiles each function that is called, and up to torch 2.2 misreads a thread's state.
_COMPILER_CRASHES_IN_OUR_CODE = not hasattr(torch.compiler, "is_compiling")


class Moved(AttributeError):
    """Its message is the name that a host library no longer has."""


def resolve(path: str) -> Any:
    root, *names = path.split(".")
    try:
        return functools.reduce(getattr, names, sys.modules[root])
    except AttributeError:
        raise Moved(path) from None


def require_attributes(value: Any, *names: str) -> None:
    for name in names:
        if not hasattr(value, name):
            raise Moved(f"{type(value).__name__}.{name}")


def require_used(cls: type, *names: str) -> None:
    """For attributes that only instances have, which are looked for in the class's code."""
    methods = map(inspect.unwrap, filter(inspect.isfunction, vars(cls).values()))
    used = {name for method in methods for name in method.__code__.co_names}
    for name in names:
        if name not in used:
            raise Moved(f"{cls.__name__}.{name}")


def _name_of(function: Any) -> tuple[str, str] | None:
    return (function.__module__, function.__qualname__) if isinstance(function, FunctionType) else None


def _module_of(owner: Any) -> str:
    return owner.__module__ if isinstance(owner, type) else owner.__name__


def _is_found(function: FunctionType) -> bool:
    try:
        return attrgetter(function.__qualname__)(sys.modules.get(function.__module__)) is function
    except AttributeError:
        return False


def _copy(function: FunctionType) -> FunctionType:
    copy = FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    functools.update_wrapper(copy, function)
    copy.__dict__ = dict(vars(function))  # without the `__wrapped__` that was just set
    return copy


class _WayBack:
    """Gives a replaced function, which a script may hold, a name that also works without this package.

    For any function, `f.__init__.__self__` is `f`. This stands as the replacement's `__init__`.
    """

    def __init__(self, owner: Any, name: str, original: FunctionType) -> None:
        self._owner, self._name, self.__self__ = owner, name, original

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (getattr(self._owner, self._name), "__init__")


def is_from_script(error: BaseException) -> bool:
    """Whether it came through code that is neither ours nor a host library's, and must not run twice."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(module.partition(".")[0] not in _LIBRARIES for module in modules)


@dataclass
class Patch:
    """Replaces an attribute, or with `input_type`, the kernel that a v2 functional has for that type."""

    path: str
    make: Callable[[Any], Any]  # from the original, or from None for an addition
    purpose: str
    input_type: type | None = None
    is_addition: bool = False
    needs: Sequence[str] = ()  # the private names that the replacement uses
    skips_original: bool = False  # so a function that the script has put there is left in place
    _undo: Callable[[], None] | None = None

    def apply(self) -> None:
        """Raises AttributeError or KeyError if something has moved."""
        if self._undo:
            return
        for need in self.needs:
            resolve(need)
        owner_path, _, name = self.path.rpartition(".")
        owner = resolve(owner_path)
        if self.input_type:
            registry = resolve(f"{owner_path}._utils._KERNEL_REGISTRY")[attrgetter(name)(owner)]
            kernel = registry[self.input_type]
            registry[self.input_type] = self.make(kernel)
            self._undo = lambda: registry.__setitem__(self.input_type, kernel)
        elif self.skips_original and not is_original(vars(owner)[name], name, _module_of(owner)):
            self._undo = lambda: None
        else:
            self._undo = self._replace_attribute(owner, name)

    def _replace_attribute(self, owner: Any, name: str) -> Callable[[], None]:
        original = vars(owner).get(name, _ABSENT) if self.is_addition else vars(owner)[name]
        function: Any = original.__func__ if isinstance(original, staticmethod) else original
        module, qualname = (
            _module_of(owner),
            f"{owner.__qualname__}.{name}" if isinstance(owner, type) else name,
        )
        # Pickle finds a function by its name, which is about to lead to the replacement.
        is_displaced = _name_of(function) == (module, qualname)
        stock = None if original is _ABSENT else original
        if is_displaced:  # errors quote the name, so the replacement calls a copy that keeps it
            stock = _copy(function) if function is original else staticmethod(_copy(function))
        setattr(owner, name, self.make(stock))
        if is_displaced:
            getattr(owner, name).__init__ = _WayBack(owner, name, function)
            function.__qualname__ = f"{qualname}.__init__.__self__"
        elif _name_of(replacement := vars(owner)[name]) and not _is_found(replacement):
            replacement.__module__, replacement.__qualname__ = module, qualname

        def undo() -> None:
            if is_displaced:
                function.__qualname__ = qualname
            if original is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, original)

        return undo

    def undo(self) -> None:
        if self._undo:
            self._undo()
            self._undo = None


# A patch that may do the original's work without calling it.
shortcut = functools.partial(Patch, skips_original=True)


@dataclass
class Group:
    """Patches that depend on each other. They apply together or not at all."""

    patches: list[Patch]
    needs: Sequence[str] = ()
    start: Callable[[], None] = lambda: None  # after the patches; it may raise `Moved`
    stop: Callable[[], None] = lambda: None  # before they are undone
    _is_applied: bool = False

    def apply(self) -> None:
        if self._is_applied:
            return
        self._is_applied = True
        try:
            for need in self.needs:
                resolve(need)
            for patch in self.patches:
                _apply(patch)
            self.start()
        except BaseException:
            self.undo()
            raise

    def undo(self) -> None:
        if self._is_applied:
            self._is_applied = False
            self.stop()
            undo_all(self.patches)


PatchOrGroup = Union[Patch, Group]


def _apply(row: PatchOrGroup) -> None:
    try:
        row.apply()
    except Moved:
        raise
    except (AttributeError, KeyError) as error:
        raise Moved(row.path if isinstance(row, Patch) else error) from None


_reported: set[str] = set()


def warn_of_moved(names: Iterable[str]) -> None:
    if new := [name for name in dict.fromkeys(names) if name not in _reported]:
        _reported.update(new)
        versions = (
            f"torch {torch.__version__}, torchvision {torchvision.__version__}, Pillow {PIL.__version__}"
        )
        warnings.warn(
            f"torchvision_npu: could not find {', '.join(new)} ({versions}). "
            "What needs it runs at stock speed.",
            stacklevel=4,
        )


def apply_all(rows: Sequence[PatchOrGroup]) -> None:
    moved = []
    for row in rows:
        try:
            _apply(row)
        except Moved as error:
            moved.append(str(error))
    warn_of_moved(moved)


def undo_all(rows: Sequence[PatchOrGroup]) -> None:
    for row in reversed(rows):
        row.undo()


def warn_if_untested() -> None:
    release = tuple(int(part) for part in torchvision.__version__.split(".")[:2])
    if not (_reported or _TESTED[0] <= release <= _TESTED[1]):
        warnings.warn(
            f"torchvision_npu has not been tested with torchvision {torchvision.__version__}", stacklevel=3
        )


def standing_in(original: Any, replacement: Any) -> Any:
    """Gives `replacement` the original's name and signature, and shows TorchScript the original."""
    functools.update_wrapper(replacement, original)
    replacement.__prepare_scriptable__ = lambda: original
    return replacement


def intercepting(
    handle: Callable[..., Any], is_for_stock: Callable[[Any], bool] | None = None
) -> Callable[[Any], Any]:
    """Makes functionals that call `handle(original, image, ...)`, except under `torch.compile`.

    `is_for_stock(image)` is a short way to the original, for calls so quick that `handle` would slow them.
    """
    if _COMPILER_CRASHES_IN_OUR_CODE:
        handle = torch.compiler.disable(handle)

    def make(original: Any) -> Any:
        code = getattr(original, "__wrapped__", original).__code__
        image_name, compiling = code.co_varnames[0], is_compiling

        def functional(*args: Any, **kwargs: Any) -> Any:
            if compiling() or (is_for_stock and is_for_stock(args[0]) if args else image_name not in kwargs):
                return original(*args, **kwargs)
            return handle(original, *(args or (kwargs.pop(image_name),)), **kwargs)

        # TorchScript in torch 2.1 compiles the original against the replacement's globals.
        at_home = FunctionType(functional.__code__, original.__globals__, closure=functional.__closure__)
        return standing_in(original, at_home)

    return make
