"""The commonest calls skip most of torchvision's and Pillow's Python, and the batch skips ours."""

import io
import random
import warnings
from functools import partial, wraps
from unittest import mock

import pytest
import torch
import torchvision
from PIL import Image
from support import compare, encode, noise
from torch.utils.data import DataLoader
from torchvision import transforms as T
from torchvision.transforms import InterpolationMode, v2
from torchvision.transforms import functional as F

import torchvision_npu
from torchvision_npu.engines.host import batching
from torchvision_npu.patches import shortcuts

FILE = encode(noise(90, 70), comment=b"kept")


def opened(data=FILE):
    return Image.open(io.BytesIO(data)).convert("RGB")


def outcome(job):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = job()
        except Exception as error:
            result = type(error).__name__
    return result, [each.category.__name__ for each in caught]


@pytest.fixture
def taken(monkeypatch):
    calls, derived = [], shortcuts.derived
    monkeypatch.setattr(shortcuts, "derived", lambda *args: calls.append(1) or derived(*args))
    return calls


@pytest.mark.parametrize("api", [T, v2])
def test_the_default_crop_and_flip_take_it(api, taken):
    transform = api.Compose([api.RandomResizedCrop(20, antialias=True), api.RandomHorizontalFlip(1)])
    compare(lambda: transform(opened()), ["decode", "crop", "resize", "hflip"])
    assert len(taken) == 2


@pytest.mark.parametrize("api", [F, v2.functional])
def test_a_resized_crop_with_any_arguments(api, taken):
    rng, calls = random.Random(0), []
    for _ in range(300):
        box = [rng.choice([rng.randint(1, 35)] * 60 + [0, -1, 70, 2.5, True]) for _ in range(4)]
        size = rng.choice(
            [[rng.randint(1, 50), rng.randint(1, 50)]] * 9 + [box[2:], [9], 9, (0, 4), (4.0, 4)]
        )
        mode = rng.choice([*InterpolationMode, *[InterpolationMode.BICUBIC] * 3, 2, "bilinear", []])
        calls.append((*box, size, mode, rng.choice([True] * 6 + [False, None])))

    def job():
        return [
            outcome(lambda call=call: api.resized_crop(opened(), *call[:-1], antialias=call[-1]))
            for call in calls
        ]

    compare(job, ["decode", "crop", "resize"], declines=True)
    assert 40 < len(taken) < 200


def test_a_crop_past_the_pixel_limit_warns(monkeypatch):
    def job():
        monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)
        image = opened()
        monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 2000)
        result = outcome(lambda: F.resized_crop(image, 1, 1, 50, 50, [9, 9], antialias=True))
        assert result[1] == ["DecompressionBombWarning"]
        return result

    compare(job, ["resize"])


def test_a_scripts_own_resize_is_called(monkeypatch):
    monkeypatch.setattr(F, "resize", lambda image, size, *args, **kwargs: image.resize((3, 5)))
    compare(lambda: T.RandomResizedCrop(20, antialias=True)(opened()), ["resize"])


@pytest.mark.parametrize("api", [T, v2])
@pytest.mark.parametrize("is_first", [False, True], ids=["after ours", "before ours"])
@pytest.mark.parametrize("name", ["crop", "resize", "transpose"])
def test_a_scripts_wrapper_on_pillow_is_called(api, name, is_first, taken):
    transform = api.Compose([api.RandomResizedCrop(20, antialias=True), api.RandomHorizontalFlip(1)])

    def job():
        patches_after = is_first and torchvision.get_image_backend() == "npu"
        if patches_after:
            torchvision_npu.unpatch()
        method = getattr(Image.Image, name)

        @wraps(method)
        def darkening(*args, **kwargs):
            return method(*args, **kwargs).point(lambda level: level // 2)

        with mock.patch.object(Image.Image, name, darkening):
            if not patches_after:
                return transform(opened())
            torchvision_npu.patch()
            torchvision.set_image_backend("npu")
            result = transform(opened())
            torchvision_npu.unpatch()
        torchvision_npu.patch()
        return result

    compare(job, ["decode", "resize"])
    assert len(taken) == 1


def test_a_scripts_choice_of_filter_is_used(monkeypatch):
    monkeypatch.setitem(F.pil_modes_mapping, InterpolationMode.BILINEAR, Image.Resampling.HAMMING)
    for api in T, v2:
        compare(lambda api=api: api.RandomResizedCrop(20, antialias=True)(opened()), ["resize"])


def test_files_that_differ_only_in_where_their_icc_profile_stands():
    segment = b"\xff\xe2\0\x14ICC_PROFILE\0\1\1abcd"
    for marker in b"\xff\xc0", b"\xff\xc4":
        data = FILE.replace(marker, segment + marker, 1)
        assert torchvision_npu.open_image(data).info == Image.open(io.BytesIO(data)).info


@pytest.mark.parametrize("side", [8, 256])
def test_tracing_a_uint8_tensor_gives_stocks_warnings(side):
    pixels = F.pil_to_tensor(noise(side, side))
    for transform in (
        lambda x: F.convert_image_dtype(x),
        lambda x: F.resize(x, [5, 5], antialias=True),
        lambda x: v2.functional.to_dtype(x, torch.float32, True),
        lambda x: v2.functional.pad(x, [2]),
        lambda x: v2.functional.adjust_brightness(x, 1.2),
    ):
        compare(partial(outcome, lambda transform=transform: torch.jit.trace(transform, pixels)(pixels)))


class Files:
    def __init__(self, files, transform):
        self.files, self.transform = files, transform

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        return self.transform(opened(self.files[index]))


@pytest.mark.parametrize("threads", [1, 3])
def test_one_batch_mixes_samples_that_the_core_takes_together_with_others(threads, monkeypatch, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    counts = []
    write = batching.write
    monkeypatch.setattr(batching, "write", lambda *args: counts.append(len(done := write(*args))) or done)
    files = [encode(noise(60 + seed, 50, seed), subsampling=seed % 3) for seed in range(30)]
    files += [encode(noise(60, 50).convert("L")), encode(noise(60, 50), "PNG"), FILE[:700] + FILE[-2:]]
    transform = T.Compose(
        [
            T.RandomResizedCrop(24, (0.5, 1), antialias=True),
            T.RandomHorizontalFlip(),
            T.RandomVerticalFlip(),
            T.RandomApply([lambda image: image.transpose(Image.Transpose.ROTATE_90)], 0.2),
            T.RandomInvert(0.2),
            T.ToTensor(),
            T.RandomApply([T.Normalize(0.4, 0.2)]),
            T.RandomErasing(),
        ]
    )
    profile = compare(
        lambda: list(DataLoader(Files(files, transform), len(files))),
        ["decode", "vflip", "normalize", "erase"],
        declines={"decode"},
    )
    assert 10 < counts[0] < 30
    assert (profile.calls("decode", "host"), profile.calls("resize", "host")) == (31, 33), str(profile)
    assert profile.calls("to_tensor", "host") == 33
