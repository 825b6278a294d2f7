"""Small rebuilds of how well-known training scripts feed images. Each takes a folder and gives a DataLoader.

`SCRIPTS` also says which operation must reach an engine. The device tests use it too.
"""

import io
import random
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter, ImageOps
from torch.utils.data import DataLoader, default_collate
from torchvision import transforms as T
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from torchvision_npu.cli.recipes import MEAN, STD, recipe

BICUBIC = T.InterpolationMode.BICUBIC
FINISH = [T.ToTensor(), T.Normalize(MEAN, STD)]


def loader(dataset, **options):
    return DataLoader(dataset, 4, num_workers=1, timeout=120, **options)


def pytorch_examples(root):
    return loader(ImageFolder(root, recipe("train")), shuffle=True, pin_memory=True)


def torchvision_references(root, converts_first=False):
    class Preset:
        def __init__(self):
            steps = [
                T.RandomResizedCrop(48, antialias=True),
                T.RandomHorizontalFlip(),
                T.TrivialAugmentWide(),
            ]
            steps.insert(0 if converts_first else len(steps), T.PILToTensor())
            self.steps = T.Compose(
                [*steps, T.ConvertImageDtype(torch.float), FINISH[1], T.RandomErasing(0.5)]
            )

        def __call__(self, image):
            return self.steps(image)

    dataset = ImageFolder(root, Preset())
    mix = v2.RandomChoice([mixer(num_classes=len(dataset.classes)) for mixer in (v2.MixUp, v2.CutMix)])
    return loader(dataset, collate_fn=lambda samples: mix(*default_collate(samples)))


def timm_training(root):
    data = pytest.importorskip("timm.data")
    transform = data.create_transform(
        48, is_training=True, auto_augment="rand-m9-mstd0.5", use_prefetcher=True
    )
    return loader(data.ImageDataset(str(root), transform=transform), collate_fn=data.loader.fast_collate)


def timm_without_prefetcher(root):
    data = pytest.importorskip("timm.data")
    return loader(
        ImageFolder(root, data.create_transform(48, is_training=True, re_prob=0.5, re_mode="pixel"))
    )


def dino(root):
    def view(size):
        blur = T.RandomApply([lambda image: image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2)))])
        solarize = T.RandomApply([ImageOps.solarize], 0.2)
        colour = [T.RandomApply([T.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8), T.RandomGrayscale(0.2)]
        return T.Compose([T.RandomResizedCrop(size, interpolation=BICUBIC), *colour, blur, solarize, *FINISH])

    views = [view(48)] * 2 + [view(24)] * 8
    return loader(ImageFolder(root, lambda image: [each(image) for each in views]))


def mae(root):
    class OwnCrop(T.RandomResizedCrop):
        @staticmethod
        def get_params(image, scale, ratio):
            width, height = T.functional.get_image_size(image)
            side = int(min(width, height) * torch.empty(1).uniform_(0.3, 1).item())
            return (
                torch.randint(height - side + 1, ()).item(),
                torch.randint(width - side + 1, ()).item(),
                side,
                side,
            )

    return loader(
        ImageFolder(root, T.Compose([OwnCrop(48, interpolation=BICUBIC), T.RandomHorizontalFlip(), *FINISH]))
    )


def clip(root):
    steps = [T.Resize(48, BICUBIC), T.CenterCrop(48), lambda image: image.convert("RGB"), *FINISH]
    return loader(ImageFolder(root, T.Compose(steps)))


def hugging_face(root):
    class Rows(torch.utils.data.Dataset):
        rows = tuple((Path(path).read_bytes(), label) for path, label in ImageFolder(root).samples)

        def __len__(self):
            return len(self.rows)

        def __getitem__(self, index):
            data, label = self.rows[index]
            return {
                "pixel_values": recipe("train")(Image.open(io.BytesIO(data)).convert("RGB")),
                "label": label,
            }

    return loader(Rows())


def webdataset(root):
    wds = pytest.importorskip("webdataset")
    shard = tempfile.NamedTemporaryFile(suffix=".tar")  # noqa: SIM115  (it lives as long as the loader)
    with tarfile.open(shard.name, "w") as archive:
        for number, (path, _) in enumerate(ImageFolder(root).samples):
            archive.add(path, f"{number}.jpg")
    dataset = wds.WebDataset(shard.name, shardshuffle=False).decode("pil").to_tuple("jpg", "__key__")
    result = loader(dataset.map_tuple(recipe("train"), int))
    result.shard = shard
    return result


def ascend_modelzoo(root):
    def collate(samples):
        batch = torch.zeros(
            (len(samples), 3, samples[0][0].size[1], samples[0][0].size[0]), dtype=torch.uint8
        )
        for place, (image, _) in zip(batch, samples):
            place += torch.from_numpy(np.rollaxis(np.asarray(image, dtype=np.uint8), 2).copy())
        return batch

    return loader(
        ImageFolder(root, T.Compose([T.RandomResizedCrop(48), T.RandomHorizontalFlip()])), collate_fn=collate
    )


SCRIPTS = {
    "pytorch examples": (pytorch_examples, "decode"),
    "torchvision references": (torchvision_references, "resize"),
    "torchvision references on tensors": (lambda root: torchvision_references(root, True), "decode"),
    "timm": (timm_training, "resize"),
    "timm without its prefetcher": (timm_without_prefetcher, "decode"),
    "DINO": (dino, "decode"),
    "MAE": (mae, "decode"),
    "CLIP": (clip, "decode"),
    "Hugging Face": (hugging_face, "resize"),
    "WebDataset": (webdataset, "resize"),
    "Ascend ModelZoo": (ascend_modelzoo, "decode"),
}
