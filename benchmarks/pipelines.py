"""Real input pipelines, unedited, as ratios to the same script on stock torchvision.

python benchmarks/pipelines.py FOLDER_OF_PHOTOGRAPHS [ROW ...]

Each row runs in two new processes, one of which never imports torchvision_npu. They take turns,
on one thread. A first epoch warms up, and must give identical batches. A ROW may be a pattern, as 'timm-*'.
"""

from __future__ import annotations

import argparse
import fnmatch
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from workloads import WORKLOADS, layouts
from workloads.runner import script_process

# What the plugin may add once, whatever the data: its code, and the self-check's leavings.
FIXED_MEGABYTES = 5
MOST_PAGE_FAULTS = 0.2  # with workers, after the first epoch, over stock's


class Benchmark(NamedTuple):
    target: float  # with no workers
    batch_size: int = 32
    batches: int = 6  # in an epoch; even, to load two workers alike
    limits_memory: bool = False
    cores: int = 1  # without workers
    with_workers: float = 1  # the target with two
    most_memory: float = 1.25  # with workers, over stock's


_DETECTION_BATCH_SIZES = {"hflip": 16, "multiscale": 4, "lsj": 2, "ssd": 4, "ssdlite": 16}
_DIFFUSION_TARGETS = {"png": 3, "rgba": 3, "progressive": 2.3, "webp": 1.8}
ROWS = {
    "image-folder": Benchmark(4.5),
    "open": Benchmark(4),
    "open-stack": Benchmark(3.4, with_workers=3.2),
    "open-mixup": Benchmark(2.2, batches=4),
    "coco-captions": Benchmark(2.9),
    "hf-datasets": Benchmark(3.2, batches=4),
    "webdataset": Benchmark(3.6, batches=4),
    "stateful": Benchmark(2.7),
    "timm-train": Benchmark(3.2, batches=4),
    "timm-randaugment": Benchmark(2.7, batches=4),
    "timm-eval": Benchmark(3.3, batches=4),
    "dino": Benchmark(3.5, 8, 4),
    "decode-image": Benchmark(1.5),
    "torchcodec": Benchmark(1.5),
    "clip-torchvision": Benchmark(1.6, 16),
    "qwen2vl-large": Benchmark(3.2, 2, 8, limits_memory=True, with_workers=3.5),
    "qwen2vl": Benchmark(3, 8, limits_memory=True, with_workers=2.8),
    "qwen2vl-pil": Benchmark(2.5, 2, 4),
    "internvl-tiles": Benchmark(3, 2, 8, limits_memory=True, with_workers=3.2),
    "siglip": Benchmark(2.8, 16, limits_memory=True, with_workers=2.8),
    "qwen3vl-video": Benchmark(2.5, 1, 8, limits_memory=True, with_workers=2.5),
    "gray": Benchmark(2.5, batches=8),
    "voc": Benchmark(2.5, 8, 4),
    **{
        f"detection-{recipe}-{kind}": Benchmark(1.5, batch_size)
        for recipe, batch_size in _DETECTION_BATCH_SIZES.items()
        for kind in ("pil", "tensor")
    },
    "detr-in-collate": Benchmark(1, 4, 4, with_workers=2.8, most_memory=1.5),
    "clip-720p": Benchmark(1, 1, 12, with_workers=4.5),
    "diffusion-jpeg": Benchmark(3.5, 4, 4, with_workers=2.8),
    **{f"diffusion-{kind}": Benchmark(target, 4, 4) for kind, target in _DIFFUSION_TARGETS.items()},
    "thumbnail": Benchmark(2.2, 4, 4),
    "rgba-on-white": Benchmark(2.8, 2, 4),
    "rgba-budget": Benchmark(1, 2, 4),
    "tiles": Benchmark(1.5, 1, 4),
    "video-normalize": Benchmark(0.95, 2, 4, cores=2),
    "video-resize": Benchmark(0.95, 2, 4, cores=2),
    "every-pixel-array": Benchmark(1, batches=4, limits_memory=True),
    "every-pixel-draw": Benchmark(1, batches=4, limits_memory=True),
    "sizes": Benchmark(1, batches=64, limits_memory=True),
    "32x32-files": Benchmark(1, batches=20),
    "32x32-arrays": Benchmark(2, batches=30),
    "tiny-tensors": Benchmark(1, batches=30),
    "declined-tensors": Benchmark(1, batches=30),
    "small-rgba": Benchmark(1, batches=10),
}


class Result(NamedTuple):
    stock_rate: float  # images a second
    ratios: list[float]  # round by round, so that a slow moment of the machine cancels
    megabytes: list[float]  # the rise to the peak: stock's, then ours
    page_faults: float  # over stock's
    peak_memory: float  # of all processes, over stock's

    def __str__(self) -> str:
        return f"{statistics.median(self.ratios):.2f}x ({min(self.ratios):.2f}-{max(self.ratios):.2f})"


