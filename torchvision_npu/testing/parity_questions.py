"""Asks the chip what CANN's documents leave open. The answers have no bounds: they are for widening limits.

Most of these calls are ones that the engine declines, and any may stop the device, so a child process
makes them. It prints one line of JSON for each.
"""

from __future__ import annotations

import io
import json
import math
import os
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from time import perf_counter
from typing import Any, Callable
from unittest import mock

import torch
import torchvision
from PIL import Image
from torchvision.transforms import functional as F

from ..deferred.loading import load_tensor
from ..engines import selection, stock
from .outcome import Outcome
from .parity import compare, levels
from .parity_cases import CASES, exif, jpeg_file, picture

_PATIENCE = 300  # seconds
_ANSWER = "answer: "  # CANN writes to the same stream
_REPEATS = 20


def _launch(
    operator: str, source: torch.Tensor, arguments: Any, shape: Any, dtype: Any = None
) -> torch.Tensor:
    """Goes past the limits, straight to the operator."""
    from ..engines.dvpp import binding

    out = torch.empty(shape, dtype=dtype or source.dtype, device="npu")
    return binding.launch(operator, source.to("npu"), arguments, out).cpu()


def _ask(
    name: str, run: Callable[[], Any], reference: Callable[[], Any], bound: float | None = None
) -> Outcome:
    outcome = compare(name, run, reference, bound)
    return outcome._replace(route="dvpp") if outcome.route == "stock" and not outcome.note else outcome


def _pixels(image: Image.Image) -> torch.Tensor:
    return stock.call(F.pil_to_tensor, image)


def _opened(data: bytes) -> Image.Image:
    return Image.open(io.BytesIO(data))


def _is_alive(name: str, bound: float | None = None) -> Outcome:
    pixels = _pixels(picture())
    return _ask(
        name, partial(_launch, "HorizontalFlip", pixels, (), pixels.shape), lambda: pixels.flip(-1), bound
    )


def _geometry() -> Iterator[Outcome]:
    """In this picture a value tells its own position, so a mean difference is a displacement."""
    steps = torch.arange(64, dtype=torch.uint8) * 4
    ramps = torch.stack(
        [steps.expand(64, 64), steps[:, None].expand(64, 64), torch.full_like(steps.expand(64, 64), 255)]
    )
    for case in CASES:
        if case.operator in ("WarpAffine", "Rotate", "WarpPerspective"):
            run, reference = partial(case.call, F, ramps.to("npu")), partial(case.call, F, ramps)
            outcome = _ask(f"{case.name}: pixel centres", run, reference)
            if math.isfinite(outcome.difference):
                actual, expected = levels(run()), levels(reference())
                inside = (actual[2] == 255) & (expected[2] == 255)
                x, y = ((actual - expected)[:2, inside].mean(1) / 4).tolist()
                outcome = outcome._replace(
                    note=f"displaced by ({x:+.2f}, {y:+.2f}) pixels {outcome.note}".strip()
                )
            yield outcome


def _speed() -> Iterator[Outcome]:
    image = picture(500, 375)
    data, pixels = jpeg_file(image), _pixels(image)
    on_device = pixels.to("npu")

    def milliseconds(run: Callable[[], Any]) -> float:
        levels(run())
        started = perf_counter()
        for _ in range(_REPEATS):
            result = run()
        result.flatten()[0].item()
        return (perf_counter() - started) / _REPEATS * 1e3

    def with_pillow() -> torch.Tensor:
        return _pixels(_opened(data))[None]

    outcome = _ask("speed of decoding 500x375", partial(load_tensor, data), with_pillow)
    times = [milliseconds(partial(load_tensor, data)), milliseconds(with_pillow)]
    yield outcome._replace(note="ms each: DVPP {:.2f}, Pillow {:.2f}".format(*times))
    for case in CASES:
        if case.name in ("hflip", "resize down, no antialias", "adjust_hue"):
            run, on_host = partial(case.call, F, on_device), partial(case.call, F, pixels)
            times = [milliseconds(each) for each in (run, partial(stock.call, run), on_host)]
            note = "ms each: DVPP {:.2f}, torch on the NPU {:.2f}, on the host {:.2f}".format(*times)
            yield _ask(f"speed of {case.name}", run, on_host)._replace(note=note)


