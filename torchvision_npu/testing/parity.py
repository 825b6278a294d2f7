"""Compares the current engine with Pillow and with torchvision on the CPU. The 'npu' backend must be set."""

from __future__ import annotations

import io
import math
import os
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any, Callable
from unittest import mock

import numpy as np
import torch
import torchvision
from PIL import Image, ImageFilter
from torch.utils.data import DataLoader
from torchvision import datasets, transforms
from torchvision.transforms import functional as F

from .. import report, settings
from ..deferred.loading import load_tensor, open_image
from ..engines import selection, stock
from ..engines.dvpp.limits import DECODE
from ..engines.dvpp.table import FLOAT_ROUNDING, ROWS
from ..engines.host.selfcheck import as_440
from ..records.steps import Erase
from .outcome import Outcome
from .parity_cases import CASES, Case, exif, jpeg_file, picture

_MEAN, _STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def levels(image: Any) -> torch.Tensor:
    """A tensor on any device, or a PIL image, as levels of 255 on the host."""
    if isinstance(image, Image.Image):
        image = torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)
    return image.cpu().double() * (255 if image.is_floating_point() else 1)


def difference(actual: Any, expected: Any) -> float:
    actual, expected = levels(actual), levels(expected)
    if actual.shape != expected.shape or actual.isnan().any():
        return math.inf
    return (actual - expected).abs().max().item()


def compare(name: str, run: Callable[[], Any], reference: Callable[[], Any], bound: float | None) -> Outcome:
    """The time is that of a second run, and includes bringing the result to the host."""
    try:
        with report.no_warnings():
            expected = stock.call(reference)
            levels(run())
            with report.profile() as profile:
                started = perf_counter()
                actual = run()
                actual = actual.cpu() if isinstance(actual, torch.Tensor) else actual
                np.asarray(actual)  # makes a deferred image compute itself
                seconds = perf_counter() - started
    except Exception as error:  # one failing operation must not hide the others
        return Outcome(name, "failed", math.inf, bound, 0.0, f"{type(error).__name__}: {error}")
    route = "+".join(sorted({row.engine for row in profile.rows})) or report.STOCK
    reasons = "; ".join(sorted({row.reason for row in profile.rows if row.reason}))
    return Outcome(name, route, difference(actual, expected), bound, seconds, reasons)


def with_pillow(data: bytes) -> Image.Image:
    with settings.using("PIL"):
        return Image.open(io.BytesIO(data)).convert("RGB")


def _loaded(data: bytes) -> torch.Tensor:
    return load_tensor(data)[0]


def _on_file(case: Case, open_file: Callable[[bytes], Image.Image], data: bytes) -> Image.Image:
    return case.call(F, open_file(data))


def _files() -> dict[str, bytes]:
    image, png = picture(161, 123), io.BytesIO()
    image.save(png, "PNG")
    return {
        **{sampling: jpeg_file(image, subsampling=sampling) for sampling in ("4:2:0", "4:2:2", "4:4:4")},
        "4:4:0": as_440(jpeg_file(picture(96, 96), subsampling="4:2:2")),
        "gray": jpeg_file(image.convert("L")),
        "progressive": jpeg_file(image, progressive=True),
        "CMYK": jpeg_file(image.convert("CMYK")),
        "EXIF-rotated": jpeg_file(image, exif=exif(6)),
        "tiny": jpeg_file(picture(9, 7)),
        "PNG": png.getvalue(),
    }


def _training_batch(folder: str) -> torch.Tensor:
    """Normalised by a scale of about 1, so that the difference is in levels."""
    steps = transforms.RandomResizedCrop(96, antialias=True), transforms.RandomHorizontalFlip()
    ending = transforms.ToTensor(), transforms.Normalize(_MEAN, [0.99, 1.01, 1.03])
    dataset = datasets.ImageFolder(folder, transforms.Compose([*steps, *ending]))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        batch = next(iter(DataLoader(dataset, batch_size=len(dataset))))[0]
    engine = selection.choice().device_engine
    return batch.to(engine.device_type) if engine and settings.backend() == "npu" else batch


