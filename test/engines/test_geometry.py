"""Seeded property tests of decoding, cropping, resizing, padding and warping against Pillow."""

import random
import shutil
import subprocess
import unittest

import numpy as np
from PIL import Image
from support import (
    DOG,
    LEAVES_IMAGE,
    SMALL_NOT_RGB,
    ParityCase,
    assert_same,
    compare,
    encode,
    load,
    noise,
    pillow,
)
from torchvision.transforms import InterpolationMode
from torchvision.transforms import functional as v1
from torchvision.transforms.v2 import functional as v2

import torchvision_npu
from torchvision_npu.native import core

WARP_MODES = InterpolationMode.NEAREST, InterpolationMode.BILINEAR, InterpolationMode.BICUBIC


def random_box(rng, size):
    width, height = rng.randint(1, size[0]), rng.randint(1, size[1])
    left, top = rng.randint(0, size[0] - width), rng.randint(0, size[1] - height)
    return left, top, left + width, top + height


def random_chain(rng, image):
    for _ in range(rng.randint(1, 5)):
        kind = rng.randrange(3)
        if kind == 0:
            image = image.crop(random_box(rng, image.size))
        elif kind == 1:
            image = image.resize((rng.randint(1, 90), rng.randint(1, 90)), rng.randrange(6))
        else:
            image = image.transpose(rng.choice((0, 1, 3)))
    return image


class GeometryTest(ParityCase):
    def check_regions(self, data, count):
        rng, expected = random.Random(len(data)), pillow(data)
        with torchvision_npu.profile() as profile:
            for _ in range(count):
                box = random_box(rng, expected.size)
                assert_same(torchvision_npu.open_image(data).crop(box), expected.crop(box))
        self.assertEqual(profile.calls("decode", "host"), count)

    def test_regions_of_every_sampling_quality_and_table(self):
        rng, photo = random.Random(1), pillow(DOG)
        for case in range(150):
            size = rng.randint(1, rng.choice((20, 130))), rng.randint(1, rng.choice((20, 130)))
            image = noise(*size, case) if case % 2 else photo.resize(size)
            options = {"quality": rng.choice((5, 50, 90, 100)), "optimize": max(size) < 100 and case % 3 == 0}
            if case % 7 == 0:
                self.check_regions(encode(image.convert("L"), **options), 6)
            else:
                self.check_regions(encode(image, subsampling=rng.randrange(3), **options), 6)

    @unittest.skipUnless(shutil.which("cjpeg"), "needs libjpeg-turbo's cjpeg")
    def test_rare_samplings_and_restart_markers(self):
        for sampling in "1x2", "4x1", "2x2", "3x1", "1x4", "2x2,2x1,1x2", "1x1,2x2,1x1":
            for extra in [], ["-restart", "1"], ["-restart", "3B", "-optimize"], ["-rgb"]:
                command = ["cjpeg", *extra, "-sample", sampling]
                picture = encode(noise(101, 75), "PPM")
                with self.subTest(command):
                    self.check_regions(
                        subprocess.run(command, input=picture, capture_output=True, check=True).stdout, 12
                    )

    def test_chains_of_crops_resizes_and_flips_on_each_vector_path(self):
        self.addCleanup(core.use_vectors, True)
        for vectors in True, False:
            core.use_vectors(vectors)

            def job():
                rng = random.Random(2)
                files = [
                    encode(noise(rng.randint(1, 99), rng.randint(1, 99), n), subsampling=n % 3)
                    for n in range(400)
                ]
                return [random_chain(rng, load(data)) for data in files]

            compare(job, ["decode", "crop", "resize", "hflip", "vflip"])

    def test_shrinking_is_antialiased(self):
        stripes = np.zeros((64, 64, 3), np.uint8)
        stripes[:, ::4] = 255
        with torchvision_npu.profile() as profile:
            small = np.asarray(v1.resize(Image.fromarray(stripes), [16, 16]))
        self.assertTrue((small[:, 1:-1] == 64).all())
        self.assertEqual(profile.calls("resize", "host"), 1)

    def test_five_and_ten_crops_share_one_decode(self):
        for crops in v1.five_crop, v1.ten_crop, v2.five_crop, v2.ten_crop:
            profile = compare(lambda crops=crops: crops(load(DOG.read_bytes()), [100, 90]), ["crop"])
            self.assertEqual(profile.calls("decode"), 1)

    def test_padding(self):
        def job():
            rng, image = random.Random(3), load(encode(noise(23, 17)))
            return [
                F.pad(image, [rng.randrange(17) for _ in range(count)], fill, mode)
                for F in (v1, v2)
                for count in (1, 2, 4)
                for fill in (0, 77, (1, 2, 3))
                for mode in ("constant", "edge", "reflect", "symmetric")
            ]

        compare(job, ["pad"])

    def test_warps(self):
        def job():
            rng, results = random.Random(4), []
            for case in range(90):
                F, mode = (v1, v2)[case % 2], WARP_MODES[case % 3]
                image = load(encode(noise(rng.randint(8, 50), rng.randint(8, 50), case)))
                angle, fill = rng.choice((0.0, rng.uniform(-180, 180))), [rng.randrange(256)] * 3
                corners = [[0, 0], [20, 0], [20, 20], [0, 20]]
                moved = [[x + rng.randint(-4, 4), y + rng.randint(-4, 4)] for x, y in corners]
                results += (
                    F.rotate(image, angle, mode, expand=case % 5 == 0, fill=fill),
                    F.affine(
                        image,
                        angle,
                        [rng.randint(-9, 9), 2],
                        rng.uniform(0.5, 2),
                        [rng.choice((0, 20)), 0],
                        mode,
                    ),
                    F.perspective(image, corners, moved, mode, fill),
                )
            return results

        compare(job, ["warp"])

    def test_warps_that_move_an_axis_by_whole_pixels(self):
        def job():
            rng, results = random.Random(5), []
            for case in range(120):
                image = load(encode(noise(rng.randint(1, 70), rng.randint(1, 70), case)))
                shift = [rng.choice((0, rng.randint(-40, 40), rng.randint(-9, 9) / 2)) for _ in "xy"]
                shear = rng.choice(([0, 0], [rng.uniform(-45, 45), 0], [0, rng.uniform(-45, 45)]))
                centre = rng.choice((None, [0, 0]))
                results.append(v1.affine(image, 0, shift, 1, shear, WARP_MODES[case % 3], [9, 8, 7], centre))
            return results

        compare(job, ["warp"])

    def test_what_the_engine_declines_is_still_right(self):
        def job():
            image = load(encode(noise(20, 16)))
            return (
                v1.crop(image.copy(), -3, 5, 30, 30),
                v1.pad(image.copy(), 40, padding_mode="reflect"),
                v1.pad(image.copy(), [-2, 3]),
                v1.resize(noise(1, 300), [20, 3]),
                v1.resize(noise(9, 9).convert("RGBA"), [5, 5]),
            )

        declines = {
            "crop": LEAVES_IMAGE,
            "pad": {"the reflection is larger than the image", "negative padding"},
            "resize": {"Pillow's releases disagree on very tall images", SMALL_NOT_RGB},
        }
        # Negative padding counts twice, since stock's `pad` calls `ImageOps.expand`.
        self.assertEqual(compare(job, declines=declines).calls(engine="stock"), 6)

    def test_a_nearest_resize_of_a_fractional_box(self):
        compare(lambda: load(encode(noise(20, 16))).resize((9, 9), 0, box=(1.5, 1, 12, 14)), ["resize"])
