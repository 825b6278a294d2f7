"""Runs one sample forward and backward, and measures it against the reference."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only

from .operator_case import OperatorCase, Sample

_HALVES = torch.float16, torch.bfloat16


class Difference(NamedTuple):
    size: float  # |actual - expected| / (1 + |expected|); infinite where no tolerance could excuse it
    description: str


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_flatten(value)[0] if isinstance(leaf, Tensor)]


def placed(case: OperatorCase, sample: Sample, device: torch.device, widen: bool = False) -> dict[str, Any]:
    """A copy on the device, with its strides, that asks for the gradients which the case has."""

    def copy(tensor: Tensor) -> Tensor:
        dtype = torch.float32 if widen and tensor.dtype in _HALVES else tensor.dtype
        return tensor.detach().to(device, dtype, copy=True)

    arguments = tree_map_only(Tensor, copy, dict(sample))
    for name, tensor in _named(arguments).items():
        tensor.requires_grad_(tensor.is_floating_point() and name.partition("[")[0] not in case.no_grad)
    return arguments


def _named(arguments: Sample) -> dict[str, Tensor]:
    return {
        name if tensor is value else f"{name}[{place}]": tensor
        for name, value in arguments.items()
        for place, tensor in enumerate(tensors_in(value))
    }


def _upstream(output: Tensor, place: int) -> Tensor:
    """Uneven, so that errors do not cancel, and exact in every dtype."""
    generator = torch.Generator().manual_seed(place)
    return (torch.randint(-16, 17, output.shape, generator=generator) / 16).to(output)


def evaluate(function: Callable[..., Any], arguments: Sample) -> dict[str, Tensor]:
    """Every output and gradient, by name."""
    outputs = tensors_in(function(**arguments))
    results = {f"output {place}": output.detach() for place, output in enumerate(outputs)}
    leaves = {name: tensor for name, tensor in _named(arguments).items() if tensor.requires_grad}
    roots = [
        (output, _upstream(output, place)) for place, output in enumerate(outputs) if output.requires_grad
    ]
    if leaves and roots:
        ends, upstream = zip(*roots)
        grads = torch.autograd.grad(ends, list(leaves.values()), upstream, allow_unused=True)
        for (name, leaf), grad in zip(leaves.items(), grads):
            results[f"the gradient of {name}"] = torch.zeros_like(leaf) if grad is None else grad
    return results


def reference_results(case: OperatorCase, sample: Sample) -> dict[str, Tensor]:
    return evaluate(case.reference, placed(case, sample, torch.device("cpu"), widen=True))


def differences(
    actual: dict[str, Tensor], expected: dict[str, Tensor], dtype: torch.dtype, device: torch.device
) -> Iterator[Difference]:
    if actual.keys() != expected.keys():
        yield Difference(math.inf, f"it gives {list(actual)}, but the reference gives {list(expected)}")
        return
    for name, got in actual.items():
        wanted = expected[name]
        was_widened = dtype in _HALVES and (got.dtype, wanted.dtype) == (dtype, torch.float32)
        if got.shape != wanted.shape:
            yield Difference(math.inf, f"{name} has shape {list(got.shape)}, expected {list(wanted.shape)}")
        elif got.dtype != wanted.dtype and not was_widened:
            yield Difference(
                math.inf, f"{name} has dtype {got.dtype}, but the reference's has {wanted.dtype}"
            )
        elif got.device.type != device.type or device.index not in (None, got.device.index):
            yield Difference(math.inf, f"{name} is on {got.device}, expected {device}")
        else:
            yield _largest(name, got.cpu(), wanted)


def modifications(arguments: Sample, sample: Sample) -> Iterator[Difference]:
    for (name, after), before in zip(_named(arguments).items(), _named(sample).values()):
        change = _largest(name, after.detach().cpu(), before.detach())
        if change.size:
            yield Difference(math.inf, f"an input was modified: {change.description}")


def _largest(name: str, actual: Tensor, expected: Tensor) -> Difference:
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    if same.all():
        return Difference(0.0, f"{name} is equal")
    sizes = torch.full(same.shape, math.inf, dtype=torch.float64)
    if expected.is_floating_point():
        gaps = (actual.double() - expected.double()).abs()
        sizes = (gaps / (1 + expected.double().abs())).nan_to_num(math.inf, math.inf)
    sizes = sizes.masked_fill(same, 0)
    index = tuple((sizes == sizes.max()).nonzero()[0].tolist())
    values = f"is {actual[index].item():.9g}, expected {expected[index].item():.9g}"
    return Difference(sizes.max().item(), f"{name} at index {index} {values}")
