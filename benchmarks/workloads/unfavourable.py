"""Scripts in which there is little or nothing to save, so that any overhead shows."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch.utils.data import DataLoader, get_worker_info
from torchvision import transforms
from torchvision.transforms import v2

from . import layouts
from .registry import MEAN, STD, Files, as_tuples, opened, training_recipe, workload


@workload("every-pixel-array")
def whole_arrays(root: Path, **options: Any) -> DataLoader:
    return DataLoader(opened(root, np.array), collate_fn=as_tuples, **options)


@workload("every-pixel-draw")
def drawn_images(root: Path, **options: Any) -> DataLoader:
    def draw(image: Image.Image) -> Image.Image:
        ImageDraw.Draw(image).rectangle((4, 4, 40, 40), outline="red")
        return image

    return DataLoader(opened(root, draw), collate_fn=as_tuples, **options)


@workload("sizes")
def sizes(root: Path, **options: Any) -> DataLoader:
    def size(path: str) -> tuple[int, int]:
        with Image.open(path) as image:
            return image.size

    return DataLoader(Files(root, size), **options)


def _cifar_recipe() -> transforms.Compose:
    steps = [transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip()]
    return transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(MEAN, STD)])


def _arrays(root: Path) -> dict[str, np.ndarray]:
    return {path: np.array(Image.open(path)) for path, _ in layouts.labelled_files(root)}


@workload("32x32-files", layouts.tiny_jpegs)
def tiny_files(root: Path, **options: Any) -> DataLoader:
    return DataLoader(opened(root, _cifar_recipe()), **options)


@workload("32x32-arrays", layouts.tiny_jpegs)
def tiny_arrays(root: Path, **options: Any) -> DataLoader:
    """As torchvision's CIFAR-10 holds its images."""
    arrays, transform = _arrays(root), _cifar_recipe()
    return DataLoader(Files(root, lambda path: transform(Image.fromarray(arrays[path]))), **options)


def _from_tensors(root: Path, dtype: torch.dtype, **options: Any) -> DataLoader:
    tensors = {path: torch.from_numpy(a).permute(2, 0, 1).to(dtype) for path, a in _arrays(root).items()}
    transform = v2.Compose(
        [
            v2.Resize(16, antialias=True),
            v2.RandomHorizontalFlip(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(MEAN, STD),
        ]
    )
    return DataLoader(Files(root, lambda path: transform(tensors[path])), **options)


@workload("tiny-tensors", layouts.tiny_jpegs)
def tiny_tensors(root: Path, **options: Any) -> DataLoader:
    return _from_tensors(root, torch.uint8, **options)


@workload("declined-tensors", layouts.tiny_jpegs)
def double_tensors(root: Path, **options: Any) -> DataLoader:
    return _from_tensors(root, torch.float64, **options)


def _clips(transform: Any, root: Path, **options: Any) -> DataLoader:
    """With two torch threads, where there are no workers."""
    clip = torch.rand(16, 3, 480, 720, generator=torch.Generator().manual_seed(0))

    def sample(path: str) -> torch.Tensor:
        threads = torch.get_num_threads()
        torch.set_num_threads(1 if get_worker_info() else 2)
        corner = transform(clip)[..., :8, :8].clone()
        torch.set_num_threads(threads)
        return corner

    return DataLoader(Files(root, sample), **options)


workload("video-normalize")(partial(_clips, v2.Normalize(MEAN, STD)))
workload("video-resize")(partial(_clips, v2.Resize((256, 384), antialias=True)))


@workload("small-rgba", layouts.rgba_pngs)
def transparent_images(root: Path, **options: Any) -> DataLoader:
    return DataLoader(
        opened(root, transforms.Compose(training_recipe(64).transforms[:-1]), "RGBA"), **options
    )
