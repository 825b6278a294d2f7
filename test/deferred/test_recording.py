"""The calls that timm's and DINO's augmentations make run on the host engine, and nothing is declined."""

import copy
import io
import operator
import pickle
from unittest import mock

import numpy as np
import pytest
import torch
import torchvision
from deferred.observing import is_deferred, unpatched
from PIL import Image, ImageEnhance, ImageFilter, ImageOps
from sources.files import deferred_files
from support import DOG, assert_same, compare, pillow, python

import torchvision_npu

DATA = deferred_files()["4:2:0"]
RECORDED = {
    **{turn.name: f"image.transpose(Image.Transpose.{turn.name})" for turn in Image.Transpose},
    **{f"rotate {angle}": f"image.rotate({angle}, expand=True)" for angle in (90, 180, 270, 17.5)},
    "rotate with a fill": "image.rotate(-9, resample=Image.Resampling.BICUBIC, fillcolor=(124, 116, 104))",
    "shear": "image.transform(image.size, Image.Transform.AFFINE, (1, 0.3, 0, 0, 1, 0), resample=2)",
    "resize with a box": "image.resize((20, 24), Image.Resampling.BICUBIC, box=(3, 2.5, 40, 30))",
    "point with a table": "image.point(list(range(255, -1, -1)) * 3)",
    "point with a function": "image.point(lambda level: level * 1.2)",
    "solarize": "solarize(image, 90)",
    "posterize": "posterize(image, 3)",
    "invert": "invert(image)",
    "autocontrast": "autocontrast(image)",
    "autocontrast with a cutoff": "autocontrast(image, cutoff=5)",
    "equalize": "equalize(image)",
    "mirror": "mirror(image)",
    "fit": "fit(image, (20, 30))",
    "pad": "ImageOps.pad(image, (60, 30), color='red')",
    "expand": "ImageOps.expand(image, (1, 2, 3, 4), fill=(1, 2, 3))",
    "grayscale": "grayscale(image)",
    **{name: f"{name}(image).enhance(1.4)" for name in ("Brightness", "Color", "Contrast", "Sharpness")},
    "GaussianBlur": "image.filter(GaussianBlur(1.3))",
}
NAMES = {**vars(ImageOps), **vars(ImageEnhance), **globals(), "GaussianBlur": ImageFilter.GaussianBlur}


def opened():
    return Image.open(io.BytesIO(DATA))


@pytest.mark.parametrize("name", RECORDED)
@pytest.mark.parametrize("start", ["image", "image.convert('RGB')", "image.crop((1, 2, 44, 35))"])
def test_a_call_is_recorded(name, start):
    def job():
        image = eval(RECORDED[name], NAMES, {"image": eval(start, {"image": opened()})})
        assert is_deferred(image) == (torchvision.get_image_backend() == "npu")
        return image

    assert compare(job, ["decode"]).calls("decode") == 1


def test_names_imported_before_the_package_record_too():
    script = f"""
        import warnings
        from PIL import Image, ImageOps
        from PIL.Image import open
        from PIL.ImageEnhance import *
        from PIL.ImageFilter import GaussianBlur
        from PIL.ImageOps import *

        def results():
            return [eval(call, globals(), dict(image=open({str(DOG)!r}))) for call in {[*RECORDED.values()]}]

        expected = [image.tobytes() for image in results()]
        import torchvision_npu
        from torchvision_npu.deferred.image import pixels_of

        torchvision_npu.set_image_backend("npu")
        warnings.simplefilter("error")
        with torchvision_npu.profile() as profile:
            images = results()
            assert all(map(pixels_of, images))
            assert [image.tobytes() for image in images] == expected
        assert not profile.calls(engine="stock"), profile
    """
    python(script)


@pytest.mark.parametrize("to_array", [np.array, np.asarray])
def test_an_array_is_made_straight_from_the_record(to_array):
    def job():
        image = opened().resize((20, 20))
        array = to_array(image)
        assert is_deferred(image) == (torchvision.get_image_backend() == "npu")
        if array.flags.writeable:
            array[0] = 0
        return array, array.flags.writeable, array.strides, image

    compare(job, ["decode", "resize"])


def test_a_release_may_hand_the_pixels_to_its_c_code_in_another_way():
    def transpose(self, method):
        self.load()
        return self._new(type(Image.core.new("L", (1, 1))).transpose(self.im, method))

    torchvision_npu.unpatch()
    with mock.patch.object(Image.Image, "transpose", transpose):
        try:
            compare(
                lambda: ImageOps.mirror(opened()), ["decode"], declines={"transpose": "unusual arguments"}
            )
        finally:
            torchvision_npu.unpatch()


def _loaded():
    image = opened()
    image.load()
    return image


@pytest.mark.parametrize("make", [opened, _loaded, lambda: ImageOps.invert(opened())])
def test_copies_and_pickles_are_stocks(make):
    def job():
        image = make()
        copies = [image.copy(), copy.copy(image), copy.deepcopy(image), pickle.loads(pickle.dumps(image))]
        for number, duplicate in enumerate(copies):
            duplicate.putpixel((number, 0), (1, 2, 3))
        return pickle.dumps(image), image, copies

    compare(job, ["decode"])


def _survivors():
    images = [_loaded(), opened().rotate(9), ImageOps.grayscale(opened()), ImageOps.expand(opened(), 2)]
    return images, ImageEnhance.Contrast(opened()), opened(), images[1].load()


def _use(images, enhancer, unread, access):
    access[0, 0] = 1, 2, 3
    canvas = Image.new("RGB", (60, 60))
    canvas.paste(images[3])
    return [canvas, enhancer.enhance(0.5), unread.rotate(3), *(Image.blend(im, im, 0.5) for im in images)]


def test_images_outlive_unpatch(npu):
    survivors = _survivors()
    assert all(map(is_deferred, survivors[0]))
    with unpatched():
        assert_same(_use(*survivors), _use(*_survivors()))


def _unpatching(image):
    torchvision_npu.unpatch()
    return image.rotate(5)


@pytest.mark.parametrize(
    ("start_method", "unpatches_in"), [("fork", "parent"), ("fork", "worker"), ("spawn", "parent")]
)
def test_images_outlive_unpatch_in_workers(npu, start_method, unpatches_in):
    images = [_loaded(), opened().resize((20, 20))]
    assert all(map(is_deferred, images))
    if unpatches_in == "parent":
        torchvision_npu.unpatch()
    rotate = _unpatching if unpatches_in == "worker" else operator.methodcaller("rotate", 5)
    loader = torch.utils.data.DataLoader(
        images, batch_size=None, collate_fn=rotate, num_workers=1, multiprocessing_context=start_method
    )
    results = list(loader)
    with unpatched():
        assert_same(results, [pillow(DATA).rotate(5), pillow(DATA).resize((20, 20)).rotate(5)])