def _loading() -> Iterator[Outcome]:
    engine = selection.choice().name
    bound: float | None = None if engine == "cuda" else DECODE.bound  # nvJPEG does not follow libjpeg
    files = _files()
    for kind, data in files.items():
        own_bound = None if kind == "4:4:0" and settings.precision() == "fast" else bound
        yield compare(f"default_loader {kind}", partial(_loaded, data), partial(with_pillow, data), own_bound)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "class").mkdir()
        for number, data in enumerate(files.values()):
            Path(folder, "class", f"{number}.jpg").write_bytes(data)
        batch = partial(_training_batch, folder)
        is_bounded = engine != "cuda" and settings.precision() == "match"
        bound = 0 if is_bounded else None
        yield compare("DataLoader batch", batch, batch, bound)
        if (
            engine == "dvpp" and settings.requested_engine() == "auto"
        ):  # which leaves such small files to the host
            with mock.patch.dict(os.environ, TORCHVISION_NPU_ENGINE=engine):
                outcome = compare("DataLoader batch, all that DVPP can take", batch, batch, bound)
            yield outcome


def on_host() -> Iterator[Outcome]:
    """The loader, and the functionals on PIL images, which the host engine runs whatever the device."""
    yield from _loading()
    data = jpeg_file(picture())
    for case in CASES:
        if "no antialias" not in case.name:  # Pillow has no such choice
            is_approximate = settings.precision() == "fast" and case.operator == "Resize"
            yield compare(
                f"{case.name} (PIL)",
                partial(_on_file, case, open_image, data),
                partial(_on_file, case, with_pillow, data),
                None if is_approximate else 0,
            )
    normalized = lambda image: F.normalize(F.to_tensor(image), _MEAN, _STD)  # noqa: E731
    yield compare(
        "to_tensor, normalize (PIL)",
        lambda: normalized(open_image(data)),
        lambda: normalized(with_pillow(data)),
        0,
    )


def _coding(device: str) -> Iterator[Outcome]:
    data = torch.frombuffer(bytearray(jpeg_file(picture(161, 123))), dtype=torch.uint8)
    for mode in torchvision.io.ImageReadMode.RGB, torchvision.io.ImageReadMode.GRAY:
        decode = partial(torchvision.io.decode_jpeg, data, mode)
        yield compare(f"decode_jpeg {mode.name}", partial(decode, device), decode, DECODE.bound)

    def round_trip(image: torch.Tensor) -> Image.Image:
        return with_pillow(torchvision.io.encode_jpeg(image, 95).cpu().numpy().tobytes())

    # Two encoders differ by about what either loses, so that is the bound: twice libjpeg's loss.
    pixels = stock.call(F.pil_to_tensor, picture().filter(ImageFilter.GaussianBlur(4)))
    on_device = pixels.to(device)
    loss = compare("", partial(round_trip, pixels), lambda: pixels, None).difference
    yield compare("encode_jpeg, decoded again", partial(round_trip, on_device), lambda: pixels, 2 * loss)


def on_device() -> Iterator[Outcome]:
    """The functionals on the device's tensors. Nothing, for the host engine."""
    engine = selection.choice().device_engine
    if engine is None:
        return
    device, is_fast = engine.device_type, settings.precision() == "fast"
    pixels = stock.call(F.pil_to_tensor, picture())
    floats = pixels / 255

    def on_both(name: str, call: Callable[[Any], Any], image: torch.Tensor, bound: float | None) -> Outcome:
        return compare(name, partial(call, image.to(device)), partial(call, image), bound)

    yield compare(
        "to_tensor", partial(F.to_tensor, pixels[None].to(device)), lambda: floats[None], FLOAT_ROUNDING
    )
    yield on_both("normalize", lambda x: F.normalize(x, _MEAN, _STD), floats, FLOAT_ROUNDING)
    yield on_both(
        "erase", lambda x: F.erase(x, 3, 5, 21, 33, torch.tensor([[[7.0]]])), pixels, ROWS[Erase].bound
    )
    # By name, the engine also runs what `auto` gives it only within a batch.
    with mock.patch.dict(os.environ, TORCHVISION_NPU_ENGINE=engine.name):
        for case in CASES:
            is_bounded = not (case.only_fast and is_fast)
            yield on_both(
                f"{case.name} (uint8)", partial(case.call, F), pixels, case.bound if is_bounded else None
            )
            if case.takes_float:
                bound = case.float_bound if is_bounded else None
                yield on_both(f"{case.name} (float32)", partial(case.call, F), floats, bound)
    if engine.name == "dvpp":
        yield from _coding(device)
