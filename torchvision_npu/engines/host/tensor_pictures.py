"""Moves a uint8 tensor's images into the core's pictures, and back."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Callable

import torch

from . import layouts
from .native import core


def memory(dense: torch.Tensor) -> tuple[int, int]:
    return dense.data_ptr(), dense.nbytes


def images(tensor: torch.Tensor) -> Iterable[torch.Tensor]:
    return tensor if tensor.ndim == 4 else (tensor,)


def load(image: torch.Tensor) -> core.Picture:
    (channels, height, width), (plane, row, pixel) = image.shape, image.stride()
    return core.load(image.data_ptr(), (height, width, channels), (row, pixel, plane))


def store(picture: core.Picture, out: torch.Tensor) -> None:
    if layouts.is_interleaved(out):
        picture.store_interleaved(memory(out))
    else:
        picture.store_planes(memory(out), None)


def through_pictures(change: Callable[[core.Picture, Any, Any], core.Picture]) -> Callable[..., None]:
    """Makes a tensor kernel of a function of a picture, the step and the variant."""

    def run(tensor: torch.Tensor, step: Any, variant: Any, out: torch.Tensor) -> None:
        for image, place in zip(images(tensor), images(out)):
            store(change(load(image), step, variant), place)

    return run