def _unusual_tensors() -> Iterator[Outcome]:
    from ..engines.dvpp import binding

    pixels = _pixels(picture())
    wide, gray = pixels / 50 - 2, pixels[:1] / 255
    yield _ask(
        "Resize of floats outside [0, 1]",
        partial(_launch, "Resize", wide, (0,), (3, 150, 211)),
        lambda: F.resize(wide, [150, 211], antialias=False),
    )
    normalize = partial(_launch, "Normalize", gray, ((0.5,), (0.25,)), gray.shape)
    yield _ask("Normalize of one channel", normalize, lambda: (gray - 0.5) / 0.25)
    shifted = (
        torch.empty(pixels.numel() + 1, dtype=torch.uint8, device="npu")[1:].view(pixels.shape).copy_(pixels)
    )
    with mock.patch.object(binding, "ALIGNMENT", 1):
        flip = partial(_launch, "HorizontalFlip", shifted, (), pixels.shape)
        outcome = _ask("an address that is not a multiple of 32", flip, lambda: pixels.flip(-1))
    yield outcome


def _encoding() -> Iterator[Outcome]:
    from ..engines.dvpp import binding, limits

    noise = torch.randint(
        0, 256, (3, 1120, 1120), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
    )
    colour = _pixels(picture())
    for name, image, quality in (
        ("length", colour, 95),
        ("gray", colour[:1], 95),
        ("noise at 100", noise, 100),
    ):
        files: list[bytes] = []

        def encode(
            image: torch.Tensor = image, quality: int = quality, files: list[bytes] = files
        ) -> Image.Image:
            capacity = limits.Encoding(len(image), (image.shape[1], image.shape[2]), quality).capacity
            buffer = torch.empty(4 * capacity, dtype=torch.uint8, device="npu")  # room for an overrun
            file = binding.launch("EncodeJpeg", image.to("npu"), (quality,), buffer[:capacity])
            files.append(file.cpu().numpy().tobytes())
            return _opened(files[-1]).convert("RGB" if len(image) == 3 else "L")

        outcome = _ask(f"EncodeJpeg: {name}", encode, image.clone)
        if math.isfinite(outcome.difference):
            file = files[-1]
            outcome = outcome._replace(
                note=f"{len(file)} bytes ending in {file[-2:].hex()}, mode {_opened(file).mode}"
            )
        yield outcome


def _decoding() -> Iterator[Outcome]:
    image = picture(128, 128)
    whole = jpeg_file(image)
    files = {
        "4:4:4": jpeg_file(image, subsampling="4:4:4"),
        "4:2:2": jpeg_file(image, subsampling="4:2:2"),
        "EXIF-rotated": jpeg_file(image, exif=exif(6)),
        "progressive": jpeg_file(image, progressive=True),
        "CMYK": jpeg_file(image.convert("CMYK")),
        "truncated": whole[: len(whole) * 3 // 5],
    }
    for kind, data in files.items():
        compressed = torch.frombuffer(bytearray(data), dtype=torch.uint8)
        decode = partial(_launch, "DecodeJpeg", compressed, (3, True), (3, 128, 128))
        yield _ask(
            f"DecodeJpeg: {kind}",
            decode,
            partial(_opened(whole if kind == "truncated" else data).convert, "RGB"),
        )
    yield _is_alive("the stream after those files")


def _answer() -> None:
    """The questions most likely to stop the device come last."""
    torchvision.set_image_backend("npu")
    first = [_is_alive("the libraries load and initialise", 0)]
    for answers in first, _geometry(), _speed(), _unusual_tensors(), _encoding(), _decoding():
        for outcome in answers:
            print(_ANSWER + json.dumps(outcome), flush=True)


def outcomes() -> Iterator[Outcome]:
    if selection.choice().name != "dvpp":
        return
    command = [sys.executable, "-m", __name__]
    environment = {**os.environ, "TORCHVISION_NPU_PRECISION": "fast"}
    try:
        child = subprocess.run(command, capture_output=True, env=environment, timeout=_PATIENCE)
        last_words = b"".join(child.stderr.strip().splitlines()[-1:]).decode(errors="replace")
        printed, trouble = (
            child.stdout,
            f"exit status {child.returncode}: {last_words}" if child.returncode else "",
        )
    except subprocess.TimeoutExpired as late:
        printed, trouble = late.stdout or b"", f"no answer in {_PATIENCE} s"
    for line in printed.decode(errors="replace").splitlines():
        if line.startswith(_ANSWER):
            outcome = Outcome(*json.loads(line[len(_ANSWER) :]))
            yield outcome._replace(name=f"? {outcome.name}")
    if trouble:
        yield Outcome("? the remaining questions", "failed", math.inf, None, 0.0, trouble)


if __name__ == "__main__":
    _answer()
