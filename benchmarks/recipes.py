"""Our speed on every recipe, over stock PIL's and over each peer's, and each one's pixel difference from PIL.

python benchmarks/recipes.py FOLDER [--chart docs/speed.svg]
"""

import argparse
import os
import statistics
import tempfile
import warnings
from pathlib import Path

import numpy as np
import peers
import torch
from chart import write_chart
from PIL import Image

from torchvision_npu.cli import timing

PIPELINES = timing.STOCK, timing.V2, peers.ALBUMENTATIONS, peers.DALI, peers.FFCV
# Title, recipe, images in an epoch, and the targets with no workers and with two.
CASES = {
    "train": ("ImageNet training", "train", 832, (4.5, 4)),
    "eval": ("ImageNet evaluation", "eval", 832, (3, 2.5)),
    "clip": ("CLIP", "clip", 832, (3, 2.5)),
    "reference": ("torchvision's reference", "reference", 832, (3, 2.5)),
    "simclr": ("SimCLR, two views", "simclr", 192, (6, 5)),
    "large": ("Training, 12 megapixels under `fast`", "train", 64, (4, 4)),
}


def open_by_hand(path):
    return Image.open(path).convert("RGB")


def write_mosaics(paths, folder, size=(4000, 3000), count=8):
    """Large files with a photograph's detail in every block, which enlarging a small one would lack."""
    (folder / "class").mkdir(parents=True)
    tiles = (open_by_hand(paths[index % len(paths)]).resize((500, 375)) for index in range(10**6))
    for number in range(count):
        mosaic = Image.new("RGB", size)
        for top in range(0, size[1], 375):
            for left in range(0, size[0], 500):
                mosaic.paste(next(tiles), (left, top))
        mosaic.save(folder / "class" / f"{number}.jpg", quality=90)
    return folder


def measure(case, folder, workers, rounds):
    _, recipe, images, _ = CASES[case]
    os.environ["TORCHVISION_NPU_PRECISION"] = "fast" if case == "large" else "match"
    with timing.running_as(timing.STOCK):
        others = peers.epochs(folder, recipe, images, workers)
    names = timing.STOCK, timing.OURS, timing.V2
    epochs = {name: timing.epoch_of(name, folder, recipe, images, workers) for name in names}
    seconds = timing.interleave(
        {**epochs, **{name: timing.as_pipeline(name, e) for name, e in others.items()}}, rounds
    )
    rate = images / statistics.median(seconds[timing.STOCK])
    return rate, {name: timing.speedup(times, seconds[timing.OURS]) for name, times in seconds.items()}


def print_differences(title, paths, names):
    resizers = peers.resizers()
    expected = np.stack([resizers[timing.STOCK](path) for path in paths]).astype(np.int16)
    for name in filter(resizers.__contains__, names):
        difference = np.abs(np.stack([resizers[name](path) for path in paths]) - expected)
        print(f"{title}, {name}: mean difference {difference.mean():.2f} levels, largest {difference.max()}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--workers", nargs="+", type=int, choices=(0, 2), default=[0, 2])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    paths = [path for path, _ in timing.image_folder(options.folder, None).samples]

    print(f"| Recipe | Workers | Stock images/s | Target | {' | '.join(PIPELINES)} |\n{'|---' * 9}|")
    charted = {}
    with tempfile.TemporaryDirectory() as scratch:
        for case in options.cases:
            title, _, _, targets = CASES[case]
            folder = write_mosaics(paths, Path(scratch)) if case == "large" else options.folder
            for workers in options.workers:
                rate, ratios = measure(case, folder, workers, options.rounds)
                cells = " | ".join(str(ratios.get(name, "")) for name in PIPELINES)
                print(f"| {title} | {workers} | {rate:.0f} | {targets[workers > 0]}x | {cells} |", flush=True)
                if workers and case in ("train", "eval", "simclr"):
                    names = timing.OURS, *PIPELINES[1:]
                    charted[title] = {name: 1 / ratios[name].median for name in names if name in ratios}
        print()
        if "large" in options.cases:
            os.environ["TORCHVISION_NPU_PRECISION"] = "fast"
            print_differences(
                "12 megapixels under fast", list(map(str, Path(scratch).rglob("*.jpg"))), [timing.OURS]
            )
            print_differences("Photographs under fast", paths, [timing.OURS])
    os.environ["TORCHVISION_NPU_PRECISION"] = "match"
    print_differences("Photographs", paths, (timing.OURS, *PIPELINES[1:]))
    if options.chart and charted:
        write_chart("Images a second, as a share of ours: on the CPU, with 2 workers", charted, options.chart)


if __name__ == "__main__":
    main()
