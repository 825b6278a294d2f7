"""Measures the host's constants in `loader/device/place.py`. It needs no device.

    python benchmarks/placement.py FOLDER

Each is the CPU time of one job over the folder's JPEG files, divided by their bytes or pixels. The last
constant there, a launch, comes from `benchmarks/dvpp_overhead.py FOLDER`.
"""

from __future__ import annotations

import argparse
import math
from pathlib import Path
from time import thread_time

import torch
from torchvision.transforms import RandomResizedCrop

from torchvision_npu.cli import timing
from torchvision_npu.engines.host.run import run_alone
from torchvision_npu.loader.device import place
from torchvision_npu.native import core
from torchvision_npu.records import steps
from torchvision_npu.records.program import Program
from torchvision_npu.records.source import Source
from torchvision_npu.sources import jpeg_header as jpeg
from torchvision_npu.sources.jpeg import JpegSource
from torchvision_npu.sources.pixels import PixelSource

RESIZE = steps.Resize(224, 224, "bilinear")


def nanoseconds(job, inputs):
    started = thread_time()
    for each in inputs:
        job(*each)
    return (thread_time() - started) * 1e9


def training_crop(size):
    crop = RandomResizedCrop(224)
    top, left, height, width = crop.get_params(torch.empty(3, *size, device="meta"), crop.scale, crop.ratio)
    return steps.Crop(height, width, top, left)


def one_round(files):
    crops = [(file, training_crop(file.size)) for file in files]
    decode = lambda file, crop: render(JpegSource(file), (crop,))  # noqa: E731
    pictures = [(PixelSource(decode(*each)), (RESIZE,)) for each in crops]
    # Reaching the last pixel takes all of the Huffman decoding and next to nothing else.
    huffman = nanoseconds(decode, [(file, steps.Crop(1, 1, file.size[0] - 1, 0)) for file in files])
    check = nanoseconds(core.check_scan, [(file.data,) for file in files])
    nbytes, pixels = sum(len(file.data) for file in files), sum(math.prod(file.size) for file in files)
    return {
        "_HUFFMAN_PER_BYTE": huffman / nbytes,
        "_CHECK_PER_BYTE": check / nbytes,
        "_DECODE_PER_PIXEL": (nanoseconds(decode, crops) - huffman) / pixels,
        "_STEP_PER_PIXEL": nanoseconds(render, pictures) / sum(crop.height * crop.width for _, crop in crops),
    }


def render(source: Source, pixel_steps: steps.Steps) -> object:
    return run_alone(Program(source, pixel_steps))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="an ImageFolder of baseline JPEG photographs")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    paths = [path for path, _ in timing.image_folder(options.folder, None).samples[:1000]]
    files = [jpeg.parse(Path(path).read_bytes(), path) for path in paths]
    torch.manual_seed(0)
    rounds = [one_round(files) for _ in range(options.rounds)]
    print(f"{'ns':<20}{'in use':>7}  measured (lowest-highest)")
    for name in rounds[0]:
        spread = timing.Spread.of([each[name] for each in rounds])
        print("{:<20}{:>7}  {:.2f} ({:.2f}-{:.2f})".format(name, getattr(place, name), *spread))


if __name__ == "__main__":
    main()
