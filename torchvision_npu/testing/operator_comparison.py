"""Runs one sample forward and backward, and measures it against the reference."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from itertools import product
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


def _outputs(value: Any) -> list[Any]:
    """Tensors and whatever else, in an order that does not depend on how a dictionary was filled."""
    if isinstance(value, Mapping):
        value = [value[key] for key in sorted(value, key=str)]
    if isinstance(value, (list, tuple)):
        return [leaf for item in value for leaf in _outputs(item)]
    return tree_flatten(value)[0]


def placed(case: OperatorCase, sample: Sample, device: torch.device, widen: bool = False) -> dict[str, Any]:
    """A copy on the device, with its strides, that asks for the gradients which the case has."""

    def copy(tensor: Tensor) -> Tensor:
        dtype = torch.float32 if widen and tensor.dtype in _HALVES else tensor.dtype
        if tensor.layout != torch.strided or tensor.numel() == 0:
            return tensor.detach().to(device, dtype, copy=True)
        # `to` alone would pack a slice or an expanded tensor, and hide a kernel that ignores strides.
        strides, offset = tensor.stride(), tensor.storage_offset()
        span = offset + 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, strides))
        storage = tensor.detach().as_strided([span], [1], 0).to(device, dtype, copy=True)
        return storage.as_strided(tensor.shape, strides, offset).detach()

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


def _leaves(arguments: Sample) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in _named(arguments).items() if tensor.requires_grad}


def _roots(outputs: list[Any]) -> dict[int, Tensor]:
    return {place: it for place, it in enumerate(outputs) if isinstance(it, Tensor) and it.requires_grad}


def evaluate(function: Callable[..., Any], arguments: Sample) -> dict[str, Any]:
    """Every output and gradient, by name."""
    outputs = _outputs(function(**arguments))
    if not tensors_in(outputs):
        raise AssertionError("the function or its reference returns no tensor")
    detached = tree_map_only(Tensor, Tensor.detach, outputs)
    results = {f"output {place}": output for place, output in enumerate(detached)}
    leaves, roots = _leaves(arguments), _roots(outputs)
    if leaves and roots:
        upstream = [_upstream(output, place) for place, output in roots.items()]
        grads = torch.autograd.grad(list(roots.values()), list(leaves.values()), upstream, allow_unused=True)
        # Autograd hands one gradient to several nodes, so a backward that writes to it spoils the others.
        for (place, output), after in zip(roots.items(), upstream):
            if not torch.equal(after.cpu(), _upstream(output, place).cpu()):
                raise AssertionError(f"an input was modified: the upstream gradient of output {place}")
        for (name, leaf), grad in zip(leaves.items(), grads):
            results[f"the gradient of {name}"] = torch.zeros_like(leaf) if grad is None else grad
    return results


def reference_results(case: OperatorCase, sample: Sample) -> dict[str, Any]:
    return evaluate(case.reference, placed(case, sample, torch.device("cpu"), widen=True))


def left_wide(
    case: OperatorCase, sample: Sample, actual: dict[str, Any], dtype: torch.dtype
) -> Iterator[Difference]:
    """Finds float32 outputs that should be half precision, which the widened reference cannot tell."""
    wide = {name for name, got in actual.items() if getattr(got, "dtype", None) == torch.float32}
    if dtype not in _HALVES or not any(name.startswith("output") for name in wide):
        return
    try:
        outputs = _outputs(case.reference(**placed(case, sample, torch.device("cpu"))))
    except RuntimeError:  # the reference has no half precision, so it has no say
        return
    for place, output in enumerate(outputs):
        if f"output {place}" in wide and getattr(output, "dtype", None) == dtype:
            yield Difference(
                math.inf, f"output {place} has dtype torch.float32, but the reference's has {dtype}"
            )


def furthest_from_finite_differences(function: Callable[..., Any], arguments: Sample) -> Difference:
    """Two calls for each element, so only for locating a failure."""
    step, analytic, found = 1e-6, evaluate(function, arguments), []
    places = _roots(_outputs(function(**arguments)))

    def total() -> float:
        outputs = _outputs(function(**arguments))
        return sum((outputs[place] * _upstream(outputs[place], place)).sum().real.item() for place in places)

    for name, leaf in _leaves(arguments).items():
        numeric = torch.zeros(leaf.shape, dtype=torch.float64)
        for index in product(*map(range, leaf.shape)):
            value = leaf[index].item()
            for sign in 1, -1:
                leaf.data[index] = value + sign * step
                numeric[index] += sign * total() / (2 * step)
            leaf.data[index] = value
        label = f"the gradient of {name}"
        found.append(_largest(label, analytic.get(label, torch.zeros_like(leaf)).cpu(), numeric))
    return max(found)


def differences(
    actual: dict[str, Any], expected: dict[str, Any], dtype: torch.dtype, device: torch.device
) -> Iterator[Difference]:
    if actual.keys() != expected.keys():
        yield Difference(math.inf, f"it gives {list(actual)}, but the reference gives {list(expected)}")
        return
    for name, got in actual.items():
        wanted = expected[name]
        if not (isinstance(got, Tensor) and isinstance(wanted, Tensor)):
            yield _between_values(name, got, wanted)
            continue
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


def _between_values(name: str, got: Any, wanted: Any) -> Difference:
    size = 0.0 if type(got) is type(wanted) and got == wanted else math.inf
    if isinstance(got, float) and isinstance(wanted, float) and math.isfinite(got - wanted):
        size = abs(got - wanted) / (1 + abs(wanted))
    shown = ["a tensor" if isinstance(value, Tensor) else repr(value) for value in (got, wanted)]
    return Difference(size, f"{name} is {shown[0]}, expected {shown[1]}")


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
    if expected.is_floating_point() or expected.is_complex():
        wide = expected.to(torch.promote_types(expected.dtype, torch.float64))
        sizes = ((actual.to(wide) - wide).abs() / (1 + wide.abs())).nan_to_num(math.inf, math.inf)
    sizes = sizes.masked_fill(same, 0)
    index = tuple((sizes == sizes.max()).nonzero()[0].tolist())
    values = f"is {actual[index].item():.9g}, expected {expected[index].item():.9g}"
    return Difference(sizes.max().item(), f"{name} at index {index} {values}")
