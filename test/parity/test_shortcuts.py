"""The commonest calls skip most of torchvision's and Pillow's Python, and the batch skips ours."""

import io
import random
import warnings
from functools import partial

import pytest
import torch
from PIL import Image
from support import compare, encode, noise
from torch.utils.data import DataLoader
from torchvision import transforms as T
from torchvision.transforms import InterpolationMode, v2
from torchvision.transforms import functional as F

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


@pytest.mark.parametrize("api", [F, v2.functional])
def test_a_resized_crop_with_any_arguments(api, monkeypatch):
    rng, taken = random.Random(0), []
    monkeypatch.setattr(
        shortcuts, "derived", lambda *args, own=shortcuts.derived: taken.append(1) or own(*args)
    )
    calls = []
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
