"""Each host kernel against stock, the Huffman floor, and where a training sample's time goes.

python benchmarks/kernels.py FOLDER
"""

import os
import statistics
import sys
import warnings
from pathlib import Path
from time import perf_counter

import torch
from PIL import Image
from torchvision.transforms import InterpolationMode
from torchvision.transforms import functional as F
from torchvision.transforms.v2 import functional as v2

import torchvision_npu
from torchvision_npu.cli import timing
from torchvision_npu.native import core

ROUNDS = 7
CORNERS = [[0, 0], [223, 0], [223, 223], [0, 223]], [[20, 9], [210, 30], [200, 215], [5, 190]]
KERNELS = {
    "resize": lambda image: F.resize(image, [160, 160]),
    "brightness": lambda image: F.adjust_brightness(image, 1.3),
    "contrast": lambda image: F.adjust_contrast(image, 1.3),
    "saturation": lambda image: F.adjust_saturation(image, 1.3),
    "hue": lambda image: F.adjust_hue(image, 0.1),
    "grayscale": lambda image: F.rgb_to_grayscale(image, 3),
    "posterize": lambda image: F.posterize(image, 4),
    "solarize": lambda image: F.solarize(image, 100),
    "invert": lambda image: F.invert(image),
    "autocontrast": lambda image: F.autocontrast(image),
    "equalize": lambda image: F.equalize(image),
    "sharpness": lambda image: F.adjust_sharpness(image, 1.3),
    "pad": lambda image: F.pad(image, 16),
    "blur 3": lambda image: F.gaussian_blur(image, 3),
    "blur 23": lambda image: F.gaussian_blur(image, 23, 2.0),
    "rotate, nearest": lambda image: F.rotate(image, 20),
    "affine, bilinear": lambda image: F.affine(image, 20, [3, 4], 1.1, [5, 0], InterpolationMode.BILINEAR),
    "rotate, bicubic": lambda image: F.rotate(image, 20, InterpolationMode.BICUBIC),
    "perspective": lambda image: F.perspective(image, *CORNERS),
}
TENSOR_SIDES = 32, 80, 224, 1024
TENSOR_KERNELS = {
    "resize": lambda x: v2.resize(x, x.shape[-1] * 2 // 3, antialias=True),
    "resize, bicubic": lambda x: v2.resize(
        x, x.shape[-1] * 2 // 3, InterpolationMode.BICUBIC, antialias=True
    ),
    "resize, v1": lambda x: F.resize(x, x.shape[-1] * 2 // 3, antialias=True),
    "resize, declined": lambda x: v2.resize(x, x.shape[-1] * 2 // 3, antialias=False),
    "pad": lambda x: v2.pad(x, [16], [123, 117, 104]),
    "brightness": lambda x: v2.adjust_brightness(x, 1.3),
    "contrast": lambda x: v2.adjust_contrast(x, 1.3),
    "saturation": lambda x: v2.adjust_saturation(x, 1.3),
    "hue": lambda x: v2.adjust_hue(x, 0.1),
    "convert": lambda x: v2.to_dtype(x, scale=True),
    "convert, normalize": lambda x: v2.normalize(v2.to_dtype(x, scale=True), [0.4] * 3, [0.2] * 3),
}


def decode(data: bytes, *region: int) -> object:
    return core.run(((("decode", data, 4, 1, False, *region),),))


def timed(pipeline, function, inputs):
    with timing.running_as(pipeline):
        for each in inputs[:16]:  # changing sides applies the patches anew, and unsettles the heap
            function(each)
        started = perf_counter()
        for each in inputs:
            function(each)
        return (perf_counter() - started) / len(inputs)


def compare_kernels(paths):
    """On images that the user opened, the worst case: the time includes taking the snapshot."""
    images = [Image.open(path).convert("RGB").resize((224, 224)) for path in paths[:40]]
    print("Kernel, then pil_to_tensor, on 224x224")
    for name, kernel in KERNELS.items():
        rounds = [
            [
                timed(who, lambda image, k=kernel: F.pil_to_tensor(k(image)), images)
                for who in (timing.STOCK, timing.OURS)
            ]
            for _ in range(ROUNDS)
        ]
        stock, ours = zip(*rounds)
        print(f"  {name:<18}{statistics.median(ours) * 1e6:>6.0f} us  {timing.speedup(stock, ours)}")


def compare_tensor_kernels(paths, threads):
    """Stock gets the same number of threads."""
    torch.set_num_threads(threads)
    print(f"Kernel on a channels-last uint8 tensor, with {threads} of torch's threads")
    print(" " * 20, *(f"{f'{side}x{side}':<22}" for side in TENSOR_SIDES))
    for name, kernel in TENSOR_KERNELS.items():
        speedups = []
        for side in TENSOR_SIDES:
            tensors = [
                F.pil_to_tensor(Image.open(path).convert("RGB").resize((side, side))) for path in paths[:8]
            ]
            tensors *= max(1, 1024 // side)
            rounds = [
                [timed(who, kernel, tensors) for who in (timing.STOCK, timing.OURS)] for _ in range(ROUNDS)
            ]
            speedups.append(f"{timing.speedup(*zip(*rounds))!s:<22}")
        print(f"  {name:<18}", *speedups)
    torch.set_num_threads(1)


def pillow_at_an_eighth(path):
    """libjpeg-turbo's Huffman decoder, with next to nothing after it."""
    image = Image.open(path)
    image.draft("RGB", (1, 1))
    image.load()


def show_floor(paths):
    files = [(Path(path).read_bytes(), *Image.open(path).size) for path in paths]
    jobs = {
        "Huffman alone, ours": (lambda file: decode(file[0], 0, file[2] - 1, 1, 1), files),
        "whole decode, ours": (lambda file: decode(file[0], 0, 0, *file[1:]), files),
        "Pillow at 1/8 scale": (pillow_at_an_eighth, paths),
        "whole decode, Pillow": (lambda path: Image.open(path).load(), paths),
    }
    rounds = [[timed(timing.STOCK, *job) for job in jobs.values()] for _ in range(ROUNDS)]
    print("Decoding a whole file")
    for name, times in zip(jobs, zip(*rounds)):
        print("  {:<22}{:>6.0f} us ({:.0f}-{:.0f})".format(name, *(t * 1e6 for t in timing.Spread.of(times))))


def show_sample(folder, images=3200):
    epoch = timing.epoch_of(timing.OURS, folder, "train", images, 0)
    with torchvision_npu.profile() as profile:
        (total,) = timing.interleave({timing.OURS: epoch}, 1)[timing.OURS]
    parts = {row.operation: row.seconds / row.calls for row in profile.rows if row.seconds}
    parts["the rest"] = total / images - sum(parts.values())
    print(
        "A training sample",
        *(f"  {name:<12}{seconds * 1e6:>6.0f} us" for name, seconds in parts.items()),
        sep="\n",
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    root = Path(sys.argv[1])
    photographs = [path for path, _ in timing.image_folder(root, None).samples]
    show_floor(photographs)
    show_sample(root)
    compare_kernels(photographs)
    for threads in sorted({1, os.cpu_count() or 1}):
        compare_tensor_kernels(photographs, threads)
