"""Folders of images, and the comparison of a DataLoader's epochs with stock's."""

import os
import random
from pathlib import Path

import pytest
import torch
import torchvision
from support import ROOT
from torch.utils._pytree import tree_map
from torch.utils.data import DataLoader
from torchvision import transforms as T
from torchvision.transforms import InterpolationMode

from torchvision_npu import profile
from torchvision_npu.testing.parity_cases import exif, jpeg_file, picture

SHARED = os.environ.get("TORCHVISION_NPU_TEST_SHARED")
PHOTOGRAPHS = [ROOT / "Data", *([Path(SHARED, "photos")] if SHARED else [])]
HALVES = [0.5] * 3
BICUBIC, BILINEAR = InterpolationMode.BICUBIC, InterpolationMode.BILINEAR
CROP, FLIP = T.RandomResizedCrop(48, antialias=True), T.RandomHorizontalFlip()
TRAIN = T.Compose([CROP, FLIP, T.ToTensor()])
WHOLE = jpeg_file(picture(81, 59))
DAMAGED = WHOLE[:900] + WHOLE[1400:]  # its header and its end are intact


def write_folder(root, files):
    for number, data in enumerate(files):
        (root / f"class{number:02}").mkdir(parents=True)
        (root / f"class{number:02}" / f"file{number}.jpg").write_bytes(data)
    return root


def plain_files(count):
    return [jpeg_file(picture(70 + 9 * n, 130 - 5 * n, n), subsampling=n % 3) for n in range(count)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("plain"), plain_files(12))


@pytest.fixture(scope="module")
def odd_folder(tmp_path_factory):
    image = picture(90, 70)
    odd = [
        jpeg_file(image, progressive=True),
        jpeg_file(image.convert("L")),
        jpeg_file(picture(1, 1)),
        jpeg_file(picture(33, 17)),
        jpeg_file(image.convert("CMYK")),
        jpeg_file(image, exif=exif(6)),
    ]
    files = [data for pair in zip(plain_files(6), odd) for data in pair]
    return write_folder(tmp_path_factory.mktemp("odd"), files)


def moved(batch, device="npu"):
    """Moves a batch's images, as a training loop does."""
    is_image = lambda leaf: isinstance(leaf, torch.Tensor) and leaf.ndim == 4  # noqa: E731
    return tree_map(lambda leaf: leaf.to(device, non_blocking=True) if is_image(leaf) else leaf, batch)


def epochs(backend, make_dataset, count=1, **options):
    use = moved if backend == "npu" else lambda batch: batch
    torchvision.set_image_backend(backend)
    torch.manual_seed(0)
    random.seed(0)
    loader = DataLoader(make_dataset(), **{"batch_size": 4, "shuffle": True, **options})
    return [use(batch) for _ in range(count) for batch in loader], torch.get_rng_state()


def assert_stocks(actual, expected):
    """Walks a batch. Images must be plain tensors on the device, and everything have stock's bits."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        actual, expected = list(actual.values()), list(expected.values())
    if isinstance(expected, (list, tuple)):
        assert (type(actual), len(actual)) == (type(expected), len(expected))
        for pair in zip(actual, expected):
            assert_stocks(*pair)
        return
    assert (type(actual), actual.shape, actual.dtype) == (torch.Tensor, expected.shape, expected.dtype)
    assert actual.device.type == ("npu" if expected.ndim == 4 else "cpu") and actual.is_contiguous()
    assert torch.equal(actual.cpu().view(torch.uint8), expected.contiguous().view(torch.uint8))


def compare(make_dataset, count=1, **options):
    """Returns the profile."""
    stock_options = {k: v for k, v in options.items() if k != "multiprocessing_context"}
    expected, state = epochs("PIL", make_dataset, count, **stock_options)
    with profile() as seen:
        actual, actual_state = epochs("npu", make_dataset, count, **options)
    assert_stocks(actual, expected)
    assert torch.equal(actual_state, state)
    return seen


def on_dvpp(seen):
    """How many files it decoded, provided that nothing else decoded any."""
    assert seen.calls("decode") == seen.calls("decode", "dvpp"), str(seen)
    return seen.calls("decode")
