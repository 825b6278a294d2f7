"""The loaders against Pillow, on good files and bad."""

import functools
import io
import sys
import unittest
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import torch
from PIL import Image, ImageFile, UnidentifiedImageError
from support import (
    DOG,
    FOLDERS,
    JPEG_MODE,
    PNG_MODE,
    SHARED,
    ParityCase,
    assert_declined,
    assert_same,
    compare,
    encode,
    noise,
    pillow,
    python,
    stock,
)
from torch.utils.data import Dataset
from torchvision import transforms
from torchvision.datasets import ImageFolder, folder
from torchvision.transforms import functional as F

import torchvision_npu


def expected_tensor(path):
    with stock():
        return F.pil_to_tensor(folder.default_loader(path)).contiguous()[None]


class DefaultLoaderTest(ParityCase):
    def test_gives_a_batch_of_one_equal_to_pillow(self):
        paths = [path for root in FOLDERS for path, _ in ImageFolder(root).samples]
        with torchvision_npu.profile() as profile:
            for path in paths:
                assert_same(folder.default_loader(path), expected_tensor(path))
        self.assertEqual(profile.calls("decode", "host"), len(paths))

    def test_to_tensor_takes_its_result(self):
        with stock():
            expected = F.to_tensor(folder.default_loader(DOG))
        with torchvision_npu.profile() as profile:
            assert_same(transforms.ToTensor()(folder.default_loader(DOG)).squeeze(0), expected)
        self.assertEqual(profile.calls("to_tensor", "host"), 1)

    def test_open_image_takes_paths_bytes_and_files(self):
        data = DOG.read_bytes()
        with DOG.open("rb") as file, torchvision_npu.profile() as profile:
            for source in DOG, str(DOG), data, bytearray(data), memoryview(data), io.BytesIO(data), file:
                assert_same(torchvision_npu.open_image(source), pillow(data))
        self.assertEqual(profile.calls("decode", "host"), 7)


def load():
    return folder.default_loader(DOG)


def without_wraps(method):
    return lambda *args: method(*args)


def with_wraps(method):
    @functools.wraps(method)
    def wrapper(self):
        return method(self)

    return wrapper


class CallerTest(ParityCase):
    def assert_gives(self, kind, call):
        expected = pillow(DOG) if kind == "image" else expected_tensor(DOG)
        with torchvision_npu.profile() as profile:
            assert_same(call(), expected)
        self.assertEqual(profile.calls("decode", "host"), 1)

    def test_another_thread_gets_an_image(self):
        with ThreadPoolExecutor(1) as pool:
            self.assert_gives("image", lambda: pool.submit(load).result())

    def test_another_process_gets_an_image(self):
        script = """
            import multiprocessing, os, sys, torchvision, torchvision_npu

            def show():
                with torchvision_npu.profile() as profile:
                    loaded = torchvision.datasets.folder.default_loader(sys.argv[1])
                    torchvision.transforms.functional.to_tensor(loaded)
                print(type(loaded).__name__, profile.calls("decode", "host"), flush=True)

            torchvision.set_image_backend("npu")
            show()
            if __name__ == "__main__":
                if not os.fork():
                    show()
                    os._exit(0)
                os.wait()
                for method in "fork", "spawn":  # a spawned child also runs the top level
                    child = multiprocessing.get_context(method).Process(target=show)
                    child.start()
                    child.join()
        """
        self.assertEqual(python(script, DOG).stdout.splitlines(), ["Tensor 1"] + ["Image 1"] * 4)

    def test_every_kind_of_a_datasets_method_gets_an_image(self):
        def attached(self):
            return load()

        class Mixin:
            def inherited(self):
                return load()

        self.assert_gives("tensor", Mixin().inherited)

        class Photos(Mixin, Dataset):
            def __init__(self, is_eager=False):
                self.first = is_eager and load()

            @property
            def cover(self):
                return load()

            @functools.cached_property
            def kept_cover(self):
                return load()

            @functools.cache  # noqa: B019
            def cached(self):
                return load()

            @torch.no_grad()
            @with_wraps
            def wrapped(self):
                return load()

            @without_wraps
            def hidden(self):
                return load()

            @classmethod
            def of_class(cls):
                return load()

            @staticmethod
            def static():
                return load()

            partial = functools.partialmethod(lambda this, _: load(), 0)

        self.assert_gives("image", lambda: Photos(True).first)
        Photos.later = attached
        for name in "cover", "kept_cover":
            self.assert_gives("image", functools.partial(getattr, Photos(), name))
        for name in "inherited", "cached", "wrapped", "hidden", "later", "of_class", "static", "partial":
            self.assert_gives("image", getattr(Photos(), name))

    def test_another_class_gets_a_tensor_though_it_shares_a_name_and_a_decorator(self):
        class Photos(Dataset):
            @with_wraps
            def first(self):
                return load()

        class Viewer:
            @with_wraps
            def first(self):
                return load()

        self.assert_gives("image", Photos().first)
        self.assert_gives("tensor", Viewer().first)

    def test_a_callers_locals_are_not_kept_alive(self):
        class Viewer:
            def frees(self):
                weights = torch.ones(1)
                reference = weakref.ref(weights)
                loaded = load()
                del weights
                return type(loaded), reference()

        self.assertEqual(Viewer().frees(), (torch.Tensor, None))

        class Photos(Viewer, Dataset):
            pass

        self.assertEqual(Photos().frees(), (Image.Image, None))

    def test_a_debuggers_edit_of_a_local_is_kept(self):
        rate = 1
        shown = sys._getframe().f_locals
        shown["rate"] = rate + 1
        load()
        self.assertEqual(shown["rate"], 2)


