"""`thumbnail`, `draft`, `reduce` and the helpers of `ImageOps`, on the host engine."""

import io
import itertools
import random
import shutil
import subprocess

import pytest
import torch
import torchvision
from PIL import Image, ImageOps, features
from sources.files import turned
from support import compare, encode, noise
from torchvision.transforms import InterpolationMode
from torchvision.transforms import functional as v1
from torchvision.transforms.v2 import functional as v2

from torchvision_npu.deferred.image import defer, pixels_of
from torchvision_npu.engines.host import selfcheck
from torchvision_npu.patches import arguments

LANCZOS = Image.Resampling.LANCZOS
FILES = {
    **{name: encode(noise(333, 251), subsampling=name) for name in ("4:4:4", "4:2:2", "4:2:0")},
    "4:4:0": selfcheck.as_440(encode(noise(320, 256), subsampling=1)),
    "gray": encode(noise(333, 251).convert("L")),
    "restarts": encode(noise(333, 251), restart_marker_blocks=5),
    "tiny": encode(noise(17, 9)),
}


def opened(name="4:2:0"):
    return Image.open(io.BytesIO(FILES[name]))


def ordinary(mode):
    image = noise(401, 333)
    if "A" in mode:
        image.putalpha(image.getchannel("G"))
    return Image.frombytes(mode, image.size, image.convert(mode).tobytes())


def deferred(image):
    return defer(image) if torchvision.get_image_backend() == "npu" else image


