"""Compares every image and video processor of the installed transformers with stock. See `make test-processors`."""

import importlib
import io
import logging
import sys
import warnings
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
import torchvision
import transformers
from PIL import Image

sys.path.insert(0, str(Path(__file__).parents[1]))
from support import DOG, encode, noise, seed

import torchvision_npu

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
        bits = [it.flatten().contiguous().view(torch.uint8) for it in (actual, expected) if it.numel()]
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


def outcome(job, backend):
    """What it gives or raises, and its warnings. Then the profile."""
    torchvision.set_image_backend(backend)
    seed(0)
    with torchvision_npu.profile() as profile, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = job()
        except Exception as error:
            result = type(error).__name__, str(error)
    return (result, [str(warning.message) for warning in caught]), profile


def classes():
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/*e*_processing_*.py")):
        try:
            module = importlib.import_module(f"transformers.models.{path.parent.name}.{path.stem}")
        except ImportError:
            continue
        for value in vars(module).values():
            is_own = isinstance(value, type) and value.__module__ == module.__name__
            if is_own and issubclass(value, transformers.BaseImageProcessor):
                yield value


def main(only):
    torch.set_num_threads(1)  # or they race to word an error
    logging.disable(logging.CRITICAL)
    warnings.simplefilter("ignore")
    torchvision.set_image_backend("npu")
    routes, failures, compared = Counter(), 0, 0
    for cls in classes():
        if only and not any(name in cls.__name__ for name in only):
            continue
        try:
            processor = cls()
        except Exception:
            routes["it cannot be constructed"] += 1
            continue
        is_video = issubclass(cls, transformers.BaseVideoProcessor)
        for name, make in (VIDEOS if is_video else IMAGES).items():

            def job(make=make, processor=processor):
                return processor(make(), return_tensors="pt")

            (expected, _), (actual, profile) = outcome(job, "PIL"), outcome(job, "npu")
            compared += 1
            try:
                assert_identical(actual, expected)
            except AssertionError as error:
                failures += 1
                print(f"DIFFERS: {cls.__name__}, {name}: {str(error)[:300]}", flush=True)
            if name == "RGB":
                rows = [row for row in profile.rows if row.operation == "preprocess"]
                route = (rows[-1].reason or "one pass") if rows else "Pillow-backed"
                routes[route := "it needs more than a picture" if type(expected[0]) is tuple else route] += 1
                if route != "Pillow-backed":
                    print(f"{cls.__name__}: {route}", flush=True)
    print(f"\ntransformers {transformers.__version__}: {compared} calls, {failures} differ")
    for route, count in routes.most_common():
        print(f"{count:5} {route}")
    return failures or not routes["one pass"]


if __name__ == "__main__":
    sys.exit(bool(main(sys.argv[1:])))
