"""v2's colour adjustments of uint8 RGB tensors."""

from __future__ import annotations

from functools import cache

import torch

from ....native import core
from ....records import Declined, steps
from ....records.source import Instructions
from . import layouts
from .layouts import Layout
from .pictures import images, load, memory, store

_OWN_GRAY = -1


@cache
def fusings() -> list[bool]:
    """Whether torch's `add` with a weight rounds once. None of the two, if its loops disagree."""
    values = layouts.example(Layout(0, 3, True, (False, False, False), False), (19, 23), torch.float32) / 7
    weight, seen = 0.587, set()
    exact_weight = torch.tensor(weight, dtype=torch.float32, device="cpu").double()
    for first, second in (values[0], values[1]), (values[0].contiguous(), values[1].contiguous()):
        sums, products = first.add(second, alpha=weight), second.double() * exact_weight
        once, twice = (first + products).float(), first + products.float()
        seen.add(True if torch.equal(sums, once) else False if torch.equal(sums, twice) else None)
    return [fused for fused in (True, False) if seen == {fused}]


def _mixed(factor: float, gray: float, fused: bool) -> Instructions:
    if type(factor) is not float:  # torch would multiply in uint8
        raise Declined("the factor is an integer")
    return (("mix_with_gray", factor, 1 - factor, gray, fused),)


def brighten(step: steps.Brightness, variant: None) -> Instructions:
    return _mixed(step.factor, 0, False)


def saturate(step: steps.Saturation, fused: bool) -> Instructions:
    return _mixed(step.factor, _OWN_GRAY, fused)


def stretch_contrast(tensor: torch.Tensor, step: steps.Contrast, fused: bool, out: torch.Tensor) -> None:
    """torch takes the mean, since the order of its sum decides the last bit."""
    loads = [load(image) for image in images(tensor)]
    grays = torch.empty((*tensor.shape[:-3], 1, *tensor.shape[-2:]), dtype=torch.float32, device="cpu")
    core.run(
        tuple((each, ("store_grays", *memory(place), fused)) for each, place in zip(loads, images(grays)))
    )
    means = grays.mean((-3, -2, -1), keepdim=True).flatten().tolist()
    parts = zip(loads, means, images(out))
    core.run(tuple((each, *_mixed(step.factor, mean, fused), store(place)) for each, mean, place in parts))
