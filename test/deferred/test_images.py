"""Transforms return what stock's do, to the type and the identity, and files fail where stock's do."""

import struct
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, JpegImagePlugin
from support import DOG, OWN_CLASS, assert_same, compare, encode, load, noise, pillow, stock
from torchvision import transforms as T
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from torchvision_npu.deferred.image import pixels_of
from torchvision_npu.engines import host
from torchvision_npu.engines.host import run
from torchvision_npu.records import Declined, steps

SOURCES = {
    "made": lambda: noise(300, 200),
    "opened": lambda: Image.open(DOG),
    "loaded": lambda: load(DOG.read_bytes()),
}


def idle_transforms(t, image):
    """Stock returns the input itself from some of these, and a copy from others."""
    size = image.size[::-1]
    return [
        *(t.Resize(size), t.Resize(min(size)), t.CenterCrop(size), t.Pad(0), t.RandomHorizontalFlip(0)),
        *(
            t.RandomRotation(0),
            t.ColorJitter(),
            t.RandomResizedCrop(size, (1, 1)),
            t.RandomAdjustSharpness(1, 1),
        ),
    ]


@pytest.mark.parametrize("t", [T, v2])
@pytest.mark.parametrize("source", SOURCES)
def test_a_transform_that_changes_nothing_keeps_stocks_type_format_and_identity(t, source):
    def job():
        facts = []
        for index in range(len(idle_transforms(t, noise(2, 2)))):
            image = SOURCES[source]()
            out = idle_transforms(t, image)[index](image)
            facts.append((out is image, out.format, out))
        return facts

    compare(job, ["adjust_sharpness"])


@pytest.mark.parametrize("t", [T, v2])
def test_a_subclass_sees_the_calls_that_stock_makes(t):
    calls = []

    def noting(name):
        return lambda self, *args, **kwargs: (
            calls.append(name),
            getattr(Image.Image, name)(self, *args, **kwargs),
        )[1]

    names = "crop", "resize", "transpose", "convert", "rotate", "tobytes"
    cls = type("Noting", (JpegImagePlugin.JpegImageFile,), {name: noting(name) for name in names})

    def job():
        calls.clear()
        transforms = (
            t.CenterCrop(9),
            t.Resize(9),
            t.RandomVerticalFlip(1),
            t.Grayscale(3),
            t.RandomRotation(9),
        )
        return [transform(cls(DOG)) for transform in (*transforms, t.PILToTensor())], list(calls)

    compare(job, declines=OWN_CLASS)


def test_threads_may_read_crop_and_draw_on_one_image(npu):
    data, start = encode(noise(200, 200)), threading.Barrier(4)

    def work(image, number):
        start.wait()
        if number % 2:
            ImageDraw.Draw(image).point((number, 0), "red")
        return np.array(image.crop((8, 8, 16, 16)))

    def results(images):
        with ThreadPoolExecutor(4) as pool:
            return [(list(pool.map(work, [image] * 4, range(4))), image) for image in images]

    with stock():
        expected = results([pillow(data) for _ in range(40)])
    images = [load(data) for _ in range(40)]
    assert all(map(pixels_of, images))  # a crop's route then depends on which thread comes first

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        assert_same(results(images), expected)
    finally:
        sys.setswitchinterval(interval)


def test_another_thread_may_decode_the_whole_file_while_a_crop_is_being_compiled(npu, monkeypatch):
    data, box = encode(noise(200, 200)), (8, 8, 40, 40)
    image, read, others = load(data), run._Group, []
    crops = [image.crop(box), image.crop((0, 0, 99, 99))]

    def after_another_thread(*args):
        monkeypatch.undo()
        with ThreadPoolExecutor(1) as pool:
            others.append(pool.submit(np.array, crops[1]).result())
        return read(*args)

    monkeypatch.setattr(run, "_Group", after_another_thread)
    whole = np.array(pillow(data))
    assert np.array_equal(crops[0], whole[8:40, 8:40]) and np.array_equal(others[0], whole[:99, :99])
    assert np.array_equal(image, whole)


def test_an_image_inside_a_compiled_function():
    def job():
        torch.compiler.reset()
        image = load(DOG.read_bytes())
        return torch.compile(lambda: T.ToTensor()(image.resize((9, 9))) + 1, backend="eager")()

    compare(job, ["decode"])


def exif(tag, kind, count, value):
    unit = struct.pack("<HHII", 0x0128, 3, 1, 2)
    return b"Exif\0\0II*\0" + struct.pack("<IHHHII", 8, 2, tag, kind, count, value) + unit + bytes(4)


ODD_EXIF = {
    "resolution as a byte": exif(0x011A, 1, 1, 72),
    "resolution as text": exif(0x011A, 2, 2, 0x37),
    "past the end": exif(0x010F, 2, 64, 9000),
    "two orientations": exif(0x0112, 3, 2, 0x00060006),
    "cut short": exif(0x0112, 3, 1, 6)[:20],
    "no header": b"Exif\0\0junk",
}


@pytest.mark.parametrize("kind", ODD_EXIF)
def test_odd_exif_raises_and_warns_in_the_loader_each_time_and_never_later(kind, tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a" / "odd.jpg").write_bytes(encode(noise(20, 20), exif=ODD_EXIF[kind]))

    def outcome():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                image = ImageFolder(tmp_path)[0][0]
            except Exception as error:
                return type(error)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            return [str(warning.message) for warning in caught], image.tobytes(), image.info.get("exif")

    compare(lambda: [outcome(), outcome()])


def test_the_host_engine_declines_a_step_that_it_has_no_row_for():
    @dataclass(frozen=True)
    class Unknown(steps.Step):
        operation = "unknown"

    with pytest.raises(Declined, match="no kernel"):
        host.engine.require_runnable(Unknown(), (8, 8))
