"""Compares every image and video processor of the installed transformers with stock.

`make test-processors` runs it. Arguments choose the classes whose names hold one of them.
"""

import importlib
import logging
import sys
import warnings
from collections import Counter
from pathlib import Path

import torch
import torchvision
import transformers

from .comparing import IMAGES, VIDEOS, assert_identical, outcome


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

            (expected, _), (actual, profile) = outcome(job, "stock"), outcome(job, "ours")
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
