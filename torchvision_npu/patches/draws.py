"""The fused `Compose`'s random draws, without their many one-element tensors.

torchvision's own code runs, with `_ScalarTorch` as its `torch`. Each draw and each `exp` is still torch's
kernel, since one rounding would move a crop. They write to a kept tensor, and give Python numbers.
"""

from __future__ import annotations

import ast
import inspect
import textwrap
import threading
import zlib
from array import array
from functools import lru_cache
from operator import attrgetter
from types import FunctionType
from typing import Any

import torch
from torchvision.transforms import transforms

from . import tensors

# These are the methods that are fused, as torchvision 0.16 to 0.29 has them. Other code might use its draws
# as tensors.
_KNOWN_FINGERPRINTS = """00f6bfbd 14b521d1 1b2a765e 23ef1920 24442135 304011fb 3dde6e65
    4bb2c8bd 9d5bab81 c5e77ea2 dd691db7 e9b22477 f0d64016 f885667b""".split()  # noqa: SIM905


def _fingerprint(function: FunctionType) -> int | None:
    """A checksum of the body's syntax. Comments, annotations and the release of Python do not change it."""
    try:
        definition: Any = ast.parse(textwrap.dedent(inspect.getsource(function.__code__))).body[0]
    except (OSError, SyntaxError):
        return None
    if not isinstance(definition, ast.FunctionDef):
        return None
    body = definition.body if ast.get_docstring(definition) is None else definition.body[1:]
    syntax = [
        (
            type(node).__name__,
            *(value for _, value in ast.iter_fields(node) if isinstance(value, (str, int, float))),
        )
        for statement in body
        for node in ast.walk(statement)
    ]
    return zlib.crc32(repr(syntax).encode())


class _Kept(threading.local):
    """Each thread's one-element tensors, with the arrays through which Python reads their memory."""

    def __init__(self) -> None:
        real, whole = array("f", [0]), array("q", [0])
        with torch.inference_mode(False):
            self.real = real, torch.frombuffer(real, dtype=torch.float32)
            self.whole = whole, torch.frombuffer(whole, dtype=torch.int64)


class _Whole(int):
    item = int.__int__


class _Real(float):
    """Compares as a float32 tensor does, which first rounds the other side."""

    item = float.__float__

    def __lt__(self, other: Any) -> Any:
        if type(other) is not float:
            return torch.tensor([self.item()]) < other
        return self.item() < array("f", (other,))[0]


@lru_cache(maxsize=64, typed=True)
def _logarithms(*values: float) -> list[float]:
    return torch.log(torch.tensor(values)).tolist()


class _ScalarTorch:
    """It has only what the known functions ask of `torch`, in the forms that they use."""

    def __init__(self) -> None:
        self._kept = _Kept()

    def tensor(self, values: Any) -> Any:
        return values

    def log(self, values: Any) -> Any:
        if type(values) in (tuple, list) and {float, int}.issuperset(map(type, values)):
            return _logarithms(*values)
        return torch.log(torch.tensor(values))

    def empty(self, one: int) -> _ScalarTorch:
        return self

    def uniform_(self, low: Any, high: Any) -> _Real:
        memory, tensor = self._kept.real
        tensor.uniform_(low, high)
        return _Real(memory[0])

    def rand(self, one: int) -> _Real:
        return self.uniform_(0.0, 1.0)

    def exp(self, latest_draw: _Real) -> _Real:
        memory, tensor = self._kept.real
        tensor.exp_()
        return _Real(memory[0])

    def randperm(self, count: int) -> list[int]:
        return torch.randperm(count).tolist()

    def randint(self, low: int, high: int, size: tuple[int]) -> _Whole:
        memory, tensor = self._kept.whole
        tensor.random_(low, high)  # which is what `torch.randint` calls
        return _Whole(memory[0])


REPLACED = "tensor", "log", "empty", "rand", "exp", "randint", "randperm"
_SCALAR_TORCH = _ScalarTorch()
# Stock's draws and ours differ in how they call these, so a replaced one would change the numbers.
_tensor_methods = attrgetter("uniform_", "exp_", "random_", "item")


def is_known(function: Any, qualname: str) -> bool:
    """Whether it is torchvision's own method of that name, in a version that we have read."""
    return (
        isinstance(function, FunctionType)
        and function.__globals__ is vars(transforms)
        and function.__qualname__ == qualname
        and f"{_fingerprint(function) or 0:08x}" in _KNOWN_FINGERPRINTS
    )


def with_scalar_torch(function: FunctionType, **others: Any) -> FunctionType:
    """Copies a known function, and gives the copy our `torch` and those other globals."""
    return FunctionType(function.__code__, {**function.__globals__, "torch": _SCALAR_TORCH, **others})


def torch_is_plain() -> bool:
    return (
        torch.get_default_dtype() is torch.float32
        and _tensor_methods(torch.Tensor) == _tensor_methods(torch.Tensor.__base__)
        and not (
            tensors.is_in_mode() or torch._C._is_tracing() or torch._C._are_functorch_transforms_active()
        )
        and torch.empty(0).is_cpu  # after `set_default_tensor_type`, a device's generator draws
    )


NEEDS = (*tensors.NEEDS, "torch._C._are_functorch_transforms_active")
