"""Whole pipelines against stock PIL: the same samples, and the same random state afterwards."""

import pytest
import torch
from PIL import Image
from support import DATA, FOLDERS, ParityCase, compare
from torch.utils.data import DataLoader
from torchvision import transforms, tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from torchvision_npu.cli.recipes import MEAN, STD, recipe


def batches(root, transform, workers=0, **options):
    return lambda: list(
        DataLoader(ImageFolder(root, transform, **options), 5, shuffle=True, num_workers=workers)
    )


def samples(root, transform):
    return lambda: list(ImageFolder(root, transform))


def open_by_hand(path):
    return Image.open(path).convert("RGB")


class RecipesTest(ParityCase):
    def test_imagenet_recipes_on_every_file(self):
        for root in FOLDERS:
            for name in "train", "eval":
                for api in "v1", "v2":
                    with self.subTest(root=root, recipe=name, api=api):
                        profile = compare(batches(root, recipe(name, api)), ["crop", "resize", "normalize"])
                        self.assertEqual(profile.calls("decode", "host"), len(ImageFolder(root)))

    def test_samples_taken_one_by_one(self):
        for name in "train", "eval":
            compare(samples(DATA, recipe(name)), ["decode", "resize", "to_tensor", "normalize"])
            compare(samples(DATA, recipe(name, "v2")), ["decode", "resize", "normalize"])

    @pytest.mark.host_blur
    def test_heavier_recipes(self):
        for api in "v1", "v2":
            for workers in 0, 2:
                with self.subTest(api=api, workers=workers):
                    compare(batches(DATA, recipe("clip", api), workers), ["decode", "resize"])
                    compare(batches(FOLDERS[-1], recipe("reference", api), workers), ["warp"])
                    simclr = batches(DATA, recipe("simclr", api), workers)
                    profile = compare(simclr, ["adjust_hue", "gaussian_blur"])
                    self.assertEqual(profile.calls("decode"), len(ImageFolder(DATA)))

    def test_images_that_the_user_opened(self):
        for api in "v1", "v2":
            profile = compare(
                batches(DATA, recipe("train", api), loader=open_by_hand), ["resize", "normalize"]
            )
            self.assertEqual(profile.calls("decode", "host"), len(ImageFolder(DATA)))

    def test_conversion_first(self):
        for t, conversion, later in (
            (transforms, transforms.ToTensor(), []),
            (transforms, transforms.PILToTensor(), [transforms.ConvertImageDtype(torch.float32)]),
            (v2, v2.ToImage(), [v2.ToDtype(torch.float32, scale=True)]),
            (v2, v2.PILToTensor(), [v2.ToDtype(torch.float32, scale=True)]),
        ):
            geometry = [t.RandomResizedCrop(64, antialias=True), t.RandomHorizontalFlip()]
            transform = t.Compose([conversion, *geometry, *later, t.Normalize(MEAN, STD), t.RandomErasing()])
            for workers in 0, 1:
                with self.subTest(conversion=conversion, workers=workers):
                    declines = {} if later else {"resize": "the tensor is not uint8"}
                    compare(batches(DATA, transform, workers), ["decode", "crop"], declines=declines)

    def test_every_float_type_and_kind_of_erasing(self):
        for dtype, value in (torch.float16, 0), (torch.bfloat16, "random"), (torch.float64, (0.1, 0.2, 0.3)):
            steps = [v2.ToImage(), v2.ToDtype(dtype, scale=True), v2.Normalize(MEAN, STD, inplace=True)]
            transform = v2.Compose(
                [v2.CenterCrop(50), *steps, v2.RandomErasing(0.8, value=value), v2.ToPureTensor()]
            )
            for workers in 0, 1:
                compare(batches(DATA, transform, workers), ["to_dtype", "normalize", "erase"])

    def test_dictionaries_keyed_by_type(self):
        transform = v2.Compose(
            [
                v2.Pad(3, fill={Image.Image: (1, 2, 3), "others": 0}),
                v2.Resize((30, 30)),
                v2.ToImage(),
                v2.ToDtype({tv_tensors.Image: torch.float32, "others": None}, scale=True),
            ]
        )
        compare(batches(DATA, transform), ["pad", "to_dtype"])

    def test_every_automatic_augmentation(self):
        for t in transforms, v2:
            for augment in t.RandAugment(4), t.AutoAugment(), t.TrivialAugmentWide():
                compare(samples(DATA, t.Compose([t.Resize(40), augment, augment])), ["warp"])
            compare(samples(DATA, t.Compose([t.Resize(40), t.AugMix()])), ["resize"])
