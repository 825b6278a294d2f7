"""torchvision's Gaussian blur on images is stock's bit for bit, or is left to stock."""

import random

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from support import BLUR_NOT_ONEDNN, BLUR_OTHER_ORDER, DOG, assert_same, compare, load, noise, python, stock
from torchvision.transforms import functional as v1
from torchvision.transforms.v2 import functional as v2

from torchvision_npu.engines.host import blur
from torchvision_npu.native import core

both_apis = pytest.mark.parametrize("F", [v1, v2], ids=["v1", "v2"])
both_modes = pytest.mark.parametrize("mode", ["RGB", "L"])


def checkerboard(width, height, dark=0, light=255):
    """A wide blur leaves every value at a half."""
    is_light = np.indices((height, width)).sum(0) % 2
    return Image.fromarray(np.where(is_light, light, dark).astype(np.uint8))


@pytest.fixture
def unchecked():
    blur._sums_alike.cache_clear()
    yield
    blur._sums_alike.cache_clear()


@pytest.mark.host_blur
@both_apis
@both_modes
def test_any_kernel(F, mode):
    def job():
        rng, images = random.Random(6), (load(DOG.read_bytes()).crop((50, 40, 213, 191)), noise(171, 140))
        return [
            F.gaussian_blur(image.convert(mode), size, sigma)
            for image in images
            for size in ([3, 1], [3, 3], [5, 9], [23, 23], [71, 3], [1, 7])
            for sigma in (None, 0.1, [rng.uniform(0.1, 9), rng.uniform(0.1, 2)])
        ]

    compare(job, ["gaussian_blur"])


@pytest.mark.host_blur
@both_apis
def test_tiny_images_on_each_vector_path(F):
    def job():
        rng = random.Random(7)
        return [
            F.gaussian_blur(noise(rng.randint(3, 20), rng.randint(2, 9), case), [5, 3], rng.uniform(0.3, 3))
            for case in range(40)
        ]

    try:
        for vectors in False, True:
            core.use_vectors(vectors)
            compare(job, ["gaussian_blur"])
    finally:
        core.use_vectors(True)


@pytest.mark.host_blur
@both_apis
@both_modes
@pytest.mark.parametrize("levels", [(0, 255), (0, 1), (254, 255), (255, 255)])
def test_pictures_that_are_flat_or_all_halves(F, mode, levels):
    image = checkerboard(157, 139, *levels).convert(mode)
    kernels = (23, 2.0), (23, 1.3), (9, 1.1), (3, 0.8493218)  # the last weighs 1/4, 1/2 and 1/4
    compare(lambda: [F.gaussian_blur(image, *kernel) for kernel in kernels], ["gaussian_blur"])


@pytest.mark.host_blur
@both_apis
def test_steps_around_it_keep_their_order(F):
    def job():
        image = F.vflip(checkerboard(90, 70).convert("RGB")).crop((3, 2, 80, 61))
        return F.solarize(F.hflip(F.gaussian_blur(image, 23, 1.7)), 128)

    compare(job, ["gaussian_blur", "solarize"])


@pytest.mark.host_blur
@both_apis
def test_the_default_dtype(F):
    image = checkerboard(60, 50).convert("RGB")
    torch.set_default_dtype(torch.float64)
    try:
        compare(lambda: F.gaussian_blur(image, 23, 1.7), ["gaussian_blur"])
    finally:
        torch.set_default_dtype(torch.float32)


@both_apis
def test_settings_count_when_it_is_called(F):
    image = checkerboard(60, 50).convert("RGB")
    with stock():
        expected = F.gaussian_blur(image, 23, 1.7)
    torchvision.set_image_backend("npu")
    recorded = F.gaussian_blur(image, 23, 1.7)
    with torch.autocast("cpu"):
        assert_same(recorded, expected)
        reason = "autocast lowers the precision of torch's convolution"
        compare(lambda: F.gaussian_blur(image, 23, 1.7), declines={"gaussian_blur": reason})


@both_apis
def test_a_small_gray_image_gets_another_convolution(F):
    def job():
        return F.gaussian_blur(load(DOG.read_bytes()).convert("L").crop((100, 100, 190, 170)), 3)

    compare(job, declines={"gaussian_blur": BLUR_NOT_ONEDNN})


@pytest.mark.host_blur
@both_apis
def test_turning_onednn_off_after_the_check(F, monkeypatch):
    def job():
        return F.gaussian_blur(checkerboard(60, 50).convert("RGB"), 23, 1.7)

    compare(job, ["gaussian_blur"])
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    compare(job, declines={"gaussian_blur": BLUR_NOT_ONEDNN})


@pytest.mark.host_blur
def test_another_order_is_noticed_before_it_changes_a_level(monkeypatch, unchecked):
    def backwards(image, kernel, groups):
        return torch.conv2d(image.flip(-1), kernel.flip(-1), groups=groups).flip(-1)

    monkeypatch.setattr(torchvision.transforms._functional_tensor, "conv2d", backwards)
    compare(lambda: v1.gaussian_blur(noise(9, 9), 5), declines={"gaussian_blur": BLUR_OTHER_ORDER})
    compare(lambda: v2.gaussian_blur(noise(9, 9), 5), ["gaussian_blur"])


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@both_apis
@both_modes
def test_the_cores_own_order_passes_the_check_on_any_cpu(F, mode, monkeypatch, unchecked):
    """Without this test, a check that always declined would only skip those marked `host_blur`."""

    def in_order(image, kernel, groups):
        down, across = kernel.shape[-2:]
        height, width = image.shape[-2] - down + 1, image.shape[-1] - across + 1
        values, total = image.double().numpy(), np.float32(0)
        for (y, x), weight in np.ndenumerate(kernel[0, 0].double().numpy()):
            total = (total + weight * values[..., y : y + height, x : x + width]).astype(np.float32)
        return torch.from_numpy(total)

    module = torchvision.transforms._functional_tensor if F is v1 else v2._misc
    monkeypatch.setattr(module, "conv2d", in_order)
    compare(lambda: F.gaussian_blur(checkerboard(157, 139).convert(mode), 9, 1.1), ["gaussian_blur"])


def test_a_torch_mode_sees_stocks_calls():
    reason = "a torch mode, such as a default device, is active"
    with torch.device("cpu"):
        compare(lambda: v1.gaussian_blur(noise(30, 20), 5), declines={"gaussian_blur": reason})


@pytest.mark.host_blur
def test_the_check_is_lazy_draws_nothing_and_leaves_a_fork_safe():
    python(
        """
        import os, random, signal, torch, torchvision, torchvision_npu
        from PIL import Image
        from torchvision.transforms import functional as F
        from torchvision_npu.engines.host import blur

        torch.set_num_threads(2)
        torchvision.set_image_backend("npu")
        image = F.invert(Image.new("RGB", (200, 200)))
        assert not blur._sums_alike.cache_info().misses
        states = random.getstate(), torch.get_rng_state().tolist()
        with torchvision_npu.profile() as profile:
            F.gaussian_blur(image, 23).tobytes()
        assert profile.calls("gaussian_blur", "host")
        assert states == (random.getstate(), torch.get_rng_state().tolist())
        if not os.fork():
            signal.alarm(30)
            torch.ones(1 << 20).exp()  # which would wait for the parent's OpenMP threads
            os._exit(0)
        assert os.wait()[1] == 0
        """
    )
