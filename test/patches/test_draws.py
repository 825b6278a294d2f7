"""The shortcut for random draws gives stock's numbers and leaves stock's random state."""

import random
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from support import compare, stock
from torchvision import transforms as T
from torchvision.transforms import v2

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


def crops(t, count=1, size=(500, 375), **options):
    crop, image = t.RandomResizedCrop(8, antialias=True, **options), Boxed(size)
    if t is T:
        return [T.Compose([crop])(image) for _ in range(count)]
    return [getattr(crop, draws._MAKE_PARAMS)([image]) for _ in range(count)]


@pytest.mark.parametrize("t", [T, v2])
def test_crops_are_stocks(t, shortcuts):
    def job():
        rng, results = random.Random(0), crops(t, 3000, (40000, 300))
        for kind in [float, np.float64, lambda value: int(value) + 1] * 40:
            scale, ratio = sorted(rng.random() for _ in "ab"), sorted(kind(rng.uniform(0.1, 3)) for _ in "ab")
            results += crops(t, 30, (rng.randint(1, 4000), rng.randint(1, 4000)), scale=scale, ratio=ratio)
        return results

    compare(job, declines=t is T)
    assert len(shortcuts) > 6000


@pytest.mark.parametrize("flip", [T.RandomHorizontalFlip, T.RandomVerticalFlip, v2.RandomHorizontalFlip])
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
@pytest.mark.parametrize("t", [T, v2])
def test_a_reversed_range_raises_stocks_error(t):
    def job():
        with pytest.raises(RuntimeError) as caught:
            crops(t, scale=(1, 0.5))
        return str(caught.value)

    compare(job)


def test_another_default_dtype_a_mode_and_a_mock_get_stock_code(shortcuts):
    def job():
        with mock.patch("torch.rand", return_value=torch.ones(1)):
            results = [T.Compose([T.RandomHorizontalFlip(0.99)])(PAIR)]
        with torch.device("cpu"):
            results += crops(T)
        torch.set_default_dtype(torch.float64)
        try:
            return results + crops(T, 20)
        finally:
            torch.set_default_dtype(torch.float32)

    compare(job, declines=True)
    assert not shortcuts


def test_an_override_and_an_unknown_version_are_left_alone(npu, shortcuts, monkeypatch):
    class Corner(T.RandomResizedCrop):
        @staticmethod
        def get_params(img, scale, ratio):
            return 0, 0, 1, int(torch.empty(1).uniform_(1, 2).floor())

    assert Corner(1, antialias=False)(PAIR.float()).item() == 0
    with stock():
        monkeypatch.setattr(T.RandomResizedCrop, "get_params", vars(Corner)["get_params"])
    assert crops(T) == [(0, 0, 1, 1)] and not shortcuts
    with stock():
        monkeypatch.undo()


def test_threads_and_inference_mode_keep_their_draws_apart(npu, shortcuts):
    def heights(scale):
        with torch.inference_mode(scale < 0.5):
            return {box[2] for box in crops(T, 300, (100, 100), scale=(scale, scale), ratio=(1, 1))}

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(heights, [0.25, 0.64, 0.81, 0.04])) == [{50}, {80}, {90}, {20}]
    assert shortcuts


def test_v1_and_v2_still_share_get_params(npu):
    v1 = torchvision.transforms
    assert v1.v2.RandomResizedCrop.get_params is v1.RandomResizedCrop.get_params


def test_a_subclass_may_keep_its_ratios_as_numbers():
    class Wide(v2.RandomResizedCrop):
        def __init__(self):
            super().__init__(8)
            self._log_ratio = 0.1, 0.5

    compare(lambda: getattr(Wide(), draws._MAKE_PARAMS)([Image.new("1", (500, 375))]))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.filterwarnings("ignore:torch.set_default_tensor_type")
def test_a_devices_default_tensor_type_draws_on_that_device(shortcuts):
    def job():
        torch.set_default_tensor_type(torch.cuda.FloatTensor)
        try:
            return crops(T, 5) + crops(v2, 5)
        finally:
            torch.set_default_tensor_type(torch.FloatTensor)

    compare(job)
    assert not shortcuts
