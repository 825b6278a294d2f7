"""A worker's CPU time for each image when a device builds the batches. The target is a tenth of stock's.

    python benchmarks/worker_cpu.py FOLDER

The worker does what it does under TORCHVISION_NPU_ENGINE=dvpp: it reads the files, records the ImageNet
training recipe, and plans, packs and sends each batch. The training process throws the batches away, so this
needs no device. `--check` adds the check for damage that `auto` makes, which the target does not allow for.
"""

from __future__ import annotations

import argparse
import os
import statistics
import sys
import time
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torchvision
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

import torchvision_npu
from torchvision_npu.cli.recipes import recipe
from torchvision_npu.cli.timing import Spread
from torchvision_npu.engines import selection
from torchvision_npu.engines.dvpp import cann, limits, planning

TARGET = 0.1
BATCH, WARM_UP = 32, 2


class Clocked(ImageFolder):
    """Each label is the worker's CPU time so far, in all its threads, the kernel's share included."""

    def __getitem__(self, index: int) -> tuple[Any, float]:
        return super().__getitem__(index)[0], time.process_time()


class PlanningEngine:
    """As much of the DVPP engine as a worker needs."""

    name, streams, runtime = "dvpp", 4, SimpleNamespace(extension=None)
    require_decodable = staticmethod(limits.require_decodable)
    plan = staticmethod(partial(planning.plan, frozenset(cann.OPERATORS)))

    def is_open_to_this_process(self) -> bool:
        return True


def microseconds_per_image(folder: str, backend: str, api: str, batches: int) -> float:
    torchvision.set_image_backend(backend)
    torch.manual_seed(0)
    dataset = Clocked(folder, recipe("train", api))
    order = [index % len(dataset) for index in range((WARM_UP + batches + 1) * BATCH)]
    loader = DataLoader(dataset, BATCH, sampler=order, num_workers=1, multiprocessing_context="fork")
    with torchvision_npu.profile() as profile:
        clock = [times[0].item() for _, times in loader]
    if left := profile.calls("decode"):
        print(f"  the worker decoded {left} of {len(order)} files, which DVPP does not take")
    return (clock[-1] - clock[WARM_UP]) / (batches * BATCH) * 1e6


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", help="an ImageFolder of JPEG photographs")
    parser.add_argument("--api", choices=("v1", "v2"), default="v1")
    parser.add_argument("--batches", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--check", action="store_true")
    options = parser.parse_args()

    engine = PlanningEngine()
    # Any other named engine is sent every file too, but checked.
    os.environ["TORCHVISION_NPU_ENGINE"] = "cuda" if options.check else "dvpp"
    mock.patch.object(selection, "choice", lambda: selection.Choice(engine, {})).start()
    mock.patch.object(torch, "npu", None, create=True).start()
    stock, ours = [], []
    for _ in range(options.rounds):
        torchvision_npu.unpatch()
        stock.append(microseconds_per_image(options.folder, "PIL", options.api, options.batches))
        torchvision_npu.patch()
        ours.append(microseconds_per_image(options.folder, "npu", options.api, options.batches))
    share, lowest, highest = Spread.of([part / whole for part, whole in zip(ours, stock)])
    print(f"stock worker   {statistics.median(stock):7.0f} us of CPU per image")
    print(f"device worker  {statistics.median(ours):7.0f} us")
    print(f"{share:.3f} of stock's ({lowest:.3f}-{highest:.3f}); the target is {TARGET}")
    return int(share > TARGET and not options.check)


if __name__ == "__main__":
    sys.exit(main())
