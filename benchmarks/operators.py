"""The operators' memory, host waits and speed, against their targets. Exits with 1 if one is missed.

python benchmarks/operators.py                  times and memory of the torch kernels on the CPU
test/simulate python benchmarks/operators.py    device memory and host waits; no times
"""

from __future__ import annotations

import argparse
import ctypes
import os
import statistics
import sys
from collections.abc import Iterator
from functools import partial
from itertools import accumulate
from time import perf_counter
from typing import Any, Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from torchvision_npu.ops import deformable_aggregation
from torchvision_npu.ops._detection import PORTABLE

SIMULATED = "NPU_SIMULATOR_BUILD" in os.environ
DEVICE = "npu" if SIMULATED else "cpu"
SCALES = (64, 176), (32, 88), (16, 44), (8, 22)

Line = tuple[str, bool]  # the text, and whether its targets are met


def footprint(call: Callable[[], Any]) -> tuple[float, int | None]:
    """The peak in MB beyond the inputs, result included, and on the device the number of host waits."""
    if SIMULATED:
        import npu_simulator

        npu_simulator.reset()
        before = npu_simulator.counters().live_bytes
        call()
        after = npu_simulator.counters()
        return (after.peak_bytes - before) / 1e6, sum(after.synchronizations.values())
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        call()
    changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in changes)) / 1e6, None


def within(name: str, call: Callable[[], Any], megabytes: int, waits: int) -> Line:
    peak, waited = footprint(call)
    text = f"{name}: {peak:.0f} MB (target: under {megabytes})"
    if waited is not None:
        text += f", {waited} host waits (target: at most {waits})"
    return text, peak < megabytes and (waited or 0) <= waits


def random_boxes(count: int, largest: int) -> Tensor:
    """Inside an 800x1216 image."""
    extent = 16 * (largest / 16) ** torch.rand(count, 2)
    corner = torch.rand(count, 2) * (torch.tensor([1216, 800]) - extent)
    return torch.cat([corner, corner + extent], 1)


def suppression() -> Iterator[Line]:
    left = torch.arange(30_000.0)
    for name, boxes, scores, threshold in (
        ("scattered", random_boxes(30_000, 400), torch.rand(30_000), 0.5),
        ("in one chain", torch.stack([left, 0 * left, left + 2, 0 * left + 1], 1), -left, 0.3),
    ):
        call = partial(PORTABLE["nms"], boxes.to(DEVICE), scores.to(DEVICE), threshold)
        yield within(f"nms, 30,000 boxes {name}", call, 500, 36)


def alignment() -> Iterator[Line]:
    features = torch.randn(1, 256, 200, 304).to(DEVICE)
    rois = F.pad(random_boxes(1000, 800), (1, 0)).to(DEVICE)

    def both_ways(ratio: int) -> None:
        output = PORTABLE["roi_align"](features, rois, 0.25, 7, 7, ratio, True)
        PORTABLE["_roi_align_backward"](output, rois, 0.25, 7, 7, *features.shape, ratio, True)

    for ratio in 2, -1:
        name = f"roi_align and its gradient, 1,000 boxes of 256x200x304, sampling_ratio {ratio}"
        yield within(name, partial(both_ways, ratio), 1000, 8)


def with_grid_sample(maps: list[Tensor], locations: Tensor, weights: Tensor) -> Tensor:
    """One `grid_sample` per scale, on maps that are already [K, C, H, W]."""
    visible = ((locations > 0) & (locations < 1)).all(-1)
    grid = (2 * locations[0] - 1).permute(2, 0, 1, 3)
    shares = (weights * visible[..., None, None])[0].permute(3, 2, 4, 0, 1)[:, :, :, None]
    total = sum(
        (F.grid_sample(image, grid, align_corners=False).unflatten(1, (8, -1)) * share).sum((0, 4))
        for image, share in zip(maps, shares)
    )
    return total.flatten(0, 1).t()[None]


def aggregation(repeats: int) -> Iterator[Line]:
    """Sparse4D v3 with B = 1. Every point is visible, which is the fused operator's worst case."""
    maps = [torch.randn(6, 256, *size, requires_grad=True) for size in SCALES]
    features = torch.cat([each.detach().flatten(2) for each in maps], 2).transpose(1, 2).reshape(1, -1, 256)
    shapes = torch.tensor(SCALES).repeat(6, 1, 1)
    starts = shapes.prod(2).flatten().cumsum(0).view(6, 4) - shapes.prod(2)
    points = (
        torch.rand(1, 900, 13, 6, 2, requires_grad=True),
        torch.rand(1, 900, 13, 6, 4, 8, requires_grad=True),
    )
    fused = partial(deformable_aggregation, features.requires_grad_(), shapes, starts, *points)
    plain = partial(with_grid_sample, maps, *points)
    with torch.no_grad():
        torch.testing.assert_close(fused(), plain(), rtol=2**-11, atol=2**-11)

    def run(function: Callable[[], Tensor], leaves: list[Tensor], training: bool) -> None:
        with torch.set_grad_enabled(training):
            output = function()
        if training:
            torch.autograd.grad(output, [*leaves, *points], torch.ones_like(output))

    for name, training in ("forward", False), ("forward and backward", True):
        calls = partial(run, fused, [features], training), partial(run, plain, maps, training)
        ours, theirs = (footprint(call)[0] for call in calls)
        name = f"deformable_aggregation, {name}"
        yield f"{name}: {ours:.0f} MB, grid_sample {theirs:.0f} MB (target: half)", 2 * ours <= theirs
        times = list(zip(*([milliseconds(call) for call in calls] for _ in range(repeats))))
        ours, theirs = map(statistics.median, times)
        spreads = [f"{statistics.median(each):.0f} ms ({min(each):.0f} to {max(each):.0f})" for each in times]
        yield f"{name}: {spreads[0]}, grid_sample {spreads[1]} (target: no slower)", ours <= theirs


def milliseconds(call: Callable[[], Any]) -> float:
    started = perf_counter()
    call()
    return (perf_counter() - started) * 1e3


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--repeats", type=int, default=5, help="interleaved timings of each contender")
    repeats = parser.parse_args().repeats
    if SIMULATED:
        import torch_npu  # noqa: F401

        # The simulator copies every operand. Reusing freed memory spares it most of its page faults.
        m_trim_threshold, m_mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(m_trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(m_mmap_max, 0)
        torch.set_num_threads(1)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # keeps the profiler quiet
    torch.manual_seed(0)
    print(
        f"torch {torch.__version__}, "
        + ("simulated device" if SIMULATED else f"{torch.get_num_threads()} threads")
    )
    missed = False
    for lines in suppression(), alignment(), [] if SIMULATED else aggregation(repeats):
        for text, met in lines:
            print(f"{'ok' if met else 'MISSED':<7}{text}", flush=True)
            missed |= not met
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
