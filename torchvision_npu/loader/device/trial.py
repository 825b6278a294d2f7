"""Has a chip build small batches before the script's first, and compares them with the host's.

CANN's documents say that all of this is exact, and only the chip can confirm it.
"""

from __future__ import annotations

import io
import random
import warnings
from collections.abc import Iterator

import torch
from PIL import Image

from ... import report, settings
from ...engines import DeviceEngine, Refused, Unusable
from ...engines.host import samples
from ...records.program import Program
from ...records.source import Source
from ...records.steps import Pad, Resize, Step, Steps
from ...sources.jpeg import JpegSource
from ...sources.jpeg_header import parse
from ...sources.pixels import PixelSource
from ..record_batch import RecordBatch
from . import pack, place
from .plan import EXACT_STEPS, decode_of
from .run import Device

_WIDTH, _HEIGHT = 211, 157
# In the first, 13 equal weights across take the sums of all but the high bytes far past 2 ** 16, where half
# precision overflows. The second has negative weights.
_RESIZES = Resize(_HEIGHT - 2, _WIDTH // 13, "box"), Resize(101, 223, "bicubic")

_differing: dict[DeviceEngine, frozenset[str]] = {}
_warned_of: set[DeviceEngine] = set()


def _files() -> list[JpegSource]:
    """4:4:4, 4:2:2, 4:2:0 and gray. Under `match` no device is given another kind."""
    noise = Image.frombytes("RGB", (_WIDTH, _HEIGHT), random.Random(0).randbytes(_WIDTH * _HEIGHT * 3))
    sources = []
    for image, subsampling in (noise, 0), (noise, 1), (noise, 2), (noise.convert("L"), 0):
        image.save(file := io.BytesIO(), "JPEG", quality=90, subsampling=subsampling)
        sources.append(JpegSource(parse(file.getvalue(), "a trial picture")))
    return sources


def _on_device(device: Device, program: Program) -> torch.Tensor | None:
    destination = place.Destination.of(device.engine, 0, "", frozenset(), place.SPARE_BYTES)
    destination = destination._replace(is_fast=False, checks_files=False, workers=None)
    packed = pack.pack([RecordBatch([program], program.pixel_shape, torch.uint8)], destination, None, None)
    try:
        (batch,) = device.build(packed)
    except Refused:
        return None
    device.wait()
    return batch[0].cpu()


def _is_stocks(ours: torch.Tensor | None, source: Source, steps: Steps = ()) -> bool:
    return ours is not None and torch.equal(ours, samples.tensors_of([Program(source, steps)])[0])


def _differing_steps(device: Device, file: Source, picture: torch.Tensor) -> list[Step]:
    """The host starts from the device's own picture, so that no step is blamed for the decoder."""
    decoded = PixelSource.of(Image.fromarray(picture.permute(1, 2, 0).contiguous().numpy()))

    def agrees(*steps: Step) -> bool:
        return _is_stocks(_on_device(device, Program(file, steps)), decoded, steps)

    failed = [step for step in (*_RESIZES, *EXACT_STEPS) if not agrees(step)]
    border = next(step for step in EXACT_STEPS if isinstance(step, Pad))
    if border not in failed:  # a sample's last flips are torch's, and those before another step the engine's
        failed += [step for step in EXACT_STEPS if step.flipped_axis and not agrees(step, border)]
    return failed


def _find_differing(device: Device) -> Iterator[str]:
    are_steps_tried = False
    for file in _files():
        picture = _on_device(device, Program(file))
        if picture is None or (device.engine.decodes_exactly and not _is_stocks(picture, file)):
            yield decode_of(file.jpeg)
        if picture is not None and not are_steps_tried:
            are_steps_tried = True
            yield from (step.operation for step in _differing_steps(device, file, picture))


def known_to_differ(engine: DeviceEngine) -> frozenset[str]:
    return _differing.get(engine, frozenset())


def differing(device: Device) -> frozenset[str]:
    """What has to be left to the host. Chips of one machine are alike, so the first stands for all."""
    engine = device.engine
    if engine not in _differing:
        with settings.using("PIL"), report.muted():
            _differing[engine] = frozenset(_find_differing(device))
    names = _differing[engine] & {Resize.operation} if settings.precision() == "fast" else _differing[engine]
    if names:
        cause = f"this device's results differ from stock's in: {', '.join(sorted(names))}"
        if settings.requested_engine() != "auto":
            raise Unusable(f"TORCHVISION_NPU_ENGINE is {engine.name}, but {cause}")
        if engine not in _warned_of:
            _warned_of.add(engine)
            warnings.warn(f"torchvision_npu: {cause}. The host makes the samples that need it.", stacklevel=2)
    return names
