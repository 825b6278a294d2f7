"""Patches for a library that the script may never import."""

from __future__ import annotations

import importlib.util
import sys
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .mechanics import Group, Moved, apply_all, resolve


@dataclass(eq=False)
class OnImport(Group):
    """Until then it waits on `sys.meta_path`, and loads nothing itself."""

    feature: str = ""  # a public name in the library; releases without it have nothing to patch
    module: str = ""  # that has the feature, if the library does not import it at once
    _is_searching: bool = False

    __eq__, __hash__ = object.__eq__, object.__hash__  # for `sys.meta_path.remove`

    @property
    def _library(self) -> str:
        return self.module or self.feature.partition(".")[0]

    def apply(self) -> None:
        if not sys.modules.get(self._library):
            if self not in sys.meta_path:
                sys.meta_path.insert(0, self)
            return
        try:
            resolve(self.feature)
        except Moved:
            return
        super().apply()

    def undo(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)
        super().undo()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._library or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec and spec.loader:
            self._apply_after(spec.loader)
        return spec

    def _apply_after(self, loader: Any) -> None:
        def exec_module(module: ModuleType) -> None:
            del loader.exec_module
            loader.exec_module(module)
            if self in sys.meta_path:
                apply_all([self])

        loader.exec_module = exec_module
