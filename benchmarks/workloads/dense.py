"""Segmentation and detection, with the recipes of torchvision's training references."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader
from torchvision import datasets, tv_tensors
from torchvision.transforms import v2

from . import layouts
from .registry import MEAN, STD, as_tuples, workload

_FILL = [123, 117, 104]
_DETECTION_RECIPES = {
    "hflip": [],
    "multiscale": [v2.RandomShortestSize(list(range(480, 801, 32)), 1333, antialias=True)],
    "lsj": [
        v2.ScaleJitter((1024, 1024), antialias=True),
        v2.RandomCrop(1024, pad_if_needed=True, fill=_FILL),
    ],
    "ssd": [v2.RandomPhotometricDistort(), v2.RandomZoomOut(_FILL), v2.RandomIoUCrop()],
    "ssdlite": [v2.RandomIoUCrop()],
}


@workload("voc", layouts.voc)
def segmentation(root: Path, **options: Any) -> DataLoader:
    transform = v2.Compose(
        [
            v2.RandomResize(260, 1040, antialias=True),
            v2.RandomCrop(480, pad_if_needed=True, fill={tv_tensors.Mask: 255, "others": 0}),
            v2.RandomHorizontalFlip(),
            v2.ToImage(),
            v2.ToDtype({tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64}, scale=True),
            v2.Normalize(MEAN, STD),
            v2.ToPureTensor(),
        ]
    )
    dataset = datasets.VOCSegmentation(str(root), transforms=transform)
    return DataLoader(datasets.wrap_dataset_for_transforms_v2(dataset), shuffle=True, **options)


def detection(recipe: str, converts_first: bool, root: Path, **options: Any) -> DataLoader:
    steps = [*_DETECTION_RECIPES[recipe], v2.RandomHorizontalFlip()]
    steps.insert(0 if converts_first else len(steps), v2.ToImage())
    finish = [v2.ToDtype(torch.float32, scale=True), v2.SanitizeBoundingBoxes(), v2.ToPureTensor()]
    dataset = datasets.CocoDetection(
        str(root), str(root / "instances.json"), transforms=v2.Compose(steps + finish)
    )
    wrapped = datasets.wrap_dataset_for_transforms_v2(dataset)
    return DataLoader(wrapped, shuffle=True, collate_fn=as_tuples, **options)


for _recipe in _DETECTION_RECIPES:
    for _kind in "pil", "tensor":
        workload(f"detection-{_recipe}-{_kind}", layouts.coco, "pycocotools")(
            partial(detection, _recipe, _kind == "tensor")
        )
