"""Measure the speed against stock torchvision on your own images."""

from __future__ import annotations

import argparse
import statistics
from pathlib import Path

import torch

from ..engines import DeviceEngine, selection
from . import UserError, bench_engines, timing
from .recipes import RECIPES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, help="an ImageFolder: one folder of images for each class")
    parser.add_argument("--recipe", nargs="+", choices=RECIPES, default=["train", "eval"])
    parser.add_argument(
        "--workers", nargs="+", type=int, default=[0, 2], metavar="N", help="your loader's (default: 0 2)"
    )
    parser.add_argument("--images", type=int, default=1024, help="in one epoch (default: %(default)s)")
    parser.add_argument("--rounds", type=int, default=5, help="timed epochs (default: %(default)s)")


def run(options: argparse.Namespace) -> int:
    if min(options.images, options.rounds) < 1 or min(options.workers) < 0:
        raise UserError("--images and --rounds must be at least 1, and --workers at least 0")
    timing.image_folder(options.folder, None)
    torch.set_num_threads(1)
    print(
        f"{selection.opened().name} engine, batch {timing.BATCH_SIZE}, one thread, {options.images} "
        f"images an epoch. Medians of {options.rounds} interleaved rounds (lowest-highest).\n"
    )
    if engine := selection.choice().device_engine:
        _compare_engines(engine, options)
    else:
        _compare_with_stock(options)
    return 0


def _compare_engines(engine: DeviceEngine, options: argparse.Namespace) -> None:
    settings = bench_engines.settings_for(engine)
    for name in options.recipe:
        for workers in options.workers:
            times = bench_engines.measure(
                settings, engine.device_type, options.folder, name, workers, options.images, options.rounds
            )
            table, advice = bench_engines.table(times, options.images), bench_engines.advice(times)
            print(f"The {name} recipe with num_workers={workers}\n{table}\n{advice}\n", flush=True)


def _compare_with_stock(options: argparse.Namespace) -> None:
    print(
        f"{'recipe':<10}{'workers':>7}{'stock/s':>9}{'v2/s':>8}{'ours/s':>8}  {'over stock PIL':<20}over v2"
    )
    for name in options.recipe:
        for workers in options.workers:
            epochs = {
                pipeline: timing.epoch_of(pipeline, options.folder, name, options.images, workers)
                for pipeline in (timing.STOCK, timing.V2, timing.OURS)
            }
            if not _v2_reads_them(epochs[timing.V2]):
                del epochs[timing.V2]
            seconds = timing.interleave(epochs, options.rounds)
            rates = {
                key: f"{options.images / statistics.median(times):.0f}" for key, times in seconds.items()
            }
            ratios = {key: str(timing.speedup(times, seconds[timing.OURS])) for key, times in seconds.items()}
            print(
                f"{name:<10}{workers:>7}{rates[timing.STOCK]:>9}{rates.get(timing.V2, '-'):>8}"
                f"{rates[timing.OURS]:>8}  {ratios[timing.STOCK]:<20}"
                f"{ratios.get(timing.V2, 'decode_image cannot read these files')}",
                flush=True,
            )


def _v2_reads_them(epoch: timing.Epoch) -> bool:
    """`decode_image` knows fewer formats than Pillow."""
    try:
        for _ in epoch():
            pass
    except RuntimeError:
        return False
    return True
