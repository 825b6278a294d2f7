"""The ways in which the checker runs an operator. Each restores what it changes."""

from __future__ import annotations

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, Callable

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .operator_case import OperatorCase


def _is_custom(operator: Any) -> bool:
    return operator.name().partition("::")[0] not in ("aten", "prims", "prim", "profiler")


class _Decomposing(TorchDispatchMode):
    """Decomposes while running rather than by tracing, so that shapes may depend on values."""

    def __init__(self, own: Mapping[Any, Callable[..., Any]]) -> None:
        from torch._decomp import core_aten_decompositions

        super().__init__()
        self._table = {**dict(core_aten_decompositions().items()), **own}
        self._open: set[Any] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in self._open:
            self._open.add(func)
            try:
                with self:
                    result = self._table.get(func, func.decompose)(*args, **kwargs)
            finally:
                self._open.remove(func)
            if result is not NotImplemented:
                return result
            if _is_custom(func):
                raise LookupError(f"the case's decompositions have no entry for {func}")
        return func(*args, **kwargs)


class CustomCalls(TorchDispatchMode):
    """Records the calls of operators outside torch's own namespaces."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, Any, Any]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _is_custom(func):
            self.calls.append((func, args, kwargs or {}))
        return func(*args, **(kwargs or {}))


@contextmanager
def fresh_compiler() -> Iterator[None]:
    import torch._dynamo

    torch.compiler.reset()
    try:
        with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, suppress_errors=False):
            yield
    finally:
        torch.compiler.reset()


@contextmanager
def running(case: OperatorCase, mode: str, backend: str = "inductor") -> Iterator[Callable[..., Any]]:
    """Gives the function to call. Its backward belongs inside the block too."""
    if mode == "compiled":
        function = case.function
        with fresh_compiler():
            yield torch.compile(
                lambda **sample: function(**sample), backend=backend, fullgraph=True, dynamic=False
            )
    else:
        with _Decomposing(case.decompositions) if mode == "decomposed" else nullcontext():
            yield case.function


@contextmanager
def _seeded(device: torch.device) -> Iterator[None]:
    devices = [] if device.type == "cpu" else [device]
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"):
            torch.default_generator.manual_seed(0)
            random.seed(0)
            np.random.seed(0)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def isolated(device: torch.device) -> Iterator[None]:
    """A fixed seed, gradients on and new tensors on the CPU, whatever the caller has set."""
    on_cpu = nullcontext() if torch.empty(0).device.type == "cpu" else torch.device("cpu")
    with on_cpu, _seeded(device), torch.inference_mode(False), torch.enable_grad():
        yield
