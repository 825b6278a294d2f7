"""The shortcut for random draws gives stock's numbers and leaves stock's random state."""

import random
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from support import OWN_CLASS, SMALL_NOT_RGB, compare, stock
from torchvision import transforms as T

from torchvision_npu.patches import draws

PAIR = torch.arange(4).view(1, 2, 2)


@pytest.fixture
def shortcuts(monkeypatch):
    """Counts the draws that took the shortcut."""
    taken, draw = [], draws._ScalarTorch.uniform_
    monkeypatch.setattr(draws._ScalarTorch, "uniform_", lambda *args: (taken.append(1), draw(*args))[1])
    return taken


class Boxed(Image.Image):
    """It has only a size, and a resize of its crop gives the box."""

    def __init__(self, size):
        vars(self).update(vars(Image.new("1", size)))

    def crop(self, box):
        result = Boxed((99, 1))
        result.resize = lambda *_: (box[1], box[0], box[3] - box[1], box[2] - box[0])
        return result


BOXED_DECLINES = {"crop": OWN_CLASS, "resize": SMALL_NOT_RGB}  # its crop is 99x1, of one bit a pixel


def crops(count=1, size=(500, 375), **options):
    crop, image = T.RandomResizedCrop(8, antialias=True, **options), Boxed(size)
    return [T.Compose([crop])(image) for _ in range(count)]


def test_crops_are_stocks(shortcuts):
    def job():
        rng, results = random.Random(0), crops(3000, (40000, 300))
        for kind in [float, np.float64, lambda value: int(value) + 1] * 40:
            scale, ratio = sorted(rng.random() for _ in "ab"), sorted(kind(rng.uniform(0.1, 3)) for _ in "ab")
            results += crops(30, (rng.randint(1, 4000), rng.randint(1, 4000)), scale=scale, ratio=ratio)
        return results

    compare(job, declines=BOXED_DECLINES)
    assert len(shortcuts) > 6000


@pytest.mark.parametrize("flip", [T.RandomHorizontalFlip, T.RandomVerticalFlip])
def test_a_probability_is_compared_in_single_precision(flip, shortcuts):
    def job():
        results = []
        for seed in range(20):
            draw = torch.rand(1, generator=torch.manual_seed(seed)).item()
            for p in draw, draw + 1e-10, draw - 1e-10, draw + 1e-7, np.float64(draw + 1e-10), 0, 1:
                torch.manual_seed(seed)
                results.append(T.Compose([flip(p)])(PAIR))
        return results

    compare(job)
    assert len(shortcuts) == 140


@pytest.mark.filterwarnings("ignore:Scale and ratio")
def test_a_reversed_range_raises_stocks_error():
    def job():
        with pytest.raises(RuntimeError) as caught:
            crops(scale=(1, 0.5))
        return str(caught.value)

    compare(job)


def test_another_default_dtype_a_mode_and_a_mock_get_stock_code(shortcuts):
    def job():
        with mock.patch("torch.rand", return_value=torch.ones(1)):
            results = [T.Compose([T.RandomHorizontalFlip(0.99)])(PAIR)]
        with torch.device("cpu"):
            results += crops()
        torch.set_default_dtype(torch.float64)
        try:
            return results + crops(20)
        finally:
            torch.set_default_dtype(torch.float32)

    compare(job, declines=BOXED_DECLINES)
    assert not shortcuts


def test_an_override_and_an_unknown_version_are_left_alone(npu, shortcuts, monkeypatch):
    class Corner(T.RandomResizedCrop):
        @staticmethod
        def get_params(img, scale, ratio):
            return 0, 0, 1, int(torch.empty(1).uniform_(1, 2).floor())

    assert Corner(1, antialias=False)(PAIR.float()).item() == 0
    with stock():
        monkeypatch.setattr(T.RandomResizedCrop, "get_params", vars(Corner)["get_params"])
    assert crops() == [(0, 0, 1, 1)] and not shortcuts
    with stock():
        monkeypatch.undo()


def test_threads_and_inference_mode_keep_their_draws_apart(npu, shortcuts):
    def heights(scale):
        with torch.inference_mode(scale < 0.5):
            return {box[2] for box in crops(300, (100, 100), scale=(scale, scale), ratio=(1, 1))}

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(heights, [0.25, 0.64, 0.81, 0.04])) == [{50}, {80}, {90}, {20}]
    assert shortcuts


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.filterwarnings("ignore:torch.set_default_tensor_type")
def test_a_devices_default_tensor_type_draws_on_that_device(shortcuts):
    def job():
        torch.set_default_tensor_type(torch.cuda.FloatTensor)
        try:
            return crops(5)
        finally:
            torch.set_default_tensor_type(torch.FloatTensor)

    compare(job)
    assert not shortcuts
