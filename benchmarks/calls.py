"""Counts the calls of Python and C functions for one sample of the ImageNet training recipe.

python benchmarks/calls.py FOLDER
"""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

import torchvision_npu
from torchvision_npu.cli.recipes import recipe

TARGET = 200


def main(folder: str) -> int:
    torchvision_npu.set_image_backend("npu")
    torch.set_num_threads(1)
    dataset, events = ImageFolder(folder, recipe("train")), []
    loader = DataLoader(dataset, 32)

    def count(frame: Any, event: str, argument: Any) -> None:
        events.append(event)

    for profiler in None, count:  # the first epoch runs the self-check
        torch.manual_seed(0)
        sys.setprofile(profiler)
        for _ in loader:
            pass
        sys.setprofile(None)
    calls = (events.count("call") + events.count("c_call")) / len(dataset)
    print(f"{calls:.0f} calls for each sample; the target is {TARGET}.")
    return int(calls > TARGET)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
