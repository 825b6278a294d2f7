"""Decides whether the core's Gaussian blur would equal torchvision's, and gives it torchvision's weights.

torchvision blurs with a float32 convolution, so a value near a half rounds by the order of torch's sum. The
core knows one order. Which one torch uses depends on its build, its settings and the shapes.
"""

from __future__ import annotations

import random
from functools import cache
from typing import Any

import numpy as np
import torch
from torchvision import transforms
from torchvision.transforms import functional as v1
from torchvision.transforms.v2 import functional as v2

from ...modes import is_autocasting
from ...records import Declined
from ...records.steps import Api, GaussianBlur, Size
from .. import stock
from .threads import spread

NEEDS = (
    "torchvision.transforms._functional_tensor._get_gaussian_kernel2d",
    "torchvision.transforms.v2.functional._misc._get_gaussian_kernel2d",
    "torch._C._select_conv_backend",
)

_FUNCTIONALS = {"v1": v1.gaussian_blur, "v2": v2.gaussian_blur}  # bound now, since a script may wrap them
_LARGE_SIDE = 147  # oneDNN gets small kernels only beyond 20,480 values, and an odd side leaves a remainder
_MOST_PIXELS = 1 << 25  # beyond it torch's copy may pass 2 GiB, for which a small trial cannot speak


def with_torchvision(image: Any, step: GaussianBlur) -> Any:
    return stock.call(_FUNCTIONALS[step.api], image, list(step.kernel_size), list(step.sigma))


def _weights(step: GaussianBlur) -> np.ndarray:
    module = transforms._functional_tensor if step.api == "v1" else v2._misc
    return module._get_gaussian_kernel2d(step.kernel_size, step.sigma, torch.float32, "cpu").numpy()


def _goes_to_onednn(channels: int, size: Size, kernel_size: tuple[int, int]) -> bool:
    """torch's other convolutions multiply matrices, in an order that may change with the image's size."""
    (height, width), (across, down) = size, kernel_size
    value = torch.empty((), dtype=torch.float32, device="cpu")  # only the shapes matter
    padded = value.expand(1, channels, height + down - 1, width + across - 1)
    kernel = value.expand(channels, 1, down, across)
    stride, padding, dilation = (1, 1), (0, 0), (1, 1)
    backend = torch._C._select_conv_backend(
        padded, kernel, None, stride, padding, dilation, False, padding, channels, None
    )
    return backend.name == "Mkldnn"


def _agrees_on_noise(step: GaussianBlur, channels: int, size: Size) -> bool:
    """Compares the floats of three rows before rounding, where another order would change many of them."""
    (height, width), (across, down) = size, step.kernel_size
    noise = np.frombuffer(random.Random(0).randbytes(height * width * channels), np.uint8)
    pixels = noise.reshape(height, width, channels).astype(np.float32).transpose(2, 0, 1)  # as an image's
    rows = np.array([0, height // 2, height - 1])
    torchs = with_torchvision(torch.from_numpy(pixels), step).numpy()[:, rows]

    padded = np.pad(pixels.astype(np.float64), [(0, 0), (down // 2,) * 2, (across // 2,) * 2], "reflect")
    ours = np.zeros_like(torchs)
    for y, weights in enumerate(_weights(step).tolist()):
        lines = padded[:, rows + y]
        for x, weight in enumerate(weights):  # float64 holds the product, so this is a fused multiply-add
            ours = (ours + weight * lines[..., x : x + width]).astype(np.float32)
    return np.array_equal(ours, torchs)


@cache
def _sums_alike(
    api: Api, channels: int, kernel_size: tuple[int, int], threads: int, settings: object
) -> bool:
    """Tries a tiny picture and a large one. `settings` is only here so that a change brings a new trial."""
    across, down = kernel_size
    step = GaussianBlur(kernel_size, (across / 3, down / 4), api)
    sizes = (down // 2 + 2, across // 2 + 2), (max(down, _LARGE_SIDE), max(across, _LARGE_SIDE))
    outcomes = []

    def attempt(size: Size) -> None:
        # A new thread takes on torch's count of threads only when it asks for it.
        if torch.get_num_threads() == threads and _goes_to_onednn(channels, size, kernel_size):
            outcomes.append(_agrees_on_noise(step, channels, size))

    # OpenMP's threads would hang a later fork. They last as long as the thread that starts them, so unless
    # torch has only one, the trials run on threads that end here.
    spread(attempt, sizes, threads)
    return bool(outcomes) and all(outcomes)


def prepared(step: GaussianBlur, channels: int, size: Size) -> GaussianBlur:
    """The step with its weights. It is called on recording, since torch's settings may change later."""
    if is_autocasting():
        raise Declined("autocast lowers the precision of torch's convolution")
    if size[0] * size[1] > _MOST_PIXELS:
        raise Declined("torch may sum so large an image in another order")
    if not _goes_to_onednn(channels, size, step.kernel_size):
        raise Declined("torch does not give this convolution to oneDNN, and its order of summing is unknown")
    mkldnn = torch.backends.mkldnn
    precision = getattr(getattr(mkldnn, "conv", None), "fp32_precision", None)
    settings = precision, getattr(mkldnn, "deterministic", None), torch.are_deterministic_algorithms_enabled()
    if not _sums_alike(step.api, channels, step.kernel_size, torch.get_num_threads(), settings):
        raise Declined("torch sums this convolution in another order")
    weights = _weights(step)
    if not abs(weights.sum() - 1) < 1e-4:
        raise Declined("torch's settings lower the precision of the kernel")
    return step.replace(weights=weights.tobytes())
