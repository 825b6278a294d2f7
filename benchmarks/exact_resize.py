"""The exact resize of one training batch on a device, with reduced-precision products off and on.

    python benchmarks/exact_resize.py FOLDER --device cuda    TF32
    python benchmarks/exact_resize.py FOLDER --device npu     HF32

The pictures are decoded by Pillow and uploaded first, so only the resize is compared and timed. torch's own
resize, one picture at a time, stands beside it. The exit status is 1 if any value differs from Pillow's.
"""

from __future__ import annotations

import argparse
import sys
from functools import reduce
from pathlib import Path
from time import perf_counter

import torch
from PIL import Image
from torchvision.datasets import ImageFolder
from torchvision.transforms import RandomResizedCrop
from torchvision.transforms import functional as F

from torchvision_npu.cli import timing
from torchvision_npu.loader.device import chunks
from torchvision_npu.loader.device.resize import ExactResize, Stack, StackShape, Weights, taken_from
from torchvision_npu.records.steps import Crop, Resize

SIDE = 224


def exact_resize(pictures, boxes, device):
    """Returns a function that resizes them. A worker has done the rest beforehand."""
    step, whole = Resize(SIDE, SIDE, "bilinear"), Crop(SIDE, SIDE, 0, 0)
    resizes = [
        ExactResize.of(Crop(height, width, top, left), step, whole) for top, left, height, width in boxes
    ]
    stacks = []
    for numbers in chunks.chunked([[each.shape] for each in resizes]):
        members = [resizes[number] for number in numbers]
        shape = reduce(StackShape.joined, (each.shape for each in members))
        slots = {number: each.slot(at) for at, (number, each) in enumerate(zip(numbers, members))}
        stacks.append((shape, slots, Weights(*(each.to(device) for each in Weights.of(members, shape)))))

    def run():
        results = {}
        for shape, slots, weights in stacks:
            stack = Stack(shape, device)
            for number, slot in slots.items():
                stack.put(pictures[number], slot)
            resized = stack.resized(weights, clips=False)
            results.update({number: taken_from(resized, slot) for number, slot in slots.items()})
        return torch.cat([results[number] for number in range(len(pictures))])

    return run


def allow_reduced_precision(device, allowed):
    if device.type == "npu":
        torch.npu.matmul.allow_hf32 = allowed
    else:
        torch.backends.cuda.matmul.allow_tf32 = allowed


def main(arguments=None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="an ImageFolder of photographs")
    parser.add_argument("--device", choices=("cuda", "npu"), default="cuda")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=21)
    options = parser.parse_args(arguments)
    if options.device == "npu":
        import torch_npu  # noqa: F401
    device = torch.device(options.device)

    torch.manual_seed(0)
    samples, crop = ImageFolder(options.folder).samples, RandomResizedCrop(SIDE)
    images = [Image.open(samples[at % len(samples)][0]).convert("RGB") for at in range(options.batch)]
    boxes = [crop.get_params(image, crop.scale, crop.ratio) for image in images]
    pictures = [F.pil_to_tensor(image).contiguous()[None].to(device) for image in images]

    def one_at_a_time(inputs):
        return [F.resized_crop(each, *box, [SIDE, SIDE], antialias=True) for each, box in zip(inputs, boxes)]

    expected = torch.stack([F.pil_to_tensor(image) for image in one_at_a_time(images)])
    exact = exact_resize(pictures, boxes, device)
    ways = {
        "exact, float32": (exact, False),
        "exact, TF32 or HF32": (exact, True),
        "torch's resize": (lambda: torch.cat(one_at_a_time(pictures)), False),
    }
    seconds, differing = {name: [] for name in ways}, {}
    for _ in range(options.rounds + 1):
        for name, (run, is_reduced) in ways.items():
            allow_reduced_precision(device, is_reduced)
            started = perf_counter()
            timing.wait_for(batch := run())
            seconds[name].append(perf_counter() - started)
            differing[name] = (batch.cpu() != expected).sum().item()

    print(f"{'':<22}{'values that differ':>19}  ms for {options.batch} pictures (lowest-highest)")
    for name, (_, *times) in seconds.items():
        spread = timing.Spread.of([1e3 * each for each in times])
        print("{:<22}{:>19}  {:.2f} ({:.2f}-{:.2f})".format(name, differing[name], *spread))
    return int(any(count for name, count in differing.items() if name.startswith("exact")))


if __name__ == "__main__":
    sys.exit(main())
