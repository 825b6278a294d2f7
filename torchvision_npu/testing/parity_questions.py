"""Asks the chip what CANN's documents leave open. The answers have no bounds: they are for widening limits.

Most of these calls are ones that the engine declines, and any may stop the device, so child processes
make them. They print one line of JSON for each.
"""

from __future__ import annotations

import io
import json
import math
import multiprocessing
import os
import subprocess
import sys
from collections.abc import Iterable, Iterator
from functools import partial
from time import perf_counter
from typing import Any, Callable
from unittest import mock

import torch
import torchvision
from PIL import Image, ImageFile
from torchvision.transforms import functional as F

from .. import settings
from ..deferred.loading import load_tensor
from ..engines import selection, stock
from ..engines.host.selfcheck import as_440
from .outcome import Outcome
from .parity import compare, levels, with_pillow
from .parity_cases import CASES, exif, jpeg_file, picture

_PATIENCE = 120  # seconds for one topic
_ANSWER = "answer: "  # CANN writes to the same stream
_REPEATS = 20
_SIDE = 128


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
                actual, expected = levels(run()), levels(stock.call(reference))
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

    def decoded_by_pillow() -> torch.Tensor:
        return _pixels(with_pillow(data))[None]

    outcome = _ask("speed of decoding 500x375", partial(load_tensor, data), decoded_by_pillow)
    times = [milliseconds(partial(load_tensor, data)), milliseconds(decoded_by_pillow)]
    yield outcome._replace(note="ms each: DVPP {:.2f}, Pillow {:.2f}".format(*times))
    for case in CASES:
        if case.name in ("hflip", "resize down, no antialias", "adjust_hue"):
            run, on_host = partial(case.call, F, on_device), partial(stock.call, case.call, F, pixels)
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
            with settings.using("PIL"):  # or the line would credit the host engine with DVPP's work
                return _opened(files[-1]).convert("RGB" if len(image) == 3 else "L")

        outcome = _ask(f"EncodeJpeg: {name}", encode, image.clone)
        if math.isfinite(outcome.difference):
            file = files[-1]
            outcome = outcome._replace(
                note=f"{len(file)} bytes ending in {file[-2:].hex()}, mode {_opened(file).mode}"
            )
        yield outcome


def _damaged(file: bytes) -> bytes:
    """Its header and its end are intact, and Pillow gives a picture."""
    return file[: len(file) // 2] + file[len(file) * 3 // 4 :]


def _decoding(kind: str, data: bytes) -> Iterator[Outcome]:
    compressed = torch.frombuffer(bytearray(data), dtype=torch.uint8)
    decode = partial(_launch, "DecodeJpeg", compressed, (3, True), (3, _SIDE, _SIDE))
    with mock.patch.object(ImageFile, "LOAD_TRUNCATED_IMAGES", True):
        outcome = _ask(f"DecodeJpeg: {kind}", decode, partial(with_pillow, data))
    afterwards = "still works" if _is_alive("", 0).passed else "has stopped"
    yield outcome._replace(note=f"the device {afterwards}. {outcome.note}".strip())


def _topics(damaged_files: bool) -> dict[str, Callable[[], Iterable[Outcome]]]:
    """Each may stop the device for the rest of its process."""
    image = picture(_SIDE, _SIDE)
    whole = jpeg_file(image)
    files = {"4:4:0": as_440(jpeg_file(image, subsampling="4:2:2"))}
    unsupported = {
        "EXIF-rotated": jpeg_file(image, exif=exif(6)),
        "progressive": jpeg_file(image, progressive=True),
        "CMYK": jpeg_file(image.convert("CMYK")),
        "truncated": whole[: len(whole) * 3 // 5],
        "damaged Huffman data": _damaged(whole),
    }
    files |= unsupported if damaged_files else {}
    return {
        "the libraries": lambda: [_is_alive("the libraries load and initialise", 0)],
        "geometry": _geometry,
        "speed": _speed,
        "unusual tensors": _unusual_tensors,
        "EncodeJpeg": _encoding,
        **{f"DecodeJpeg: {kind}": partial(_decoding, kind, data) for kind, data in files.items()},
    }


def _print(outcome: Outcome) -> None:
    print(_ANSWER + json.dumps(outcome), flush=True)


def _unanswered(name: str, trouble: str) -> Outcome:
    return Outcome(name, "failed", math.inf, None, 0.0, trouble)


def _answer(topic: Callable[[], Iterable[Outcome]]) -> None:
    torchvision.set_image_backend("npu")
    for outcome in topic():
        _print(outcome)


def _answer_all(damaged_files: bool) -> None:
    """This process never opens the device, so each of its forks can, without importing torch again."""
    for name, topic in _topics(damaged_files).items():
        process = multiprocessing.get_context("fork").Process(target=_answer, args=(topic,))
        process.start()
        process.join(_PATIENCE)
        if process.exitcode is None:
            process.kill()
            _print(_unanswered(name, f"no answer in {_PATIENCE} s"))
        elif process.exitcode:
            _print(_unanswered(name, f"its process ended with status {process.exitcode}"))


def outcomes(damaged_files: bool) -> Iterator[Outcome]:
    if selection.choice().name != "dvpp":
        return
    environment = {**os.environ, "TORCHVISION_NPU_ENGINE": "dvpp", "TORCHVISION_NPU_PRECISION": "fast"}
    command = [sys.executable, "-m", __name__, str(damaged_files)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment, errors="replace") as child:
        for line in child.stdout or ():
            if line.startswith(_ANSWER):
                outcome = Outcome(*json.loads(line[len(_ANSWER) :]))
                yield outcome._replace(name=f"? {outcome.name}")
    if child.returncode:
        yield _unanswered("? the remaining questions", f"their process ended with status {child.returncode}")


if __name__ == "__main__":
    _answer_all(sys.argv[1] == "True")
