"""The 'cv2' and 'moal' backends against stock PIL."""

import numpy as np
import torch
import torchvision
from support import DATA, DOG, ParityCase, assert_same, seed, stock
from torch.utils.data import DataLoader
from torchvision import transforms as T
from torchvision.datasets import ImageFolder, folder
from torchvision.transforms import functional as F

import torchvision_npu
from torchvision_npu.cli.recipes import MEAN, STD, recipe


class Cv2Test(ParityCase):
    def setUp(self):
        super().setUp()
        torchvision.set_image_backend("cv2")

    def test_loaders_give_writable_rgb_arrays(self):
        with stock():
            expected = np.array(folder.default_loader(DOG))
        with torchvision_npu.profile() as profile:
            for array in folder.default_loader(DOG), ImageFolder(DATA)[6][0]:
                assert_same(array, expected)
                self.assertTrue(array.flags.writeable and array.flags.c_contiguous)
        self.assertEqual(profile.calls("decode", "host"), 2)

    def test_transforms_take_and_return_arrays(self):
        with stock():
            photo = folder.default_loader(DOG).resize((60, 45))
        for image in photo, photo.convert("L"):
            for transform in (
                *(T.Resize(20), T.CenterCrop(70), T.RandomCrop(20, 3), T.RandomResizedCrop(16), T.Pad(2)),
                *(
                    T.RandomHorizontalFlip(1),
                    T.RandomVerticalFlip(1),
                    T.RandomRotation(30),
                    T.RandomAffine(20),
                ),
                *(
                    T.RandomPerspective(p=1),
                    T.ColorJitter(0.4, 0.4, 0.4, 0.1),
                    T.Grayscale(),
                    T.RandomGrayscale(1),
                ),
                *(T.RandomInvert(1), T.RandomEqualize(1), T.RandAugment(), T.ElasticTransform(5.0, 2.0)),
                lambda image: F.adjust_gamma(image, 0.7),
            ):
                with self.subTest(mode=image.mode, transform=transform):
                    with stock():
                        seed(0)
                        expected = np.array(transform(image))
                    seed(0)
                    assert_same(transform(np.array(image)), expected)

    def test_the_training_recipe_gives_stocks_batches(self):
        def epoch():
            seed(0)
            return list(DataLoader(ImageFolder(DATA, recipe("train")), 5))

        with stock():
            expected = epoch()
        with torchvision_npu.profile() as profile:
            assert_same(epoch(), expected)
        for operation in "decode", "resize", "to_tensor", "normalize":
            self.assertEqual(profile.calls(operation, "host"), 12)


class MoalTest(ParityCase):
    def test_to_tensor_and_normalize_take_uint8_tensors_and_batches(self):
        torchvision.set_image_backend("moal")
        for shape in (3, 9, 11), (1, 9, 11), (4, 3, 9, 11):
            pixels = torch.randint(0, 256, shape, dtype=torch.uint8)
            mean, std = MEAN[: shape[-3]], STD[: shape[-3]]
            with stock():
                expected = F.normalize(pixels / 255, mean, std)
            with torchvision_npu.profile() as profile:
                assert_same(F.normalize(F.to_tensor(pixels), mean, std), expected)
            self.assertEqual(
                {(row.operation, row.engine) for row in profile.rows},
                {("to_tensor", "host"), ("normalize", "host")},
            )
