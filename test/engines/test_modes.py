"""Gray images, palette masks and images made from arrays: stock's pixels, palettes, strides and errors."""

import io
import pickle
import random

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps
from support import compare, encode, noise, stock
from torch.utils.data import DataLoader
from torchvision import transforms, tv_tensors
from torchvision.transforms import InterpolationMode, v2
from torchvision.transforms import functional as F1
from torchvision.transforms.v2 import functional as F2

import torchvision_npu
from torchvision_npu.deferred.image import pixels_of

pytestmark = pytest.mark.usefixtures("npu")
MODES = InterpolationMode.NEAREST, InterpolationMode.BILINEAR, InterpolationMode.BICUBIC


def mask_file(size, **options):
    mask = noise(*size).getchannel(0).point(lambda level: level % 21)
    mask.putpalette(random.Random(0).randbytes(3 * 21))
    return encode(mask, "PNG", **options)


FILES = {
    "gray JPEG": lambda size: encode(noise(*size).convert("L")),
    "colour JPEG": lambda size: encode(noise(*size)),
    "gray PNG": lambda size: encode(noise(*size).convert("L"), "PNG"),
    "transparent gray PNG": lambda size: encode(noise(*size).convert("L"), "PNG", transparency=7),
    "mask": mask_file,
    "transparent mask": lambda size: mask_file(size, transparency=bytes((0, 128, 255))),
}


# Each looks its function up when called: one that was fetched under the patches stays patched.
ENDINGS = (
    lambda x: F1.to_tensor(x),
    lambda x: F1.pil_to_tensor(x),
    lambda x: F2.to_image(x),
    lambda x: tv_tensors.Mask(x),
)


def opened(data):
    return Image.open(io.BytesIO(data))


def described(result):
    if isinstance(result, torch.Tensor):
        return type(result), result.dtype, result.stride(), result.contiguous().numpy().tobytes()
    palette = result.palette and (result.palette.mode, bytes(result.palette.palette))
    array, colors = np.array(result), result.convert("RGBA").tobytes()
    return result.mode, result.size, result.info, palette, array.tobytes(), result.getpalette(), colors


def with_palette(image):
    image = image.copy()
    image.putpalette(bytes(range(255, -1, -1)) * 3)
    return image


def drawn_on(image):
    image = image.copy()
    ImageDraw.Draw(image).line((0, 0, 30, 20), 5)
    return image


