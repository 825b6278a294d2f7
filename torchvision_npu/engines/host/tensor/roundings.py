"""Which of its ways to round the installed torch may have. They differ by release and by processor."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import torch

from ....records.steps import TORCH, Resize
from ..run import run_on_tensor
from . import layouts
from .layouts import Layout


@cache
def of_mixing() -> list[bool]:
    """Whether torch's `add` with a weight rounds once. None of the two, if its loops disagree."""
    values = layouts.example(Layout((), 3, True), (19, 23), torch.float32) / 7
    weight, seen = 0.587, set()
    exact_weight = torch.tensor(weight, dtype=torch.float32, device="cpu").double()
    for first, second in (values[0], values[1]), (values[0].contiguous(), values[1].contiguous()):
        sums, products = first.add(second, alpha=weight), second.double() * exact_weight
        once, twice = (first + products).float(), first + products.float()
        seen.add(True if torch.equal(sums, once) else False if torch.equal(sums, twice) else None)
    return [fused for fused in (True, False) if seen == {fused}]


def _resizes_floats_alike(interpolation: str, rounding: Any, is_interleaved: bool) -> bool:
    """Compares before the rounding to levels, which hides nearly every difference."""
    layout = Layout(((1, 0),), 3, is_interleaved)
    for before, after in ((131, 17), (7, 29)), ((17, 131), (29, 7)):
        image = layouts.example(layout, before)
        expected = torch.nn.functional.interpolate(image.float(), after, mode=interpolation, antialias=True)
        out = layouts.example(layout, after, torch.float32)
        step = Resize(*after, interpolation).replace(arithmetic=TORCH, rounding=rounding)
        run_on_tensor(image, step, out)
        if not torch.equal(out, expected):
            return False
    return True


@cache
def of_resize(interpolation: str) -> list[tuple[bool, bool, int]]:
    """With 16-bit weights, and then through single precision if any form of that matches this torch.

    Each says whether it is in single precision, whether it fuses, and the size of its unfused groups.
    """
    if interpolation == "lanczos":  # only v2 has it, and never goes through floats
        return [(False, False, 0), (False, True, 0)]
    if interpolation != "nearest":
        for fused, group in (True, 4), (False, 0), (True, 0), (True, 2), (True, 8), (True, 16):
            if all(
                _resizes_floats_alike(interpolation, (True, fused, group), last) for last in (False, True)
            ):
                return [(False, fused, 0), (True, fused, group)]
    return [(False, False, 0)]


def threads_of_resize(rounding: Any) -> float:
    """On x86, torch's own uint8 kernel uses one thread however many it has."""
    is_serial = not rounding[0] and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return math.inf if is_serial else 4
