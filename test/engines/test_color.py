"""Colour adjustments, filters and normalising against stock."""

import random

import numpy as np
import torch
from PIL import Image
from support import ParityCase, compare, encode, load, noise
from torchvision.transforms import functional as v1
from torchvision.transforms.v2 import functional as v2

from torchvision_npu.native import core

ARGUMENTS = {
    "adjust_brightness": lambda rng: [rng.choice((0, 1, rng.uniform(0, 3)))],
    "adjust_contrast": lambda rng: [rng.choice((0, 1, rng.uniform(0, 3)))],
    "adjust_saturation": lambda rng: [rng.choice((0, 1, rng.uniform(0, 3)))],
    "adjust_sharpness": lambda rng: [rng.choice((0, 1, rng.uniform(0, 3)))],
    "adjust_hue": lambda rng: [rng.choice((-0.5, 0.5, rng.uniform(-0.5, 0.5)))],
    "rgb_to_grayscale": lambda rng: [3],
    "posterize": lambda rng: [rng.randint(1, 8)],
    "solarize": lambda rng: [rng.uniform(0, 255)],
    "invert": lambda rng: [],
    "autocontrast": lambda rng: [],
    "equalize": lambda rng: [],
    "hflip": lambda rng: [],
    "center_crop": lambda rng: [[1, 1]] if rng.random() < 0.1 else None,
    "resize": lambda rng: [[rng.randint(1, 40), rng.randint(1, 40)]],
}


class ColorTest(ParityCase):
    def test_chains_of_adjustments_on_each_vector_path(self):
        def job():
            rng, results = random.Random(5), []
            for case in range(500):
                image = noise(rng.randint(1, 45), rng.randint(1, 45), case).point(
                    lambda value: 30 + value // 2
                )
                image = load(encode(image)) if case % 3 else image
                for name in rng.choices(list(ARGUMENTS), k=rng.randint(1, 4)):
                    if (arguments := ARGUMENTS[name](rng)) is not None:
                        image = getattr((v1, v2)[case % 2], name)(image, *arguments)
                results.append(image)
            return results

        self.addCleanup(core.use_vectors, True)
        for vectors in True, False:
            core.use_vectors(vectors)
            compare(job, [name for name in ARGUMENTS if name != "center_crop"])

    def test_hue_of_every_colour(self):
        colours = Image.frombytes(
            "RGB", (4096, 4096), np.arange(1 << 24, dtype="<u4").tobytes(), "raw", "RGBX"
        )
        compare(lambda: v1.adjust_hue(colours, 0.11).tobytes(), ["adjust_hue"])

    def test_normalize_on_plain_tensors(self):
        def job():
            results = []
            for F in v1, v2:
                for shape in (3, 5, 7), (2, 3, 9, 4), (1, 33, 2), (4, 2, 2):
                    mean, std = torch.rand(shape[-3]), torch.rand(shape[-3]) + 0.1
                    results.append(F.normalize(torch.randn(shape), mean.tolist(), std.tolist()))
                    channels_last = torch.randn(shape).movedim(-3, -1).contiguous().movedim(-1, -3)
                    results.append(F.normalize(channels_last, mean, std.numpy()))
                    tensor = torch.randn(shape)
                    self.assertIs(F.normalize(tensor, [0.4], [0.3], inplace=True), tensor)
                    results.append(tensor)
            return results

        self.assertEqual(compare(job).calls("normalize", "host"), 24)

    def test_bad_arguments_raise_stocks_errors(self):
        def job():
            errors = []
            for F in v1, v2:
                for name, *arguments in (
                    ("adjust_hue", 0.7),
                    ("adjust_brightness",),
                    ("adjust_contrast", "1"),
                    ("rgb_to_grayscale", 2),
                    ("gaussian_blur", [4, 4]),
                    ("gaussian_blur", [3, 3], [-1.0]),
                    ("gaussian_blur", [99, 99]),
                    ("pad", [1, 2, 3]),
                    ("pad", 1, 0, "wrap"),
                    ("resize", [0, 5]),
                    ("crop", 0, 0, -2, 3),
                    ("five_crop", [99, 99]),
                ):
                    with self.assertRaises(Exception) as caught:
                        getattr(F, name)(load(encode(noise(20, 16))), *arguments)
                    errors.append((type(caught.exception).__name__, str(caught.exception)))
                for tensor, std in (torch.ones(3, 2, 2), [1, 0, 1]), (torch.ones(3, 2, 2).byte(), [1]):
                    with self.assertRaises(Exception) as caught:
                        F.normalize(tensor, [0], std)
                    errors.append(str(caught.exception))
            return errors

        compare(job)
