"""Measures video reading on the host, under the real qwen-vl-utils and alone.

    python benchmarks/video.py PHOTOS [--against CHECKOUT] [--old-torchvision FOLDER]

It needs qwen-vl-utils, TorchCodec and transformers. Exits with status 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import math
import multiprocessing
import statistics
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, Callable, NamedTuple

import video_clips
from video_jobs import Measurement, loader, measure, one_frame, preload, qwen, start, whole

ROOT = Path(__file__).resolve().parent.parent


class Run(NamedTuple):
    setup: str
    job: Callable[..., Any]
    clip: str
    argument: Any


class Ratio(NamedTuple):
    label: str
    run: Run
    over: Run
    field: str
    least: float = 0
    most: float = math.inf


def ratios() -> list[Ratio]:
    ours, codec = Run("ours", qwen, "short", "torchvision"), Run("ours", qwen, "short", "torchcodec")
    old, ours_on_old = ours._replace(setup="old"), ours._replace(setup="ours on old")
    other, clip = ours._replace(setup="other"), Run("ours", whole, "short", "torchvision")
    rows = []
    for field, what in ("cpu_seconds", "CPU time"), ("megabytes", "rise in memory"):
        rows += [
            Ratio(f"qwen-vl-utils, `read_video` over TorchCodec: {what}", ours, codec, field, most=1),
            Ratio(f"The same in the other checkout: {what}", other, codec, field),
            Ratio(f"The same with torchvision 0.25's own reader: {what}", old, codec, field),
            Ratio(f"The same with this package on torchvision 0.25: {what}", ours_on_old, codec, field),
        ]
    loop, batches = Run("stock", loader, "short", "pyav"), Run("ours", loader, "short", "torchvision")
    far, near = (Run("ours", one_frame, "episodes", index) for index in (29_990, 10))
    long, elsewhere = ours._replace(clip="long"), {"setup": "other"}
    return [
        *rows,
        Ratio("2 minutes over 10 seconds: rise in memory, less packets", long, ours, "megabytes", most=1.25),
        Ratio("Qwen3-VL with 2 workers: speed over stock with a PyAV loop", loop, batches, "seconds", 1.8),
        Ratio("Frame 29,990 over frame 10: time", far, near, "seconds", most=3),
        Ratio(
            "The same in the other checkout", far._replace(**elsewhere), near._replace(**elsewhere), "seconds"
        ),
        Ratio(
            "The whole clip: time over the other checkout's",
            clip,
            clip._replace(**elsewhere),
            "seconds",
            most=1,
        ),
        Ratio(
            "The whole clip: time over TorchCodec's", clip, clip._replace(argument="torchcodec"), "seconds"
        ),
    ]


def measure_all(
    runs: list[Run], setups: dict[str, Any], clips: video_clips.Clips, rounds: int
) -> dict[Run, list[Measurement]]:
    spawning = multiprocessing.get_context("spawn")
    processes = {name: ProcessPoolExecutor(1, spawning, start, setup) for name, setup in setups.items()}
    qwen3 = "transformers.models.qwen3_vl.video_processing_qwen3_vl"
    modules = {"ours": [qwen3, "torchcodec.decoders"], "stock": [qwen3]}
    for loading in [process.submit(preload, *modules.get(name, ())) for name, process in processes.items()]:
        loading.result()
    results = defaultdict(list)
    for turn in range(rounds):
        for run in runs[:: -1 if turn % 2 else 1]:
            job = processes[run.setup].submit(
                measure, run.job, clips.tiny, getattr(clips, run.clip), run.argument
            )
            results[run].append(job.result())
    for process in processes.values():
        process.shutdown()
    return results


def differing(results: dict[Run, list[Measurement]]) -> list[Run]:
    """Runs whose values are not those of the first run of the same job."""
    first: dict[Any, str] = {}
    return [
        run
        for run, found in results.items()
        for key in [(run.job, run.clip, run.job is one_frame and run.argument)]
        if {each.digest for each in found} != {first.setdefault(key, found[0].digest)}
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photos", type=Path, help="a folder of photographs")
    parser.add_argument("--against", type=Path, help="another built checkout, to compare with")
    parser.add_argument(
        "--old-torchvision", type=Path, help="a folder in which torchvision 0.25 is installed"
    )
    parser.add_argument("--clips", type=Path, help="a folder that keeps the clips for later runs")
    parser.add_argument("--height", type=int, default=720)
    parser.add_argument("--rounds", type=int, default=4)
    options = parser.parse_args()
    setups = {"ours": (ROOT, None), "stock": (None, None)}
    if options.against:
        setups["other"] = options.against.resolve(), None
    if old := options.old_torchvision:
        setups.update({"old": (None, old), "ours on old": (ROOT, old)})
    rows = [row for row in ratios() if {row.run.setup, row.over.setup} <= setups.keys()]
    runs = list(dict.fromkeys(run for row in rows for run in (row.run, row.over)))
    with tempfile.TemporaryDirectory() as folder:
        clips = video_clips.made(options.photos, options.clips or Path(folder), options.height)
        packets = {name: Path(path).stat().st_size / 2**20 for name, path in clips._asdict().items()}
        results = measure_all(runs, setups, clips, options.rounds)

    print(f"{packets['short'] * 0.8 * 2**20 / 1e6:.1f} Mbit/s\n\n{'':<52}{'seconds':>9}{'CPU':>9}{'MiB':>7}")
    for run, found in results.items():
        seconds, cpu_seconds, rise = (statistics.median(values) for values in list(zip(*found))[:3])
        name = f"{run.setup}: {run.job.__name__}({run.clip}, {run.argument})"
        print(f"{name:<52}{seconds:>9.3f}{cpu_seconds:>9.3f}{rise:>7.0f}")

    print("\n| Job | Ratio | Target |\n|---|---|---|")
    missed = False
    for row in rows:
        less = [packets[run.clip] * (row.run.clip == "long") for run in (row.run, row.over)]
        values = [
            (getattr(mine, row.field) - less[0]) / (getattr(theirs, row.field) - less[1])
            for mine, theirs in zip(results[row.run], results[row.over])
        ]
        median = statistics.median(values)
        target = f"{row.least} or more" if row.least else f"{row.most} or less" if row.most < math.inf else ""
        missed |= (is_missed := not row.least <= median <= row.most)
        spread = f"{median:.2f} ({min(values):.2f}-{max(values):.2f})"
        print(f"| {row.label} | {spread} | {target}{', MISSED' * is_missed} |")
    wrong = differing(results)
    print("\nAll frames are identical." if not wrong else f"\nThese runs gave other values: {wrong}")
    return int(missed or bool(wrong))


if __name__ == "__main__":
    sys.exit(main())
