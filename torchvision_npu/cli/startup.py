"""Under TORCHVISION_NPU_ENABLE=1, turns the plugin on in any process that goes on to import torchvision.

Python runs `startup.pth` as it starts, and that calls `install`. Importing our package would import torch,
so setup.py installs this file outside it, as `_torchvision_npu_startup`.
"""

from __future__ import annotations

import sys
from importlib import import_module

TYPE_CHECKING = False  # importing `typing` would slow every process down
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


class _Finder:
    """Waits for the first of two imports to finish. Ours imports torchvision while it is still incomplete."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in ("torchvision", "torchvision_npu"):
            return None
        later = [it for it in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(it, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        # Libraries also look torchvision up without importing it, so finding it is not the signal.
        if spec and spec.loader:
            self._enable_after(spec.loader)
        return spec

    def _enable_after(self, loader: Any) -> None:
        def exec_module(module: ModuleType) -> None:
            del loader.exec_module
            sys.meta_path.remove(self)
            try:
                loader.exec_module(module)
            except BaseException:
                install()  # the script may try again
                raise
            import_module("torchvision_npu.cli.run").enable_from_variable()

        loader.exec_module = exec_module


def install() -> None:
    # Python reads a virtual environment's .pth files twice.
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
