"""The cache of decoded pixels against stock and against no cache: training recipe, no workers.

python benchmarks/cache.py FOLDER [--cache /dev/shm]

The filling epoch writes entries from a second core, if there is one. --cpu-time counts that core too.
"""

import argparse
import os
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import torch
from PIL import Image
from torch.utils.data import DataLoader

import torchvision_npu
from torchvision_npu import settings
from torchvision_npu.cache import folder as cache_folder
from torchvision_npu.cli import timing
from torchvision_npu.cli.recipes import recipe

STOCK, UNCACHED, FILLING, LATER = "stock", "uncached", "filling", "later"
FILLING_TARGET = 0.75  # of the uncached speed
# Title, how the pictures are saved again, and the target for later epochs over stock.
CASES = {
    "jpeg": ("JPEG", None, 9),
    "png": ("PNG", (".png", "RGB", {}), 14),
    "rgba": ("PNG with alpha", (".png", "RGBA", {}), None),
    "palette": ("PNG with a palette", (".png", "P", {}), None),
    "progressive": ("Progressive JPEG", (".jpg", "RGB", {"progressive": True, "quality": 90}), None),
    "webp": ("WebP", (".webp", "RGB", {"quality": 90}), None),
}


def saved_again(paths, folder, suffix, mode, options):
    (folder / "class").mkdir(parents=True)
    with settings.using("PIL"):
        for number, path in enumerate(paths):
            image = Image.open(path).convert("RGB").convert(mode)
            image.info = {}
            image.save(folder / "class" / f"{number}{suffix}", **options)
    return folder


class Epochs:
    """An epoch visits each file once, so the one that fills the cache has no hit."""

    def __init__(self, folder, images, cache, **options):
        self.cache, self.loaders = cache, {}
        for pipeline in timing.STOCK, timing.OURS:
            with timing.running_as(pipeline):
                dataset = timing.image_folder(folder, recipe("train"), **options)
            dataset.samples = dataset.samples[:: max(1, len(dataset) // images)][:images]
            self.loaders[pipeline] = DataLoader(dataset, timing.BATCH_SIZE)
        self.images = len(dataset)

    def run(self, name, seed, consume, clock=time.perf_counter):
        pipeline = timing.STOCK if name == STOCK else timing.OURS
        os.environ[settings.CACHE] = self.cache if name in (FILLING, LATER) else ""
        if name == FILLING:
            cache_folder.clear(self.cache)
        with timing.running_as(pipeline):
            torch.manual_seed(seed)
            started = clock()
            for batch, _ in self.loaders[pipeline]:
                consume(batch)
            return clock() - started

    def check(self):
        """Exits unless every epoch gives stock's batches, by the route that its name says."""
        expected = []
        self.run(STOCK, 0, expected.append)
        for name, hits, misses in (UNCACHED, 0, 0), (FILLING, 0, self.images), (LATER, self.images, 0):
            batches = []
            with torchvision_npu.profile() as profile:
                self.run(name, 0, batches.append)
            if len(batches) != len(expected) or not all(map(torch.equal, batches, expected)):
                raise SystemExit(f"the {name} epoch differs from stock's")
            if (profile.calls("cache hit"), profile.calls("cache miss")) != (hits, misses):
                raise SystemExit(f"the {name} epoch should have {hits} hits and {misses} misses:\n{profile}")

    def measure(self, rounds, clock):
        seconds = {name: [] for name in (STOCK, UNCACHED, FILLING, LATER)}
        for seed in range(rounds):
            for name, times in seconds.items():
                times.append(self.run(name, seed, lambda batch: None, clock))
        return seconds


def open_by_hand(path):
    return Image.open(path).convert("RGB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cache", default="/dev/shm", help="a temporary folder is made in this one")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=["jpeg", "png"])
    parser.add_argument("--images", type=int, default=512, help="at most this many files")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--opened", action="store_true", help="the dataset calls Image.open itself")
    parser.add_argument("--cpu-time", action="store_true", help="steadier on a busy machine")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "torchvision_npu: using the host engine")
    torch.set_num_threads(1)
    paths = [path for path, _ in timing.image_folder(options.folder, None).samples]
    paths = paths[:: max(1, len(paths) // options.images)][: options.images]

    print(
        "| Files | Stock images/s | Uncached over stock | Later epochs over stock | Target "
        f"| Filling epoch over uncached | Target | Cache bytes/image | File bytes/image |\n{'|---' * 9}|"
    )
    for case in options.cases:
        title, saving, target = CASES[case]
        with (
            tempfile.TemporaryDirectory() as scratch,
            tempfile.TemporaryDirectory(dir=options.cache) as cache,
        ):
            folder = saved_again(paths, Path(scratch), *saving) if saving else options.folder
            epochs = Epochs(
                folder, options.images, cache, **({"loader": open_by_hand} if options.opened else {})
            )
            epochs.check()
            seconds = epochs.measure(
                options.rounds, time.process_time if options.cpu_time else time.perf_counter
            )
            charges, _ = cache_folder.clear(cache)
            count, size = len(charges), sum(charges)
            files = statistics.mean(
                os.path.getsize(path) for path, _ in epochs.loaders[timing.OURS].dataset.samples
            )
        cells = (
            title,
            f"{epochs.images / statistics.median(seconds[STOCK]):.0f}",
            timing.speedup(seconds[STOCK], seconds[UNCACHED]),
            timing.speedup(seconds[STOCK], seconds[LATER]),
            f"{target}x" if target else "",
            timing.speedup(seconds[UNCACHED], seconds[FILLING]),
            f"{FILLING_TARGET}x",
            f"{size / count:,.0f}",
            f"{files:,.0f}",
        )
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
