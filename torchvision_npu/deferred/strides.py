"""The strides that torch would give a result, from the same operation on tiny tensors that lie alike."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Callable, NamedTuple

import torch

from ..engines.host.tensor.layouts import StrideRule, stride_rule, strides_of
from ..records import Declined

_UNUSUAL = "the tensor's strides are unusual"


class Miniature(NamedTuple):
    """Its lengths are 1 or 2. Its strides keep their order, their ties and their gaps."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    def tensor(self) -> torch.Tensor:
        return torch.ones(2 * sum(self.strides) + 1, dtype=self.dtype, device="cpu").as_strided(
            self.shape, self.strides
        )


@lru_cache(maxsize=256)
def miniature(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Miniature:
    stride_of_extent = {length * stride: stride for length, stride in zip(shape, strides) if length > 1}
    small, latest = {0: 0, 1: 1}, 1
    for value in sorted({*strides, *stride_of_extent} - {0, 1}):
        small[value] = 2 * small[stride_of_extent[value]] if value in stride_of_extent else latest + 1
        if small[value] <= latest:
            raise Declined(_UNUSUAL)
        latest = small[value]
    return Miniature(tuple(min(length, 2) for length in shape), tuple(small[it] for it in strides), dtype)


def _tensors_for(value: Any) -> Any:
    if isinstance(value, Miniature):
        return value.tensor()
    return tuple(map(_tensors_for, value)) if type(value) is tuple else value


class Outcome(NamedTuple):
    dtype: torch.dtype
    is_input: bool  # the operation returned its first argument
    rule: StrideRule | None  # None keeps the strides of that argument

    def strides(self, shape: Sequence[int], given: Sequence[int]) -> Sequence[int]:
        return given if self.rule is None else strides_of(tuple(shape), self.rule)


@lru_cache(maxsize=256)
def _outcome(
    func: Callable[..., Any], args: tuple[Any, ...], options: tuple[tuple[str, Any], ...]
) -> Outcome | str:
    first, *others = _tensors_for(args)
    result = func(first, *others, **dict(options))
    if not result.is_cpu or result.layout != torch.strided or result.is_complex():
        return "the result is not an ordinary CPU tensor"
    rule = stride_rule(result)
    is_alike = isinstance(first, torch.Tensor) and (first.shape, first.stride()) == (
        result.shape,
        result.stride(),
    )
    if (
        rule is None
        and not (is_alike and func.__name__ in ("to", "clone", "float", "contiguous"))
        and result is not first
    ):
        return _UNUSUAL
    return Outcome(result.dtype, result is first, rule)


def outcome(func: Callable[..., Any], *args: Any, **options: Any) -> Outcome:
    """The arguments hold miniatures in place of tensors."""
    if isinstance(found := _outcome(func, args, tuple(options.items())), str):
        raise Declined(found)
    return found
