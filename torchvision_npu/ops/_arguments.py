"""Argument checks that read only shapes, dtypes and devices."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor


class Arguments:
    """Raises RuntimeError, as torch's own operators do, naming the operator and the argument."""

    def __init__(self, operator: str, **tensors: Tensor | None) -> None:
        self._operator = operator
        self._tensors = {name: tensor for name, tensor in tensors.items() if tensor is not None}
        (first, leader), *others = self._tensors.items()
        for name, tensor in others:
            if tensor.device != leader.device:
                raise self.error(f"{name} is on {tensor.device}, but {first} is on {leader.device}")

    def error(self, message: str) -> RuntimeError:
        return RuntimeError(f"{self._operator}: {message}")

    def shape(self, name: str, sizes: Sequence[int | str]) -> None:
        """A string names a size that is free."""
        shape = self._tensors[name].shape
        if len(shape) != len(sizes) or any(
            not isinstance(wanted, str) and wanted != size for wanted, size in zip(sizes, shape)
        ):
            raise self.error(f"{name} must have shape [{', '.join(map(str, sizes))}], got {list(shape)}")

    def floating(self, *names: str) -> None:
        for name in names:
            dtype = self._tensors[name].dtype
            if not dtype.is_floating_point or dtype.itemsize < 2:
                raise self.error(f"{name} must be float32, float16, bfloat16 or float64, got {dtype}")

    def same_dtype(self, first: str, *names: str) -> None:
        self.floating(first)
        wanted = self._tensors[first].dtype
        for name in names:
            if name in self._tensors and self._tensors[name].dtype != wanted:
                dtype = self._tensors[name].dtype
                raise self.error(f"{name} must have the dtype of {first}, {wanted}, got {dtype}")

    def not_empty(self) -> None:
        for name, tensor in self._tensors.items():
            if tensor.numel() == 0:
                raise self.error(f"{name} must not be empty, got shape {list(tensor.shape)}")
