"""Large pictures in each format: speed and pixels beside other libraries, and memory at 100 megapixels.

python benchmarks/large_pictures.py FOLDER [peers] [memory] [--pillow-simd ITS_INSTALL_FOLDER]

The job is a file to its RGB array, with the shorter side resized to 512 by a bilinear filter that
antialiases, or the nearest thing that a library has. Each library has a process and one thread, and they
take turns. Those that are not installed are left out. Pillow-SIMD replaces Pillow, so give it a folder:
pip install --target ITS_INSTALL_FOLDER pillow-simd.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Callable

import numpy as np

SIZE = 682, 512  # of a 4:3 picture
Job = Callable[[str], Any]


def pillow() -> Job:
    from PIL import Image

    Image.MAX_IMAGE_PIXELS = None
    return lambda path: np.array(Image.open(path).convert("RGB").resize(SIZE, Image.Resampling.BILINEAR))


def plugin() -> Job:
    import torch
    import torchvision

    import torchvision_npu  # noqa: F401

    torch.set_num_threads(1)
    torchvision.set_image_backend("npu")
    return pillow()


def opencv() -> Job:
    import cv2

    cv2.setNumThreads(1)
    return lambda path: cv2.resize(cv2.imread(path, cv2.IMREAD_COLOR_RGB), SIZE, interpolation=cv2.INTER_AREA)


def vips() -> Job:
    import pyvips

    pyvips.concurrency_set(1)
    pyvips.cache_set_max(0)

    def job(path: str) -> Any:
        image = pyvips.Image.new_from_file(path, access="sequential")[:3]
        return image.resize(SIZE[0] / image.width, vscale=SIZE[1] / image.height, kernel="linear").numpy()

    return job


def torchcodec() -> Job:
    import torch
    from torchcodec.decoders import decode_image
    from torchvision.transforms.v2.functional import resize

    torch.set_num_threads(1)
    return lambda path: resize(decode_image(path), list(SIZE[::-1])).permute(1, 2, 0).numpy()


# The module that it needs, and what makes its job.
LIBRARIES = {
    "Pillow": ("PIL", pillow),
    "torchvision_npu": ("torchvision_npu", plugin),
    "OpenCV": ("cv2", opencv),
    "pyvips": ("pyvips", vips),
    "Pillow-SIMD": ("PIL", pillow),
    "TorchCodec": ("torchcodec", torchcodec),
}


def serve(name: str, folder: str | None, pipe: Any) -> None:
    sys.path[:0] = [folder] if name == "Pillow-SIMD" and folder else []
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:1])
    job = LIBRARIES[name][1]()
    while paths := pipe.recv():
        started = time.perf_counter()
        arrays = list(map(job, paths))
        pipe.send(((time.perf_counter() - started) / len(paths), np.stack(arrays)))


def peers(options: argparse.Namespace, files: dict[str, list[str]]) -> None:
    names = [name for name, (module, _) in LIBRARIES.items() if find_spec(module)]
    names = [name for name in names if name != "Pillow-SIMD" or options.pillow_simd]
    context, pipes = multiprocessing.get_context("spawn"), {}
    with ExitStack() as stack:
        for name in names:
            pipes[name], theirs = context.Pipe()
            context.Process(target=serve, args=(name, options.pillow_simd, theirs)).start()
            theirs.close()
            stack.callback(pipes[name].send, None)

        def turn(name: str, paths: list[str]) -> tuple[float, Any]:
            pipes[name].send(paths)
            return pipes[name].recv()

        print(f"| Format | Pillow, ms | {' | '.join(names[1:])} |\n{'|---' * (len(names) + 1)}|")
        differences: dict[str, list[Any]] = {name: [] for name in names[1:]}
        for kind, paths in files.items():
            expected = turn("Pillow", paths)[1].astype(int)
            for name, found in differences.items():
                found.append(abs(turn(name, paths)[1] - expected))
            rounds = [[turn(name, paths)[0] for name in names] for _ in range(7)]
            ratios = list(zip(*([stock / other for other in others] for stock, *others in rounds)))
            cells = [f"{statistics.median(it):.2f}x ({min(it):.2f}-{max(it):.2f})" for it in ratios]
            print(f"| {kind} | {statistics.median(it[0] for it in rounds) * 1e3:.0f} | {' | '.join(cells)} |")
        cells = [f"{np.mean(found):.2f}, {np.max(found)}" for found in differences.values()]
        print(f"| Levels from Pillow: mean, largest | | {' | '.join(cells)} |")


def print_rise(name: str, small: str, large: str) -> None:
    def megabytes(field: str) -> int:
        return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) // 1024

    job = LIBRARIES[name][1]()
    job(small)
    idle = megabytes("VmRSS")
    job(large)
    print(megabytes("VmHWM") - idle)


def memory(options: argparse.Namespace, files: dict[str, list[str]]) -> None:
    from PIL import Image
    from workloads.layouts import FORMATS

    print("| Format | Pillow, MB | torchvision_npu, MB |\n|---|---|---|")
    for kind, (small, *_) in files.items():
        large = str(Path(small).with_stem("large"))
        quickly = {**FORMATS[kind][2], "compress_level": 1, "method": 0, "quality": 20}  # WebP holds no more
        Image.fromarray(np.tile(np.array(Image.open(small)), (9, 7, 1))[:10_000, :10_000]).save(
            large, **quickly
        )
        calls = (f"from large_pictures import *; print_rise{name, small, large}" for name in [*LIBRARIES][:2])
        here = Path(__file__).parent
        rises = [int(subprocess.check_output([sys.executable, "-c", call], cwd=here)) for call in calls]
        print(f"| {kind} | {rises[0]} | {rises[1]} |", flush=True)


def main() -> None:
    from workloads import layouts

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", default=["peers", "memory"])
    parser.add_argument("--pillow-simd", metavar="FOLDER")
    options, files = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as scratch:
        for kind in layouts.FORMATS:
            (root := Path(scratch, kind)).mkdir()
            layouts.mosaics(kind, layouts.choose_photographs(options.folder, 36), root)
            files[kind] = [path for path, _ in layouts.labelled_files(root) if not os.path.islink(path)]
        for part in options.parts:
            {"peers": peers, "memory": memory}[part](options, files)


if __name__ == "__main__":
    main()
