"""Hugging Face's image processors, on their torchvision and Pillow backends."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from .registry import opened, workload


def _concatenate(samples: list[Any]) -> dict[str, torch.Tensor]:
    return {key: torch.cat([features[key] for features, _ in samples]) for key in samples[0][0]}


def processed(class_name: str, root: Path, settings: Any = None, **options: Any) -> DataLoader:
    import transformers

    processor = getattr(transformers, class_name)(**settings or {})
    dataset = opened(root, lambda image: processor(images=image, return_tensors="pt"))
    return DataLoader(dataset, collate_fn=_concatenate, **options)


for _name, _class_name in {
    "clip-torchvision": "CLIPImageProcessor",
    "clip-pil": "CLIPImageProcessorPil",
    "qwen2vl-torchvision": "Qwen2VLImageProcessor",
    "qwen2vl-pil": "Qwen2VLImageProcessorPil",
}.items():
    # The module came with the two backends, in transformers 5.
    workload(_name, library="transformers.image_processing_backends")(partial(processed, _class_name))


@workload("detr-in-collate", library="transformers.image_processing_backends")
def detr(root: Path, **options: Any) -> DataLoader:
    import transformers

    processor = transformers.DetrImageProcessor()

    def collate(samples: list[Any]) -> Any:
        return processor(images=[image for image, _ in samples], return_tensors="pt")

    return DataLoader(opened(root, lambda image: image), collate_fn=collate, **options)
