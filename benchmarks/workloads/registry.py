"""The table of workloads, and the parts that several of them share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, NamedTuple

from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from . import layouts

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
MOST_PIXELS = 768 * 768

MakeLoader = Callable[..., DataLoader]


class Workload(NamedTuple):
    layout: Callable[[Sequence[Path], Path], None]  # writes the dataset from photographs, into a folder
    make_loader: MakeLoader  # takes that folder, and DataLoader's keywords
    library: str | None


WORKLOADS: dict[str, Workload] = {}


def workload(
    name: str, layout: Callable[..., None] = layouts.image_folder, library: str | None = None
) -> Callable[[MakeLoader], MakeLoader]:
    def register(make_loader: MakeLoader) -> MakeLoader:
        WORKLOADS[name] = Workload(layout, make_loader, library)
        return make_loader

    return register


@dataclass
class Files(Dataset):
    """A script's own dataset, over one folder of files for each class."""

    root: Path
    make_sample: Callable[[str], Any]

    def __post_init__(self) -> None:
        self.samples = layouts.labelled_files(self.root)

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        path, label = self.samples[index]
        return self.make_sample(path), label


def opened(root: Path, transform: Callable[[Any], Any], mode: str = "RGB") -> Files:
    return Files(root, lambda path: transform(Image.open(path).convert(mode)))


def training_recipe(size: int = 224, channels: int = 3) -> transforms.Compose:
    return transforms.Compose(
        [
            transforms.RandomResizedCrop(size, antialias=True),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize(MEAN[:channels], STD[:channels]),
        ]
    )


def as_tuples(samples: list[Any]) -> tuple[Any, ...]:
    """The collate_fn for samples of different sizes."""
    return tuple(zip(*samples))