def assert_deferred(image):
    assert bool(pixels_of(image)) == (torchvision.get_image_backend() == "npu")
    return image


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("scale", [1, 2, 4, 8])
@pytest.mark.parametrize("mode", [None, "L"])
def test_draft(name, scale, mode):
    def drafted():
        image = opened(name)
        image.draft(mode, (image.width // scale, image.height // scale))
        return image

    def job():
        parts = []
        for _ in range(25):
            image = drafted()
            (left, right), (top, bottom) = (sorted(random.sample(range(side + 1), 2)) for side in image.size)
            parts.append(assert_deferred(image.crop((left, top, right, bottom))).tobytes())
        return parts, drafted().convert("RGB"), drafted().getpixel((0, 0)), drafted().tobytes()

    compare(job, ["decode"])


def samplings():
    """All that cjpeg writes: an MCU has at most 10 blocks, and each factor divides the largest."""
    for components in itertools.product(itertools.product((1, 2, 3, 4), repeat=2), repeat=3):
        divide = all(max(axis) % factor == 0 for axis in zip(*components) for factor in axis)
        if divide and sum(across * down for across, down in components) <= 10:
            yield ",".join(f"{across}x{down}" for across, down in components)


@pytest.mark.skipif(not shutil.which("cjpeg"), reason="needs libjpeg-turbo's cjpeg")
@pytest.mark.parametrize("kind", ["-baseline", "-progressive"])
def test_crops_of_drafts_of_every_sampling(kind):
    picture = encode(noise(203, 75), "PPM")
    commands = [["cjpeg", kind, "-quality", "30", "-sample", sampling] for sampling in samplings()]
    files = [subprocess.run(it, input=picture, capture_output=True, check=True).stdout for it in commands]

    def job():
        parts = []
        for data, scale, mode in itertools.product(files, (1, 2, 4, 8), ("RGB", "L")):
            image = Image.open(io.BytesIO(data))
            image.draft(mode, (image.width // scale, image.height // scale))
            (left, right), (top, bottom) = (sorted(random.sample(range(side + 1), 2)) for side in image.size)
            parts.append(assert_deferred(image.crop((left, top, right, bottom))).tobytes())
        return parts

    compare(job, ["decode"])


def test_a_draft_to_another_colour_space_is_pillows():
    def job():
        image = opened()
        image.draft("YCbCr", (100, 100))
        return image.copy()

    compare(job, declines={"decode": "a JPEG that is drafted to YCbCr"})


def test_a_draft_uses_no_device_and_no_entry_of_the_full_picture(npu, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHVISION_NPU_CACHE", str(tmp_path))

    def job():
        results = [opened().tobytes(), opened().tobytes()]
        for request in ("L", None), (None, (100, 100)):
            image = opened()
            image.draft(*request)
            image.load()
            assert not (pixels_of(image) and pixels_of(image).record().source.jpeg)
            results.append(image.tobytes())
        return results, opened().tobytes()

    compare(job, ["decode"])


@pytest.mark.parametrize("name", ["4:2:0", "gray"])
@pytest.mark.parametrize("side", [200, 70, 30, 9, 3])
@pytest.mark.parametrize("gap", [None, 1.0, 2.0])
def test_thumbnail_of_a_file(name, side, gap):
    def job():
        image = opened(name)
        image.thumbnail((side, side), LANCZOS, gap)
        return assert_deferred(image), image.readonly

    compare(job, ["decode", "resize"])


@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA", "LA"])
@pytest.mark.parametrize("side", [300, 100])
def test_thumbnail_of_an_ordinary_image(mode, side):
    def job():
        image = ordinary(mode)
        image.thumbnail((side, side), LANCZOS)
        return image

    compare(job, ["resize"])


@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA", "LA"])
@pytest.mark.parametrize("box", [None, (3, 5, 390, 331), (7, 7, 9, 8)])
def test_reduce(mode, box):
    factors = [(x, y) for x in (1, 2, 3, 4, 5, 7, 16) for y in (1, 2, 3, 4, 5, 11, 16)]
    compare(
        lambda: [deferred(ordinary(mode)).reduce(factor, box).tobytes() for factor in factors], ["reduce"]
    )


def test_a_very_large_factor_is_pillows():
    compare(lambda: opened().reduce(17), declines={"reduce": "a very large factor"})


@pytest.mark.parametrize("box", [None, (10.5, 3, 300, 240.25)])
def test_reducing_gap(box):
    compare(lambda: assert_deferred(opened().resize((40, 50), LANCZOS, box, 1.5)), ["reduce", "resize"])


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_transpose(orientation):
    data = turned(noise(90, 70), orientation)
    compare(lambda: assert_deferred(ImageOps.exif_transpose(Image.open(io.BytesIO(data)))), ["decode"])


@pytest.mark.parametrize("helper", ["fit", "pad", "contain"])
@pytest.mark.parametrize("mode", ["file", "RGB", "L", "RGBA", "LA"])
def test_helpers(helper, mode):
    def job():
        image = opened() if mode == "file" else ordinary(mode)
        return assert_deferred(getattr(ImageOps, helper)(image, (150, 160), LANCZOS))

    compare(job, ["resize"])


@pytest.mark.parametrize("api", [v1, v2])
def test_lanczos_on_images(api):
    compare(lambda: api.resize(opened(), [99], InterpolationMode.LANCZOS), ["decode", "resize"])


@pytest.mark.skipif(not arguments._V2_HAS_LANCZOS, reason="this torchvision refuses it")
@pytest.mark.parametrize("size", [[99, 140], [400, 37], [333, 700]])
@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, lambda tensor: tensor])
def test_lanczos_on_tensors(size, layout):
    tensor = layout(v1.pil_to_tensor(noise(401, 333)))
    compare(lambda: v2.resize(tensor, size, InterpolationMode.LANCZOS), ["resize"])


@pytest.mark.skipif(not features.check("jpg_2000"), reason="this Pillow has no JPEG 2000")
def test_jpeg_2000_whose_reduce_is_a_setting():
    file = io.BytesIO()
    noise(640, 480).save(file, "JPEG2000")

    def job(side, gap):
        image = Image.open(io.BytesIO(file.getvalue()))
        image.reduce = 1
        image.load()
        image.thumbnail((side, side), reducing_gap=gap)
        return image

    assert not compare(lambda: job(40, 2.0), []).calls("resize", "host")  # too small, once reduced
    compare(lambda: job(140, 1.0), ["resize"])