WHY_PILLOW = {
    "cmyk.jpg": JPEG_MODE,
    "deep.png": PNG_MODE,
    "BMP.jpg": "not a JPEG file",
    "GIF.jpg": "not a JPEG file",
}


class FilesAsUsersSaveThemTest(ParityCase):
    def files(self):
        picture, exif = noise(48, 32), Image.Exif()
        exif[0x0112] = 6
        deep = Image.fromarray(np.array([[0, 200, 40000, 65535]], np.uint16))
        on_host = {
            "UPPER.JPG": encode(picture),
            "猫 é.jpg": encode(picture),
            "gray.jpg": encode(picture.convert("L")),
            "dot.jpg": encode(noise(1, 1)),
            "odd.jpg": encode(noise(33, 17)),
            "turned.jpg": encode(picture, exif=exif, icc_profile=b"profile" * 30),
            "trailing.jpg": encode(picture) + b"\xff\xd8 and more",
            "jpeg.png": encode(picture),
            "two frames.jpg": encode(picture, "MPO", save_all=True, append_images=[noise(48, 32, 1)]),
            "progressive.jpg": encode(picture, progressive=True),
            "alpha.png": encode(picture.convert("RGBA"), "PNG"),
            **{f"{kind}.jpg": encode(picture, kind) for kind in ("PNG", "WEBP")},
        }
        by_pillow = {
            "cmyk.jpg": encode(Image.new("CMYK", (16, 16), (0, 255, 255, 0))),
            "deep.png": encode(deep, "PNG"),
            **{f"{kind}.jpg": encode(picture, kind) for kind in ("BMP", "GIF")},
        }
        return on_host, by_pillow

    def test_each_gives_pillows_pixels_by_the_expected_route(self):
        for engine, files in zip(("host", "stock"), self.files()):
            for name, data in files.items():
                with self.subTest(name), torchvision_npu.profile() as profile:
                    path = self.write(name, data)
                    assert_same(folder.default_loader(path), expected_tensor(path))
                    assert_same(torchvision_npu.open_image(path), pillow(data))
                    self.assertEqual(profile.calls("decode", engine), 2)
                    assert_declined(profile, WHY_PILLOW.get(name, ()))

    def test_one_batch_holds_them_all_in_order(self):
        for files in self.files():
            for name, data in files.items():
                self.write(f"class/{name}", data)
        transform = transforms.Compose([transforms.Resize((20, 24)), transforms.ToTensor()])
        for workers in 0, 1:
            compare(
                lambda n=workers: list(
                    torch.utils.data.DataLoader(ImageFolder(self.folder, transform), 32, num_workers=n)
                ),
                ["decode", "resize", "to_tensor"],
                declines={"decode": WHY_PILLOW.values()},
            )

    @unittest.skipUnless(SHARED, "needs the conformance files")
    def test_conformance_files_give_pillows_result_or_error(self):
        paths = [path for path in (SHARED / "odd-files").rglob("*") if path.suffix in (".jpg", ".png")]
        with torchvision_npu.profile() as profile:
            for path in paths:
                with self.subTest(path.name):
                    try:
                        expected = expected_tensor(path)
                    except Exception as error:
                        self.assertRaises(type(error), torchvision_npu.open_image, path)
                    else:
                        assert_same(folder.default_loader(path), expected)
        self.assertGreater(profile.calls("decode", "host"), 10)


class BadFilesTest(ParityCase):
    def test_the_loader_raises_pillows_type_and_names_the_file(self):
        whole = DOG.read_bytes()
        bad_table = bytearray(whole)
        bad_table[whole.index(b"\xff\xc4") + 5] = 3  # three codes of one bit
        cases = {
            "empty.jpg": (b"", UnidentifiedImageError),
            "text.jpg": (b"<html>404</html>", UnidentifiedImageError),
            "cut.jpg": (whole[: len(whole) * 6 // 10], OSError),
            "header.jpg": (whole[:100], OSError),
            "table.jpg": (bytes(bad_table), OSError),
        }
        for marker, text in (0xE0, b"JFIF\0"), (0xEE, b"Adobe"), (0xE2, b"ICC_PROFILE\0"):
            segment = bytes((0xFF, marker, 0, len(text) + 2)) + text
            cases[f"short{marker}.jpg"] = whole[:2] + segment + whole[2:], UnidentifiedImageError
        for name, (data, kind) in cases.items():
            path = self.write(name, data)
            self.assertRaises(kind, expected_tensor, path)
            for loader in folder.default_loader, torchvision_npu.open_image:
                with self.subTest(name), self.assertRaisesRegex(kind, name):
                    loader(path)
        self.assertRaisesRegex(FileNotFoundError, "absent", folder.default_loader, self.folder / "absent.jpg")

    def test_truncated_files_load_when_pillow_is_told_to(self):
        path = self.write("cut.jpg", DOG.read_bytes()[:20000])
        with mock.patch.object(ImageFile, "LOAD_TRUNCATED_IMAGES", True):
            assert_same(folder.default_loader(path), expected_tensor(path))

    def test_the_pixel_limit_warns_and_then_refuses(self):
        data = encode(noise(40, 30))
        with mock.patch.object(Image, "MAX_IMAGE_PIXELS", 1000):
            self.assertWarns(Image.DecompressionBombWarning, torchvision_npu.open_image, data)
        with mock.patch.object(Image, "MAX_IMAGE_PIXELS", 500):
            self.assertRaises(Image.DecompressionBombError, torchvision_npu.open_image, data)
