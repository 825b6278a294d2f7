"""Run one epoch stock and one accelerated, and compare their speed and samples."""

from __future__ import annotations

import argparse
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from time import perf_counter

import torch
from PIL import Image, ImageDraw
from torchvision.transforms.functional import to_pil_image
from torchvision.utils import make_grid

from .. import report, settings
from ..engines import selection
from . import pictures, timing
from .recipes import MEAN, STD, recipe

# A small folder is repeated until the time means something. Of a large one, a sample is enough.
_FEWEST_IMAGES, _MOST_IMAGES = 512, 4096
_SHOWN = 6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, nargs="?", help="an ImageFolder (default: drawn pictures)")
    parser.add_argument(
        "--output", type=Path, default=Path("torchvision-npu-demo.png"), help="the contact sheet"
    )


def _batches(pipeline: str, folder: Path, images: int, seconds: dict[str, float]) -> Iterator[torch.Tensor]:
    """Keeps its own random state, so that two epochs can advance in turn and be compared as they go."""
    engine = selection.opened().device_engine
    device = engine.device_type if engine else "cpu"
    torch.manual_seed(0)
    with timing.running_as(pipeline):
        loader = timing.repeating_loader(timing.image_folder(folder, recipe("train")), images, 0)
        iterator = iter(loader)
    for _ in range(len(loader)):
        with timing.running_as(pipeline):
            started = perf_counter()
            batch = next(iterator)[0].to(device)
            timing.wait_for(batch)
            seconds[pipeline] += perf_counter() - started
        state = torch.get_rng_state()
        yield batch.cpu()
        torch.set_rng_state(state)


def _to_levels(batch: torch.Tensor) -> torch.Tensor:
    return (batch * torch.tensor(STD).view(3, 1, 1) + torch.tensor(MEAN).view(3, 1, 1)).mul(255)


def _write_sheet(rows: dict[str, torch.Tensor], path: Path) -> None:
    strips = [
        to_pil_image(make_grid(_to_levels(batch).round().clamp(0, 255).byte(), _SHOWN, pad_value=255))
        for batch in rows.values()
    ]
    label_height = 20
    sheet = Image.new("RGB", (strips[0].width, len(strips) * (strips[0].height + label_height)), "white")
    for index, (label, strip) in enumerate(zip(rows, strips)):
        top = index * (strip.height + label_height)
        ImageDraw.Draw(sheet).text((4, top + 5), label, fill="black")
        sheet.paste(strip, (0, top + label_height))
    sheet.save(path, "PNG")


def _show_progress(done: int, total: int) -> None:
    if sys.stderr.isatty() or done >= total:
        bar = "#" * (30 * done // total)
        print(f"\r[{bar:<30}] {done}/{total} images", end="\n" if done >= total else "", file=sys.stderr)


def _compare(folder: Path, output: Path) -> int:
    images = min(max(len(timing.image_folder(folder, None)), _FEWEST_IMAGES), _MOST_IMAGES)
    seconds = {timing.STOCK: 0.0, timing.OURS: 0.0}
    largest, done = 0.0, 0
    torch.set_num_threads(1)
    with report.profile() as profile:
        for stock, ours in zip(*(_batches(pipeline, folder, images, seconds) for pipeline in seconds)):
            if not done:
                _write_sheet({timing.STOCK: stock[:_SHOWN], timing.OURS: ours[:_SHOWN]}, output)
            largest = max(
                largest, ((stock - ours).abs() * torch.tensor(STD).view(3, 1, 1)).max().item() * 255
            )
            done += len(stock)
            _show_progress(done, images)

    engine = selection.choice().name
    print(f"\n{profile}\n\nImageNet training recipe, batch {timing.BATCH_SIZE}, one thread, {engine} engine")
    for pipeline, spent in seconds.items():
        print(f"{pipeline:<16}{images / spent:>8.0f} images/s {seconds[timing.STOCK] / spent:>6.1f}x")
    is_promised = engine != "cuda" and settings.precision() == "match"
    verdict = "match: identical"
    if largest:
        cause = "nvJPEG is not libjpeg" if engine == "cuda" else "TORCHVISION_NPU_PRECISION is fast"
        amount = f"differ by up to {largest:.3g} of 255 levels"
        verdict = f"DO NOT MATCH: {amount}" if is_promised else f"{amount}, since {cause}"
    print(f"Samples {verdict}.\nContact sheet: {output}")
    return 1 if largest and is_promised else 0


def run(options: argparse.Namespace) -> int:
    if options.folder:
        return _compare(options.folder, options.output)
    with tempfile.TemporaryDirectory() as folder:
        pictures.write_folder(Path(folder))
        return _compare(Path(folder), options.output)
