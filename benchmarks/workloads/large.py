"""Pictures of 1.7 megapixels in every common format, as diffusion and vision-language training load them."""

from __future__ import annotations

import math
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.transforms import v2

from . import layouts
from .registry import MOST_PIXELS, Files, as_tuples, opened, workload


def stacked(samples: list[Any]) -> torch.Tensor:
    return torch.stack([image for image, _ in samples]).to(memory_format=torch.contiguous_format).float()


def diffusion(root: Path, **options: Any) -> DataLoader:
    """The recipe of diffusers' training scripts, which are examples and not part of its package."""
    transform = transforms.Compose(
        [
            transforms.Resize(512, antialias=True),
            transforms.RandomCrop(512),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize([0.5], [0.5]),
        ]
    )
    dataset = Files(root, lambda path: transform(ImageOps.exif_transpose(Image.open(path)).convert("RGB")))
    return DataLoader(dataset, collate_fn=stacked, **options)


for _format in layouts.FORMATS:
    workload(f"diffusion-{_format}", partial(layouts.mosaics, _format))(diffusion)


def _as_arrays(root: Path, change: Any, **options: Any) -> DataLoader:
    return DataLoader(
        Files(root, lambda path: np.array(change(Image.open(path)))), collate_fn=as_tuples, **options
    )


@workload("thumbnail", partial(layouts.mosaics, "jpeg"))
def thumbnails(root: Path, **options: Any) -> DataLoader:
    def shrunk(image: Image.Image) -> Image.Image:
        image.thumbnail((448, 448), Image.Resampling.LANCZOS)
        return image

    return _as_arrays(root, shrunk, **options)


def _within_budget(image: Image.Image) -> Image.Image:
    factor = math.sqrt(MOST_PIXELS / (image.width * image.height))
    return image.resize((int(image.width * factor), int(image.height * factor)))


@workload("rgba-on-white", partial(layouts.mosaics, "rgba"))
def on_white(root: Path, **options: Any) -> DataLoader:
    def flattened(image: Image.Image) -> Image.Image:
        image = _within_budget(image)
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")

    return _as_arrays(root, flattened, **options)


@workload("rgba-budget", partial(layouts.mosaics, "rgba"))
def llama_factory(root: Path, **options: Any) -> DataLoader:
    """LLaMA-Factory resizes to a budget of pixels first, and converts afterwards."""
    return _as_arrays(root, lambda image: _within_budget(image).convert("RGB"), **options)


@workload("tiles", partial(layouts.mosaics, "jpeg"))
def tiles(root: Path, **options: Any) -> DataLoader:
    finish = transforms.Compose([transforms.ToTensor(), transforms.Normalize([0.5], [0.5])])

    def cut(image: Image.Image) -> torch.Tensor:
        image = image.resize((1344, 896))
        corners = [(x, y) for y in range(0, 449, 112) for x in range(0, 897, 112)]
        return torch.stack([finish(image.crop((x, y, x + 448, y + 448))) for x, y in corners])

    return DataLoader(opened(root, cut), collate_fn=as_tuples, **options)


@workload("clip-720p")
def clips(root: Path, **options: Any) -> DataLoader:
    """17 frames that a video reader has already decoded, prepared as for video diffusion."""
    frame = np.array(Image.open(layouts.labelled_files(root)[0][0]).convert("RGB").resize((1280, 720)))
    frames = torch.from_numpy(frame).repeat(17, 1, 1, 1).permute(0, 3, 1, 2)
    crop = v2.Compose([v2.Resize(480, antialias=True), v2.RandomCrop((480, 720))])
    normalize = v2.Normalize([0.5] * 3, [0.5] * 3)
    return DataLoader(Files(root, lambda _: normalize(crop(frames) / 255)), collate_fn=stacked, **options)
