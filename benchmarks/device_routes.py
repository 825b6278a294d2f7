"""Both routes of a device batch, each forced, beside stock and the host engine. Needs an NPU or a GPU.

    TORCHVISION_NPU_ENGINE=cuda python benchmarks/device_routes.py FOLDER --workers 0 2 4 8

"host crops" has the workers compute every sample and the device convert the batch. "device decode"
sends the device every file that it can take. `loader/device/place.py` predicts the worker count at which
they cross.
"""

from __future__ import annotations

import argparse
import math
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import torch

import torchvision_npu
from torchvision_npu.cli import bench_engines
from torchvision_npu.engines import selection
from torchvision_npu.loader.device.place import Destination


@contextmanager
def forcing(setting, workers):
    """Against endless workers the device never wins, and without a count it is sent everything."""
    chosen = Destination.of
    forced = mock.patch.object(Destination, "of", lambda *given: chosen(*given)._replace(workers=workers))
    with setting(), forced:
        yield


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="an ImageFolder of JPEG photographs")
    parser.add_argument("--workers", nargs="+", type=int, default=[0, 2, 4, 8])
    parser.add_argument("--images", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    engine = selection.choice().device_engine
    if engine is None:
        sys.exit("There is no device engine. On a GPU, set TORCHVISION_NPU_ENGINE=cuda.")

    torch.set_num_threads(1)
    settings = bench_engines.settings_for(engine)
    on_engine = settings.pop(engine.name)
    routes = {"host crops": (math.inf, "host"), "device decode": (None, engine.name)}
    for name, (workers, decoder) in routes.items():
        settings[name] = partial(forcing, on_engine, workers)
        with torchvision_npu.profile() as profile:
            only = {name: settings[name]}
            bench_engines.measure(only, engine.device_type, options.folder, "train", 0, 32, 1)
        assert profile.calls("sample", decoder) > profile.calls("sample") / 2, profile
    for workers in options.workers:
        times = bench_engines.measure(
            settings, engine.device_type, options.folder, "train", workers, options.images, options.rounds
        )
        print(f"\n{workers} workers\n{bench_engines.table(times, options.images)}", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
