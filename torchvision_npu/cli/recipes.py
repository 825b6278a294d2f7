"""The transform recipes that the commands and the benchmarks run, in v1 or v2."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable

import torch
from torchvision import transforms
from torchvision.transforms import InterpolationMode, v2

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass
class TwoViews:
    transform: Callable[[Any], Any]

    def __call__(self, image: Any) -> list[Any]:
        return [self.transform(image), self.transform(image)]


def _to_rgb(image: Any) -> Any:
    return image if isinstance(image, torch.Tensor) else image.convert("RGB")


def _augmentations(name: str, t: Any) -> list[Any]:
    if name == "eval":
        return [t.Resize(256, antialias=True), t.CenterCrop(224)]
    if name == "clip":
        return [t.Resize(224, InterpolationMode.BICUBIC, antialias=True), t.CenterCrop(224), _to_rgb]
    crop_and_flip = [
        t.RandomResizedCrop(176 if name == "reference" else 224, antialias=True),
        t.RandomHorizontalFlip(),
    ]
    if name == "reference":
        return [*crop_and_flip, t.TrivialAugmentWide(interpolation=InterpolationMode.BILINEAR)]
    if name == "simclr":
        jitter = t.RandomApply([t.ColorJitter(0.8, 0.8, 0.8, 0.2)], 0.8)
        return [*crop_and_flip, jitter, t.RandomGrayscale(0.2), t.RandomApply([t.GaussianBlur(23)], 0.5)]
    return crop_and_flip


RECIPES = ("train", "eval", "clip", "reference", "simclr")


def recipe(name: str, api: str = "v1") -> Callable[[Any], Any]:
    t: Any = transforms if api == "v1" else v2
    if api == "v2":
        conversion = [t.ToImage(), t.ToDtype(torch.float32, scale=True)]
    elif name == "reference":
        conversion = [t.PILToTensor(), t.ConvertImageDtype(torch.float32)]
    else:
        conversion = [t.ToTensor()]
    erasing = [t.RandomErasing(0.1)] if name == "reference" else []
    composed = t.Compose([*_augmentations(name, t), *conversion, t.Normalize(MEAN, STD), *erasing])
    return TwoViews(composed) if name == "simclr" else composed
