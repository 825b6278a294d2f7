"""Images with alpha, and palettes, on the host engine."""

import itertools

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image, ImageOps
from support import compare, encode, noise, python
from torchvision import transforms
from torchvision.transforms import functional as v1
from torchvision.transforms import v2

from torchvision_npu.deferred.image import defer, pixels_of

SIZE = 331, 270
AS_QUICK = "Pillow is as quick on a decoded image with alpha"
both_modes = pytest.mark.parametrize("mode", ["RGBA", "LA"])


def picture(mode, size=SIZE):
    """A third is clear, and a third opaque."""
    values = np.random.default_rng(0).integers(0, 256, (*size[::-1], len(mode)))
    values[..., -1] = np.clip(values[..., -1] * 3 - 256, 0, 255)
    return Image.frombytes(mode, size, values.astype(np.uint8).tobytes())


def every_pair():
    """Each level under each alpha."""
    level, alpha = np.mgrid[:256, :256].astype(np.uint8)
    return Image.frombytes("RGBA", (256, 256), np.dstack([level, ~level, level // 2, alpha]).tobytes())


def recorded(image):
    """The same pixels, deferred under 'npu'."""
    return ImageOps.mirror(defer(image) if torchvision.get_image_backend() == "npu" else image)


@both_modes
@pytest.mark.parametrize("resample", range(6))
@pytest.mark.parametrize("size", [(200, 150), (330, 61), (401, 270), (331, 300), (131, 130)])
def test_resize(mode, resample, size):
    compare(lambda: recorded(picture(mode)).resize(size, resample), ["resize"])
    compare(lambda: picture(mode).resize(size, resample), ["resize"] * bool(resample))


@both_modes
@pytest.mark.parametrize("turn", Image.Transpose)
def test_geometry_around_a_resize(mode, turn):
    def job():
        image = recorded(picture(mode)).crop((5, 9, 250, 260)).transpose(turn)
        return [image.resize(size).transpose(turn).crop((1, 0, 3, 3)) for size in ((150, 140), (240, 3))]

    compare(job, ["crop", "resize"])


@pytest.mark.parametrize("before", ["RGB", "L", "RGBA", "LA"])
@pytest.mark.parametrize("after", ["RGB", "L", "RGBA", "LA"])
def test_convert(before, after):
    def job():
        image = recorded(picture("RGBA").convert(before)).convert(after)
        assert bool(pixels_of(image)) == (torchvision.get_image_backend() == "npu")
        return image, image.convert("RGBA"), image.convert("RGB").convert("RGBA")

    compare(job, ["hflip"])


def test_premultiplying_is_exact_for_every_level_and_alpha():
    compare(lambda: recorded(every_pair()).convert("RGBa").tobytes(), ["convert"])
    # A sharp filter leaves levels above their alpha.
    compare(lambda: every_pair().resize((700, 300), Image.Resampling.LANCZOS), ["convert"])


@pytest.mark.parametrize("transparency", [None, 3, bytes(range(200))])
def test_a_palette_is_applied(transparency):
    def job():
        image = noise(*SIZE).quantize(200)
        image.info = {} if transparency is None else {"transparency": transparency}
        image = v1.hflip(image)
        earlier = image.copy()
        return image.convert("RGBA"), image.im.getpalettemode(), earlier.im.getpalettemode()

    compare(job, ["apply_palette"])
    compare(lambda: v1.hflip(noise(*SIZE).quantize(200)).convert("RGB"), ["apply_palette"])


@pytest.mark.parametrize("color", ["white", (9, 200, 77, 130), (9, 200, 77, 1), (1, 2, 3, 0), 0])
def test_alpha_composite_over_one_colour(color):
    def job():
        plain, marked = (Image.new("RGBA", (256, 256), color) for _ in range(2))
        marked.putpixel((255, 255), (1, 1, 1, 1))
        flat = [Image.alpha_composite(each, recorded(every_pair())) for each in (plain, marked)]
        plain.paste("red", (0, 0, 9, 9))
        return flat, flat[0].convert("RGB")

    assert compare(job, ["hflip"]).calls("alpha_composite", "host") == 2


def test_a_new_image_is_stocks_own_and_takes_deferred_ones():
    def job():
        image, canvases = recorded(every_pair()), [Image.new("RGBA", SIZE, "red") for _ in range(3)]
        canvases[0].paste(image.copy(), (3, 8))
        canvases[1].paste(image.copy(), mask=image.split()[-1])
        canvases[2].alpha_composite(image.copy(), (30, 7), (1, 2))
        assert not any(map(pixels_of, canvases))
        return canvases

    compare(job, ["hflip"])


@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA", "LA"])
@pytest.mark.parametrize("color", [None, 0, 200, "#30c0f080"])
def test_borders_are_steps(mode, color):
    def job():
        image = recorded(picture("RGBA").convert(mode))
        framed = [ImageOps.expand(image, border, color) for border in (0, 3, (1, 2), (1, 0, 3, 4))]
        for size, centering in itertools.product([(200, 301), (300, 101)], [(0.5, 0.5), (0.3, 1), (-1, 7)]):
            framed.append(ImageOps.pad(image, size, color=color, centering=centering))
        assert all(map(pixels_of, framed)) == (torchvision.get_image_backend() == "npu")
        return framed

    compare(job, ["pad"])


@both_modes
@pytest.mark.parametrize("size", [(200, 150), (1, 1), (1, 9)])
def test_arrays_and_tensors(mode, size):
    def job():
        conversions = np.asarray, Image.Image.tobytes, Image.Image.histogram, Image.Image.split
        tensors = [
            convert(picture(mode).resize(size))
            for convert in (v1.to_tensor, v1.pil_to_tensor, v2.functional.to_image)
        ]
        return (
            tensors,
            [it.stride() for it in tensors],
            [it(picture(mode).resize(size)) for it in conversions],
        )

    compare(job, ["resize", "to_tensor"])


@both_modes
@pytest.mark.parametrize("api", [transforms, v2])
def test_transforms(mode, api):
    recipe = api.Compose(
        [
            api.RandomResizedCrop(160),
            api.RandomHorizontalFlip(1),
            api.Pad(3, fill=(9,) * len(mode)),
            api.Resize(140, api.InterpolationMode.LANCZOS),
            api.CenterCrop(130),
            api.PILToTensor(),
        ]
    )
    compare(lambda: recipe(recorded(picture(mode))), ["crop", "resize", "hflip", "pad"])
    declines = {} if api is v2 else {"crop": AS_QUICK}
    compare(lambda: recipe(picture(mode)), ["resize", "hflip", "pad"], declines=declines)


@pytest.mark.parametrize("padding_mode", ["edge", "reflect", "symmetric"])
def test_padding_from_the_picture(padding_mode):
    compare(lambda: v1.pad(picture("RGBA"), [1, 2, 3, 4], padding_mode=padding_mode), ["pad"])


@both_modes
@pytest.mark.parametrize("start", [lambda image: image, recorded])
def test_colours_and_warps_are_pillows(mode, start):
    calls = (
        lambda image: v1.adjust_brightness(image, 1.3),
        lambda image: v1.adjust_contrast(image, 1.3),
        lambda image: v1.rotate(image, 9, v1.InterpolationMode.BILINEAR),
        lambda image: image.point(lambda level: level // 2),
    )
    # Once a colour step is declined, stock code calls `Image.blend`, which declines too.
    declines = {"the image has alpha", "a blend of two pictures"} if start is recorded else AS_QUICK
    compare(lambda: [call(start(picture(mode))) for call in calls], declines=declines)


def test_a_small_ordinary_image_is_left_alone():
    assert not compare(lambda: picture("RGBA", (60, 50)).resize((30, 30)).convert("RGB")).rows


def test_alpha_on_the_way_from_a_jpeg_to_a_batch(tmp_path):
    (path := tmp_path / "a.jpg").write_bytes(encode(noise(*SIZE)))

    def job():
        def sample(index):
            image = ImageOps.pad(Image.open(path).convert("RGBA"), (280, 280), color=(0, 0, 0, 99))
            return v1.to_tensor(
                Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
            )

        dataset = type("Samples", (), {"__len__": lambda self: 2, "__getitem__": lambda self, i: sample(i)})
        return list(torch.utils.data.DataLoader(dataset(), 2))

    compare(job, ["decode", "resize", "pad", "alpha_composite"])


@pytest.mark.parametrize("mode", ["RGBA", "RGB"])
def test_a_huge_resize_needs_no_more_memory_than_stock(mode):
    script = """
        import resource, sys, torchvision, torchvision_npu
        from PIL import Image

        image = Image.new(sys.argv[2], (7000, 6000), "red")
        torchvision_npu.set_image_backend(sys.argv[1])
        image.resize((1400, 1200)).convert("RGB").tobytes()
        torchvision.transforms.Resize(500)(image).tobytes()
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    """
    ours, stock = (int(python(script, backend, mode).stdout) for backend in ("npu", "PIL"))
    assert ours < 1.1 * stock
