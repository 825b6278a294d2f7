"""Inputs for processors, and a comparison that misses nothing."""

import io
import warnings
from collections.abc import Mapping
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from support import DOG, encode, noise, seed, stock

import torchvision_npu
from torchvision_npu.deferred.tensor import can_become_ordinary

needs_swapping = pytest.mark.skipif(not can_become_ordinary, reason="nothing is deferred on this torch")
PHOTOGRAPH = encode(Image.open(DOG).resize((333, 250)))


def photograph():
    return Image.open(io.BytesIO(PHOTOGRAPH))


def with_alpha():
    image = noise(170, 200).convert("RGBA")
    image.putalpha(noise(170, 200, 1).convert("L"))
    return image


def clip(frames, height=96, width=130, channels=3):
    return np.random.default_rng(frames).integers(0, 256, (frames, height, width, channels), dtype=np.uint8)


IMAGES = {
    "RGB": photograph,
    "gray": lambda: photograph().convert("L"),
    "RGBA": with_alpha,
    "tiny": lambda: noise(3, 2),
    "wide": lambda: noise(1500, 30),
    "array": lambda: np.array(noise(150, 120)),
    "RGB batch": lambda: [photograph(), noise(140, 190), photograph()],
    "mixed batch": lambda: [
        photograph(),
        photograph().convert("L"),
        with_alpha(),
        noise(9, 7),
        noise(900, 40),
    ],
}
VIDEOS = {
    "RGB": lambda: torch.from_numpy(clip(4)).permute(0, 3, 1, 2).contiguous(),
    "gray": lambda: torch.from_numpy(clip(4, channels=1)).permute(0, 3, 1, 2),
    "RGBA": lambda: torch.from_numpy(clip(4, channels=4)).permute(0, 3, 1, 2),
    "tiny": lambda: clip(2, 6, 5),
    "wide": lambda: clip(2, 34, 900),
    "floats": lambda: torch.from_numpy(clip(2)).permute(0, 3, 1, 2).float(),
    "frames": lambda: [photograph() for _ in range(3)],
    "mixed batch": lambda: [clip(3), clip(2, 150, 70), clip(3)],
}


def assert_identical(actual, expected):
    """Types, dtypes, strides and every bit, through any nesting."""
    assert type(actual) is type(expected), (type(actual), type(expected))
    if isinstance(expected, torch.Tensor):
        layouts = [
            (it.dtype, it.shape, it.stride(), it.storage_offset(), it.is_inference())
            for it in (actual, expected)
        ]
        assert layouts[0] == layouts[1], layouts
        bits = [
            it.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
            for it in (actual, expected)
            if it.numel()
        ]
        assert not bits or torch.equal(*bits), "the values differ"
    elif isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(actual, expected, strict=True)
    elif isinstance(expected, Mapping):
        assert_identical(list(actual.items()), list(expected.items()))
    elif isinstance(expected, (list, tuple)):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected):
            assert_identical(*pair)
    else:
        assert actual == expected, (actual, expected)


def outcome(job, side):
    """What it gives or raises, and its warnings. Then the profile."""
    torchvision.set_image_backend("npu")
    seed(0)
    patches = stock() if side == "stock" else nullcontext()
    with patches, torchvision_npu.profile() as profile, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = job()
        except Exception as error:
            result = type(error).__name__, str(error)
    return (result, [str(warning.message) for warning in caught]), profile