def measure(name: str, options: argparse.Namespace) -> Iterator[tuple[int, Result]]:
    row = ROWS[name]
    images = row.batch_size * row.batches * options.scale
    clock = time.process_time if options.cpu_time else time.perf_counter
    baseline = script_process(bool(options.against), options.against)
    with tempfile.TemporaryDirectory() as root, baseline as stock, script_process(True) as ours:

        def both(*call: Any) -> list[Any]:
            return [future.result() for future in (stock(*call), ours(*call))]

        def one_round(seed: int, workers: int) -> list[float]:
            """Without workers they take turns at each batch, on one core, so both meet the same noise."""
            cores = os.sched_getaffinity(0)
            both("begin_epoch", seed, cores if workers else set(sorted(cores)[: row.cores]))
            turns = [None] if workers else [1] * (row.batches * options.scale - 1) + [None]
            times = [[script("seconds", turn, clock).result() for script in (stock, ours)] for turn in turns]
            both("begin_epoch", seed, cores)
            return [sum(column) for column in zip(*times)]

        WORKLOADS[name].layout(layouts.choose_photographs(options.folder, images), Path(root))
        for workers in options.workers:
            both("make_loader", name, Path(root), row.batch_size, workers)
            expected, actual = both("digests")
            if actual != expected:
                sys.exit(f"{name}, with {workers} workers: the batches or the random state are not stock's")
            faults_before = both("page_faults")
            rounds = [one_round(seed, workers) for seed in range(1, options.rounds + 1)]
            faults = [now - before for now, before in zip(both("page_faults"), faults_before)]
            rate = images / statistics.median(slow for slow, _ in rounds)
            ratios, rise = [slow / fast for slow, fast in rounds], both("memory_rise")
            peaks = [script("peak_megabytes").result() for script in (stock, ours)] if workers else [1, 1]
            yield workers, Result(rate, ratios, rise, faults[1] / max(faults[0], 1), peaks[1] / peaks[0])
        if options.profile:
            print(f"\n{name}:\n{ours('profile').result()}\n", file=sys.stderr)


def verdict(result: Result, target: float, excesses: dict[str, bool]) -> str:
    if statistics.median(result.ratios) < target:
        return f"{target:.1f}x: {'in some rounds' if max(result.ratios) >= target else 'no'}"
    exceeded = [name for name, is_exceeded in excesses.items() if is_exceeded]
    return f"{target:.1f}x: yes{''.join(f', but {name}' for name in exceeded)}"


def cells_alone(row: Benchmark, result: Result) -> list[str]:
    stock, ours = result.megabytes
    met = verdict(result, row.target, {"memory": row.limits_memory and ours > stock + FIXED_MEGABYTES})
    return [f"{result.stock_rate:.0f}", str(result), f"{stock:.0f}, {ours:.0f}", met]


def cells_with_workers(row: Benchmark, result: Result) -> list[str]:
    faults, memory = result.page_faults, result.peak_memory
    excesses = {"faults": faults > MOST_PAGE_FAULTS, "memory": memory > row.most_memory}
    return [str(result), f"{faults:.2f}x", f"{memory:.2f}x", verdict(result, row.with_workers, excesses)]


def cells(name: str, results: dict[int, Result]) -> list[str]:
    alone = cells_alone(ROWS[name], results[0]) if 0 in results else [""] * 4
    with_workers = cells_with_workers(ROWS[name], results[2]) if 2 in results else [""] * 4
    return [name, *alone, *with_workers]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=f"rows: {' '.join(ROWS)}", formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("rows", nargs="*", default=["*"], metavar="ROW")
    parser.add_argument("--workers", nargs="+", type=int, choices=(0, 2), default=[0, 2])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--scale", type=int, default=1, help="makes each epoch so many times longer")
    parser.add_argument("--cpu-time", action="store_true", help="steadier on a busy machine; no workers")
    parser.add_argument(
        "--against", type=lambda path: Path(path).resolve(), help="in stock's place, the build in this folder"
    )
    parser.add_argument("--profile", action="store_true", help="also show what ran where")
    options = parser.parse_args()
    if min(options.rounds, options.scale) < 1:
        parser.error("--rounds and --scale must be 1 or more")
    for pattern in options.rows:
        if not fnmatch.filter(ROWS, pattern):
            parser.error(f"no row matches {pattern!r}; --help lists them")
    try:
        layouts.choose_photographs(options.folder, 1)
    except FileNotFoundError as error:
        parser.error(str(error))
    options.rows = [name for name in ROWS if any(fnmatch.fnmatch(name, it) for it in options.rows)]
    options.workers = [0] if options.cpu_time else sorted(set(options.workers))
    return options


def main() -> None:
    options = parse_arguments()
    if "torchvision_npu" in sys.modules:
        sys.exit("Unset TORCHVISION_NPU_ENABLE: one side must run on stock.")
    del sys.path[0]  # transformers would take our kernels.py for a package of that name
    print("| Pipeline | Stock images/s | No workers | Added MB: stock, ours | Target ", end="")
    print("| 2 workers | Page faults | Peak memory | Target |")
    print(f"{'|---' * 9}|", flush=True)
    for name in options.rows:
        print(f"| {' | '.join(cells(name, dict(measure(name, options))))} |", flush=True)


if __name__ == "__main__":
    main()