def random_calls(rng):
    F, mode, factor = rng.choice((F1, F2)), rng.choice(MODES), rng.uniform(0, 2)
    size, turn = [rng.randint(130, 170), rng.randint(130, 170)], rng.randrange(7)
    fill, filter = rng.choice((0, 255, 9, None, [9], [1, 2, 3], 300)), rng.randrange(6)
    padding = rng.choice(("constant", "constant", "edge", "reflect", "symmetric"))
    return [
        lambda x: F.resize(x, size, mode),
        lambda x: F.resized_crop(x, 1, 2, x.height - 2, x.width - 3, size, mode),
        lambda x: F.crop(x, 1, 2, x.height - 2, x.width - 3),
        lambda x: F.center_crop(x, size),
        lambda x: F.hflip(x),
        lambda x: F.vflip(x),
        lambda x: F.pad(x, [1, 2, 3, 4], fill, padding),
        lambda x: F.rotate(x, 90 * factor, MODES[turn % 2], turn > 4, fill=fill),
        lambda x: F.affine(x, 0, [3, -2], 1.1, [9 * factor, 0], mode, fill),
        lambda x: F.adjust_brightness(x, factor),
        lambda x: F.adjust_contrast(x, factor),
        lambda x: F.adjust_saturation(x, factor),
        lambda x: F.adjust_sharpness(x, factor),
        lambda x: F.adjust_hue(x, factor / 5),
        lambda x: F.posterize(x, turn + 1),
        lambda x: F.solarize(x, 99),
        lambda x: (F.invert, F.equalize, F.autocontrast)[turn % 3](x),
        lambda x: F.rgb_to_grayscale(x, 1 + 2 * (turn % 2)),
        lambda x: x.convert("L"),
        lambda x: x.convert("RGB"),
        lambda x: x.transpose(turn),
        lambda x: x.resize(size, filter, box_of(x, turn)),
        lambda x: x.rotate(40 * factor, turn % 2 * 2, fillcolor=(5, "red", (4,), None)[filter % 4]),
        lambda x: x.filter(ImageFilter.GaussianBlur(factor)),
        lambda x: x.point(lambda level: level // 2),
        lambda x: ImageOps.expand(x, 2, 7),
        lambda x: ImageEnhance.Color(x).enhance(factor),
        lambda x: pickle.loads(pickle.dumps(x)),
        with_palette,
        drawn_on,
    ]


def box_of(image, turn):
    return (1.5, 2, image.width - 1, image.height - 0.5) if turn > 4 else None


def outcome(data, calls):
    image = opened(data)
    try:
        for call in calls:
            image = call(image)
        return described(image)
    except (ValueError, TypeError, OSError, NotImplementedError, SystemError) as error:
        return type(error), str(error)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", FILES)
def test_random_calls(kind):
    rng, data = random.Random(kind), FILES[kind]((163, 141))
    cases = [[rng.choice(random_calls(rng)) for _ in range(rng.randint(1, 4))] for _ in range(150)]
    for calls in cases[::2]:
        calls.append(rng.choice(ENDINGS))
    with stock():
        expected = [outcome(data, calls) for calls in cases]
    with torchvision_npu.profile() as profile:
        for calls, wanted in zip(cases, expected):
            actual = outcome(data, calls)
            is_same = actual == wanted
            assert is_same, (
                [call.__code__.co_firstlineno for call in calls],
                str(actual)[:300],
                str(wanted)[:300],
            )
    assert all(profile.calls(operation, "host") for operation in ("resize", "crop", "hflip", "warp")), profile


def test_a_gray_jpeg_is_decoded_once_and_never_leaves_the_core():
    data, t = FILES["gray JPEG"]((200, 150)), transforms
    steps = [
        t.RandomResizedCrop(64),
        t.RandomHorizontalFlip(1),
        t.RandomRotation(20),
        t.ColorJitter(0.4, 0.4),
    ]
    recipe = t.Compose([*steps, t.Pad(2, 9), t.ToTensor(), t.Normalize([0.4], [0.2])])
    operations = (
        "resize",
        "hflip",
        "warp",
        "adjust_brightness",
        "adjust_contrast",
        "pad",
        "to_tensor",
        "normalize",
    )
    assert compare(lambda: recipe(opened(data).convert("L")), operations).calls("decode") == 1


@pytest.mark.host_blur
def test_gaussian_blur_on_gray():
    data = FILES["gray JPEG"]((50, 40))
    compare(lambda: F1.gaussian_blur(opened(data).convert("L"), [5, 7], [1.1, 2]), ["gaussian_blur"])


@pytest.mark.parametrize("wrap", [lambda mask: mask, tv_tensors.Mask], ids=["PIL", "Mask"])
def test_joint_transforms_keep_the_image_deferred_and_the_mask_ordinary(wrap):
    files, seen = (FILES["colour JPEG"]((200, 150)), mask_file((200, 150))), []
    geometry = v2.Compose(
        [v2.RandomResize(160, 220, antialias=True), v2.RandomCrop(140), v2.RandomHorizontalFlip(1)]
    )
    conversion = v2.ToImage()

    class Pairs(list):
        def __getitem__(self, index):
            boxes = tv_tensors.BoundingBoxes([[5, 5, 90, 70]], format="XYXY", canvas_size=(150, 200))
            image, mask, boxes = geometry(opened(files[0]).convert("RGB"), wrap(opened(files[1])), boxes)
            is_deferred, (image, mask) = pixels_of(image) is not None, conversion(image, mask)
            seen.append((is_deferred, type(mask).__module__.partition(".")[0]))
            return image, mask, boxes

    profile = compare(lambda: list(DataLoader(Pairs(range(4)), 4)))
    assert seen[4:] == [(True, "torchvision")] * 4
    assert (profile.calls("decode", "host"), profile.calls("decode", "stock")) == (8, 0)
    assert profile.calls("resize", "host") == 8


def test_small_ordinary_gray_images_are_left_alone():
    with torchvision_npu.profile() as profile:
        image = F1.hflip(F1.resize(noise(28, 28).convert("L"), [32, 32]))
    assert not pixels_of(image) and {row.reason for row in profile.rows} == {
        "the image is small, and not RGB"
    }


ARRAYS = {
    "dense": lambda array: array,
    "planes": lambda array: np.moveaxis(np.moveaxis(array, 2, 0).copy(), 0, 2),
    "BGR": lambda array: array[..., ::-1],
    "cropped and flipped": lambda array: array[:3:-1, 5:],
    "broadcast": lambda array: np.broadcast_to(array[..., :1], array.shape),
    "gray": lambda array: array[..., 0],
}


@pytest.mark.parametrize("view", ARRAYS.values(), ids=ARRAYS)
def test_fromarray_then_resize(view):
    def job():
        array = np.array(noise(170, 150))
        image = Image.fromarray(view(array))
        resized = image.resize((90, 70), resample=Image.BICUBIC, reducing_gap=None)
        array[:] = 0
        return image, image.readonly, resized

    compare(job, ["resize"])


def test_a_record_does_not_see_later_writes_to_its_source():
    def job():
        array, mask = np.array(noise(170, 150).getchannel(0)), opened(mask_file((170, 150)))
        results = [F1.hflip(image) for image in (Image.fromarray(array), mask)]
        array[:] = 0
        mask.paste(3, (0, 0, 99, 99))
        mask.putpalette(bytes(768))
        return [described(result) for result in results]

    compare(job, ["hflip"])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_fromarray_leaves_other_arrays_to_pillow():
    array = np.array(noise(170, 150))
    assert pixels_of(Image.fromarray(array)) and not pixels_of(Image.fromarray(array[:32, :32]))
    assert not pixels_of(Image.fromarray(array, "RGB"))
    with pytest.raises(TypeError, match="Cannot handle this data type"):
        Image.fromarray(array.astype(np.float32))
