"""Hugging Face's image and video processors."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader

from . import layouts
from .registry import MOST_PIXELS, Files, opened, workload

_LIBRARY = "transformers.image_processing_backends"  # it came with the two backends, in transformers 5
_LARGE = partial(layouts.mosaics, "jpeg")


def _processor(class_name: str, settings: dict[str, Any]) -> Any:
    import transformers

    return getattr(transformers, class_name)(**settings)


def _concatenate(samples: list[Any]) -> dict[str, torch.Tensor]:
    return {key: torch.cat([features[key] for features, _ in samples]) for key in samples[0][0]}


def in_dataset(class_name: str, settings: dict[str, Any], root: Path, **options: Any) -> DataLoader:
    processor = _processor(class_name, settings)
    dataset = opened(root, lambda image: processor(images=image, return_tensors="pt"))
    return DataLoader(dataset, collate_fn=_concatenate, **options)


def _collating(processor: Any, dataset: Files, **options: Any) -> DataLoader:
    def collate(samples: list[Any]) -> Any:
        return processor([pixels for pixels, _ in samples], return_tensors="pt")

    return DataLoader(dataset, collate_fn=collate, **options)


def in_collate(class_name: str, settings: dict[str, Any], root: Path, **options: Any) -> DataLoader:
    return _collating(_processor(class_name, settings), opened(root, lambda image: image), **options)


_BUDGET = {"max_pixels": MOST_PIXELS}
_TILES = {"crop_to_patches": True, "size": {"height": 448, "width": 448}}
_SIGLIP = {"size": {"height": 384, "width": 384}}
for _name, _layout, _make_loader in (
    ("clip-torchvision", layouts.image_folder, partial(in_dataset, "CLIPImageProcessor", {})),
    ("qwen2vl-pil", _LARGE, partial(in_dataset, "Qwen2VLImageProcessorPil", _BUDGET)),
    ("qwen2vl-large", _LARGE, partial(in_collate, "Qwen2VLImageProcessor", _BUDGET)),
    ("qwen2vl", layouts.image_folder, partial(in_collate, "Qwen2VLImageProcessor", {})),
    ("internvl-tiles", layouts.image_folder, partial(in_collate, "GotOcr2ImageProcessor", _TILES)),
    ("siglip", layouts.image_folder, partial(in_collate, "SiglipImageProcessor", _SIGLIP)),
    ("detr-in-collate", layouts.image_folder, partial(in_collate, "DetrImageProcessor", {})),
):
    workload(_name, _layout, _LIBRARY)(_make_loader)


@workload("qwen3vl-video", library=_LIBRARY)
def video(root: Path, **options: Any) -> DataLoader:
    """8 frames of 720p that a video reader has already decoded."""
    frame = np.array(Image.open(layouts.labelled_files(root)[0][0]).convert("RGB").resize((1280, 720)))
    frames = torch.from_numpy(frame).repeat(8, 1, 1, 1).permute(0, 3, 1, 2)
    processor = _processor(
        "Qwen3VLVideoProcessor", {"do_sample_frames": False, "cap_pixels_per_frame": False}
    )
    return _collating(processor, Files(root, lambda _: frames), **options)
