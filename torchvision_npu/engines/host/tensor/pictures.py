"""Runs a program on each image of a uint8 tensor."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Callable

import torch

from ....native import core
from ....records.source import Instruction, Instructions
from . import layouts


def memory(dense: torch.Tensor) -> tuple[int, int]:
    return dense.data_ptr(), dense.nbytes


def images(tensor: torch.Tensor) -> Iterable[torch.Tensor]:
    return tensor if tensor.ndim == 4 else (tensor,)


def load(image: torch.Tensor) -> Instruction:
    (channels, height, width), (plane, row, pixel) = image.shape, image.stride()
    return "array", image.data_ptr(), height, width, channels, row, pixel, plane


def store(out: torch.Tensor) -> Instruction:
    return (
        ("store_interleaved", *memory(out))
        if layouts.is_interleaved(out)
        else ("store_planes", *memory(out), None)
    )


def through_pictures(change: Callable[[Any, Any], Instructions]) -> Callable[..., None]:
    """Makes a tensor kernel of a function of the step and the variant."""

    def run(tensor: torch.Tensor, step: Any, variant: Any, out: torch.Tensor) -> None:
        middle = change(step, variant)
        core.run(
            tuple((load(image), *middle, store(place)) for image, place in zip(images(tensor), images(out)))
        )

    return run
