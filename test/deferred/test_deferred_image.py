"""A deferred image is a PIL image to all user code."""

import copy
import io
import pickle
import tracemalloc

import numpy as np
import pytest
from PIL import Image, ImageChops, ImageDraw, ImageEnhance, ImageFilter, ImageOps, ImageStat
from support import DOG, SMALL_NOT_RGB, assert_same, compare, encode, load, noise, pillow
from torchvision.transforms import functional as F

import torchvision_npu

DATA = encode(noise(40, 30), dpi=(72, 72), comment=b"hello")


def in_place(change):
    def use(image):
        change(image)
        return image, F.hflip(image), F.to_tensor(image)

    return use


def saved(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def pasted_onto(image):
    canvas = Image.new("RGB", (50, 50))
    canvas.paste(image, (2, 3))
    return canvas


USES = {
    "metadata": lambda image: (
        image.size,
        image.mode,
        image.info,
        image.format,
        image.getbands(),
        image.palette,
    ),
    "type": lambda image: (isinstance(image, Image.Image), type(image) == Image.Image),  # noqa: E721
    "filter": lambda image: image.filter(ImageFilter.GaussianBlur(2)),
    "convert": lambda image: (image.convert("RGB"), image.convert("L"), image.convert(mode="P", colors=8)),
    "array": lambda image: (np.asarray(image), np.array(image, np.float32)),
    "pixels": lambda image: (image.getpixel((1, 2)), image.load()[3, 4], image.histogram(), image.split()),
    "core": lambda image: image.im.size,
    "copy": lambda image: (image.copy(), copy.copy(image), copy.deepcopy(image)),
    "pickle": lambda image: pickle.dumps(image),
    "ops": lambda image: (
        ImageOps.solarize(image),
        ImageOps.exif_transpose(image),
        ImageOps.fit(image, (9, 9)),
    ),
    "enhance": lambda image: ImageEnhance.Contrast(image).enhance(1.4),
    "second operand": lambda image: ImageChops.difference(noise(*image.size), image),
    "statistics": lambda image: ImageStat.Stat(image).mean,
    "equality": lambda image: (image == image.copy(), pillow(DATA).crop((2, 1, 33, 25)) == image, image != 3),
    "save": saved,
    "paste onto": pasted_onto,
    "draw": in_place(lambda image: ImageDraw.Draw(image).line((0, 0, 20, 20), "red")),
    "paste": in_place(lambda image: image.paste((1, 2, 3), (0, 0, 9, 9))),
    "putpixel": in_place(lambda image: image.putpixel((0, 0), (9, 9, 9))),
    "putalpha": in_place(lambda image: image.putalpha(9)),
    "thumbnail": in_place(lambda image: image.thumbnail((10, 10))),
    "thumbnail in one step": in_place(lambda image: image.thumbnail((10, 10), reducing_gap=None)),
    "info": in_place(lambda image: image.info.update(label=3)),
}


@pytest.mark.parametrize("use", USES)
def test_behaves_as_pillows_own(use):
    declines = SMALL_NOT_RGB if use == "putalpha" else ()
    profile = compare(lambda: USES[use](load(DATA).crop((2, 1, 33, 25))), declines=declines)
    assert bool(profile.calls("decode", "host")) == (use not in ("metadata", "type"))


def test_crops_and_copies_never_alias(npu):
    image = torchvision_npu.open_image(DATA)
    first, second, duplicate = image.crop((0, 0, 20, 20)), image.crop((0, 0, 20, 20)), image.copy()
    first.paste("red", (0, 0, 20, 20))
    image.paste("blue", (0, 0, 20, 20))
    first.info["mine"] = True
    F.pil_to_tensor(second).zero_()
    assert_same(second, pillow(DATA).crop((0, 0, 20, 20)))
    assert_same(duplicate, pillow(DATA))


def test_a_users_image_may_change_after_a_transform(npu):
    image = noise(20, 20)
    flipped = F.hflip(image)
    image.paste("red", (0, 0, 20, 20))
    assert_same(flipped, noise(20, 20).transpose(Image.Transpose.FLIP_LEFT_RIGHT))


def test_attributes_that_users_add_survive(npu):
    image = torchvision_npu.open_image(DATA)
    image.label = 5
    image.load()
    assert image.label == 5


def test_crops_taken_one_after_another_come_to_share_one_decode(npu):
    def two_views():
        image = torchvision_npu.open_image(DOG)
        return [F.to_tensor(F.crop(image, top, 0, 50, 50)) for top in (0, 200)]

    two_views()
    with torchvision_npu.profile() as profile:
        two_views()
    assert profile.calls("decode") == 1


def test_a_thumbnail_does_not_keep_the_users_image_alive(npu):
    image = noise(600, 600)
    tracemalloc.start()  # it sees the snapshot, which is a bytes object
    thumbnails = [F.resize(image, 20), F.crop(F.hflip(image), 0, 0, 20, 20)]
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 600 * 600 and [thumbnail.size for thumbnail in thumbnails] == [(20, 20)] * 2
