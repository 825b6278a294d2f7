"""Peak memory against stock, growth with image area and dataset size, a long run, and the import's cost.

python benchmarks/memory.py FOLDER [peak] [growth] [long] [import]
"""

import compileall
import contextlib
import multiprocessing
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from time import perf_counter

import torch
from recipes import open_by_hand, write_mosaics

import torchvision_npu
from torchvision_npu.cli import timing
from torchvision_npu.cli.recipes import recipe


def megabytes(field, pid="self", file="status"):
    return (
        int(re.search(rf"^{field}:\s+(\d+)", Path(f"/proc/{pid}/{file}").read_text(), re.M).group(1)) / 1024
    )


def one_epoch(pipeline, folder, images, workers):
    """Seconds, peak megabytes, and the peak's rise over the idle process. Workers count by their share."""
    warnings.simplefilter("ignore")
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    epoch = timing.epoch_of(pipeline, folder, "train", images, workers)
    idle, peak, started = megabytes("VmRSS"), 0, perf_counter()
    for _ in epoch():
        if workers:
            pids = "self", *(child.pid for child in multiprocessing.active_children())
            peak = max(peak, sum(megabytes("Pss", pid, "smaps_rollup") for pid in pids))
    peak = peak or megabytes("VmHWM")
    return perf_counter() - started, peak, peak - idle


def in_fresh_process(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(one_epoch, *arguments).result()


def peak(folder, paths):
    for workers in 0, 2:
        stock, ours = (in_fresh_process(who, folder, 832, workers)[1] for who in (timing.STOCK, timing.OURS))
        print(
            f"Peak memory, {workers} workers: stock {stock:.0f} MB, ours {ours:.0f} MB, {ours / stock:.2f}x"
        )


def growth(folder, paths):
    with tempfile.TemporaryDirectory() as scratch:
        small = write_mosaics(paths, Path(scratch, "small"), (500, 375), 160)
        large = write_mosaics(paths, Path(scratch, "large"), (1581, 1186), 16)
        for title, root, images in (
            ("usual", small, 640),
            ("10x area", large, 640),
            ("10x images", small, 6400),
        ):
            seconds, _, rise = in_fresh_process(timing.OURS, root, images, 0)
            print(f"{title:<12}{seconds:>6.2f} s, memory rises by {rise:.0f} MB")


def long(folder, paths, loads=100_000):
    """Mixed kinds of small files, 1% of them corrupt."""
    rng, transform = random.Random(0), recipe("train")
    with tempfile.TemporaryDirectory() as scratch, timing.running_as(timing.OURS):
        files = [Path(scratch, f"{number}.jpg") for number in range(200)]
        for number, file in enumerate(files):
            image = (
                open_by_hand(paths[number % len(paths)]).reduce(4).convert(rng.choice(("RGB", "RGB", "L")))
            )
            image.save(file, rng.choice(("JPEG",) * 9 + ("PNG",)), progressive=rng.random() < 0.1)
        files[0].write_bytes(files[0].read_bytes()[:900])
        files[1].write_bytes(rng.randbytes(900))
        for count in range(1, loads + 1):
            with contextlib.suppress(OSError):
                transform(torchvision_npu.open_image(rng.choice(files)))
            if count % (loads // 5) == 0:
                opened, threads = (len(os.listdir(f"/proc/self/{name}")) for name in ("fd", "task"))
                print(
                    f"{count:>7} loads: {megabytes('VmRSS'):.1f} MB, {opened} open files, {threads} threads"
                )


def import_time(folder, paths):
    # pip compiles an installed package. A checkout under PYTHONDONTWRITEBYTECODE is compiled at each import.
    compileall.compile_dir(Path(torchvision_npu.__file__).parent, quiet=1)
    # torch's import leaves a full garbage collection due, which would fall on whatever ran next.
    script = (
        "import gc, time, torchvision; gc.collect(); t = time.time(); "
        "import torchvision_npu; print(time.time() - t)"
    )
    times = [float(subprocess.check_output([sys.executable, "-c", script])) * 1e3 for _ in range(5)]
    print(
        f"Import after torchvision's: {statistics.median(times):.0f} ms ({min(times):.0f}-{max(times):.0f})"
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    parts = {"peak": peak, "growth": growth, "long": long, "import": import_time}
    root = Path(sys.argv[1])
    for name in sys.argv[2:] or parts:
        parts[name](root, [path for path, _ in timing.image_folder(root, None).samples])
