"""Classification, captioning and self-supervised training."""

from __future__ import annotations

import random
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torchvision
from PIL import ImageFilter, ImageOps
from torch.utils.data import DataLoader, default_collate
from torchvision import datasets, transforms
from torchvision.transforms import v2

from . import layouts
from .registry import MEAN, STD, Files, opened, training_recipe, workload


@workload("image-folder")
def image_folder(root: Path, **options: Any) -> DataLoader:
    return DataLoader(datasets.ImageFolder(str(root), training_recipe()), shuffle=True, **options)


@workload("open")
def own_dataset(root: Path, **options: Any) -> DataLoader:
    return DataLoader(opened(root, training_recipe()), shuffle=True, **options)


@workload("open-stack")
def own_collate(root: Path, **options: Any) -> DataLoader:
    def collate(samples: list[Any]) -> Any:
        images, labels = zip(*samples)
        return torch.stack(images), torch.tensor(labels)

    return own_dataset(root, collate_fn=collate, **options)


@workload("open-mixup")
def mixup(root: Path, **options: Any) -> DataLoader:
    mix = v2.MixUp(num_classes=layouts.CLASSES)
    return own_dataset(root, collate_fn=lambda samples: mix(*default_collate(samples)), **options)


@workload("gray", layouts.gray_jpegs)
def gray(root: Path, **options: Any) -> DataLoader:
    return DataLoader(opened(root, training_recipe(channels=1), "L"), shuffle=True, **options)


@workload("decode-image")
def decode_image(root: Path, **options: Any) -> DataLoader:
    io = torchvision.io
    return _from_tensors(
        root, lambda path: io.decode_image(io.read_file(path), io.ImageReadMode.RGB), **options
    )


@workload("torchcodec", library="torchcodec")
def torchcodec(root: Path, **options: Any) -> DataLoader:
    from torchcodec.decoders import decode_image

    return _from_tensors(root, decode_image, **options)


def _from_tensors(root: Path, decode: Any, **options: Any) -> DataLoader:
    transform = v2.Compose(
        [
            v2.RandomResizedCrop(224, antialias=True),
            v2.RandomHorizontalFlip(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(MEAN, STD),
        ]
    )
    return DataLoader(Files(root, lambda path: transform(decode(path))), shuffle=True, **options)


@workload("coco-captions", layouts.coco, "pycocotools")
def coco_captions(root: Path, **options: Any) -> DataLoader:
    dataset = datasets.CocoCaptions(str(root), str(root / "captions.json"), training_recipe())
    return DataLoader(dataset, shuffle=True, **options)


@workload("hf-datasets", library="datasets")
def hugging_face(root: Path, **options: Any) -> DataLoader:
    from datasets import Dataset, Image

    transform = training_recipe()

    def prepare(rows: dict[str, Any]) -> dict[str, Any]:
        images = [transform(image.convert("RGB")) for image in rows["image"]]
        return {"pixel_values": images, "label": rows["label"]}

    paths, labels = zip(*layouts.labelled_files(root))
    files = [{"bytes": Path(path).read_bytes(), "path": None} for path in paths]  # as in a Parquet file
    dataset = Dataset.from_dict({"image": files, "label": labels}).cast_column("image", Image())
    dataset.set_transform(prepare)
    return DataLoader(dataset, shuffle=True, **options)


@workload("webdataset", layouts.shards, "webdataset")
def web_dataset(root: Path, **options: Any) -> DataLoader:
    from webdataset import WebDataset

    shards = sorted(map(str, root.glob("*.tar")))
    samples = WebDataset(shards, shardshuffle=False, empty_check=False).decode("pil")
    return DataLoader(samples.to_tuple("jpg", "cls").map_tuple(training_recipe(), int), **options)


@workload("stateful", library="torchdata.stateful_dataloader")
def stateful(root: Path, **options: Any) -> DataLoader:
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(datasets.ImageFolder(str(root), training_recipe()), shuffle=True, **options)


def timm_prefetcher(root: Path, device: str = "cpu", **options: Any) -> Any:
    from timm.data import create_dataset, create_loader

    options = {"persistent_workers": False, "num_workers": 0, **options}
    return create_loader(create_dataset("", str(root)), (3, 224, 224), device=torch.device(device), **options)


def timm(root: Path, **options: Any) -> DataLoader:
    """The loader inside the prefetcher, whose own work belongs to the accelerator."""
    return timm_prefetcher(root, **options).loader


workload("timm-train", library="timm")(partial(timm, is_training=True))
workload("timm-randaugment", library="timm")(
    partial(timm, is_training=True, auto_augment="rand-m9-mstd0.5-inc1")
)
workload("timm-eval", library="timm")(timm)


def _dino_view(size: int, scale: tuple[float, float], blur: float, solarize: float = 0) -> transforms.Compose:
    def sometimes_blur(image: Any) -> Any:
        if random.random() >= blur:
            return image
        return image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2)))

    return transforms.Compose(
        [
            transforms.RandomResizedCrop(size, scale, interpolation=transforms.InterpolationMode.BICUBIC),
            transforms.RandomHorizontalFlip(),
            transforms.RandomApply([transforms.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8),
            transforms.RandomGrayscale(0.2),
            sometimes_blur,
            lambda image: ImageOps.solarize(image) if random.random() < solarize else image,
            transforms.ToTensor(),
            transforms.Normalize(MEAN, STD),
        ]
    )


@workload("dino")
def dino(root: Path, **options: Any) -> DataLoader:
    large = [_dino_view(224, (0.4, 1), blur=1), _dino_view(224, (0.4, 1), blur=0.1, solarize=0.2)]
    views = large + [_dino_view(96, (0.05, 0.4), blur=0.5)] * 4
    dataset = datasets.ImageFolder(str(root), lambda image: [view(image) for view in views])
    return DataLoader(dataset, shuffle=True, **options)
