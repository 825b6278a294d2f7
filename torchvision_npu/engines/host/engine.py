"""What the layers above ask of the host. Without the C core, Pillow does the steps that a device could."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from ... import report
from ...native import CURE, MISSING, core, cure_for
from ...records import Declined
from ...records.record import Record
from ...records.steps import Band, Crop, Erase, Resize, Size, Step, Steps, ToTensor
from ...sources.drafted_jpeg import DraftedJpegSource
from ...sources.jpeg_header import Jpeg, decode_with_pillow
from ...sources.pixels import PixelSource
from .. import stock
from . import pillow_memory, selfcheck
from .kernels import KERNELS
from .run import AS_PICTURE, Job, run
from .tensor import kernels as tensor_kernels
from .tensor import tables
from .threads import spread

has_core = not MISSING
Item = tuple[Record, torch.Tensor, int]  # a record, a contiguous batch, and its place there

_DIFFERS = "the installed Pillow computes it differently"


def require_core() -> None:
    if MISSING:
        raise Declined(MISSING)


def shortfall() -> str:
    """What the user should be warned of, or ''."""
    return MISSING and f"Pillow does the host's work, because {MISSING}. {CURE}"


def describe() -> dict[str, str]:
    if MISSING:
        return {"C core": f"{MISSING}, so Pillow does the work. {CURE}"}
    formats = {"PNG": ("libdeflate", core.LIBDEFLATE), "WebP": ("libwebp", core.LIBWEBP)}
    libraries = {
        library: version or f"not built in, so Pillow decodes {name} files. {cure_for(library)}"
        for name, (library, version) in formats.items()
    }
    decoders = [f"decode of {name}" for name in formats if formats[name][1] and why_not_decoded(name)]
    withdrawn = ", ".join(sorted([*selfcheck.withdrawn(), *decoders]))
    kernels = f"left to Pillow, whose results differ: {withdrawn}" if withdrawn else "all agree with Pillow"
    return {"vector path": core.VECTORS, "libjpeg-turbo": core.LIBJPEG_TURBO, **libraries, "kernels": kernels}


def why_not_decoded(format: str) -> str:
    """For a PNG or WebP file that the core has a library for."""
    return "" if selfcheck.decodes_format_alike(format) else _DIFFERS


def checked(jpeg: Jpeg) -> Jpeg:
    """The file up to its picture's end. Declines one that might fail later, outside the user's `try`."""
    if not selfcheck.decodes_alike(jpeg):
        raise Declined(_DIFFERS)
    if not (end := core.check_jpeg(jpeg.data) if has_core else jpeg.find_end()):
        raise Declined("the JPEG is damaged, cut short or laid out unusually")
    return jpeg.cut_at(end)


def drafted(jpeg: Jpeg, mode: str, scale: int) -> DraftedJpegSource:
    require_core()
    if not selfcheck.drafts_alike(jpeg.has_440_chroma):
        raise Declined(_DIFFERS)
    return DraftedJpegSource(jpeg, mode, scale)


def is_damaged(jpeg: Jpeg) -> bool:
    """Tells a damaged file from a failing device. Pillow notices only the worst damage."""
    try:
        return not (core.check_scan(jpeg.data) if has_core else decode_with_pillow(jpeg))
    except OSError:
        return True


def require_runnable(step: Step, size: Size) -> None:
    if MISSING and not step.is_recorded_on_tensors:
        raise Declined(MISSING)
    if type(step) not in KERNELS:
        raise Declined("the host engine has no kernel for it")
    if step.operation in selfcheck.withdrawn():
        raise Declined(_DIFFERS)
    for reason, holds in KERNELS[type(step)].limits if has_core else ():
        if not holds(step, size):
            raise Declined(reason)


def _with_pillow(record: Record) -> Image.Image:
    with report.declined("decode", MISSING):
        image = decode_with_pillow(record.source.jpeg, record.source.channels)
    for step in record.image_steps:
        with report.declined(step.operation, MISSING):
            image = stock.call(KERNELS[type(step)].with_pillow, image, step)
    return image


def settled(records: Sequence[Record], threads: int = 1) -> list[Record]:
    """The same records with their image steps done, which frees their sources."""
    due = [has_core and bool(steps or type(source) is not PixelSource) for source, steps, _ in records]
    pictures = iter(
        run([(it[0], it[1], AS_PICTURE, ()) for it, is_due in zip(records, due) if is_due], threads)
    )
    return [
        Record(PixelSource(next(pictures)), (), it.tensor_steps) if is_due else it
        for it, is_due in zip(records, due)
    ]


def pillow_cores(images: Sequence[tuple[Record, str]], threads: int = 1) -> list[Any]:
    """For records and their modes: values for `Image.im`, without a palette."""
    if MISSING:
        return [_with_pillow(record).im for record, _ in images]
    made = [pillow_memory.allocate(mode, record.size[::-1]) for record, mode in images]
    stores = ["store_pixels" if len(mode) % 2 else "store_with_alpha" for _, mode in images]
    run([(*it[:2], (store, *rows), ()) for (it, _), (_, rows), store in zip(images, made, stores)], threads)
    return [pixels for pixels, _ in made]


def run_on_tensor(tensor: torch.Tensor, step: Step) -> torch.Tensor:
    """Runs a step with its tensor meaning on a plain CPU tensor, or declines before changing anything."""
    require_core()
    return tensor_kernels.run(tensor, step)


def _after_steps(tensor: torch.Tensor, steps: Steps) -> torch.Tensor:
    """The tensor is ours to change."""
    for step in steps:
        if type(step) is Resize and step.reads_view and tensor.stride(0) == 1:  # its crop was moved forward
            wider = tensor.new_empty(tensor.shape[1], tensor.shape[2] + 1, tensor.shape[0])
            tensor = wider[:, 1:].permute(2, 0, 1).copy_(tensor)
        if type(step) is Erase and Crop not in map(type, steps):
            tables.erase(tensor, (step,))
            continue
        if type(step) not in (*tensor_kernels.TENSOR_KERNELS, Crop, ToTensor):  # as for an ordinary tensor
            tensor = stock.run(tensor, step)
            continue
        try:
            tensor = run_on_tensor(tensor, step)
            continue
        except Declined as declined:
            reason = declined.reason
        with report.declined(step.operation, reason):
            tensor = stock.run(tensor, step)
    return tensor


def computed(records: Sequence[Record], threads: int = 1) -> list[torch.Tensor]:
    """The tensors that stock code would give, strides included, each in memory of its own."""
    jobs: list[Job] = []
    started: list[tuple[torch.Tensor, Steps]] = []
    for record in records:
        (source, image_steps, steps), (height, width), channels = record, record.size, record.channels
        count = 0  # of the first steps, which a table can do
        while has_core and steps[count:] and steps[count].converts_values and type(steps[0]) is ToTensor:
            count += 1
        if count:
            table, dtype = tables.of(steps[:count], channels)
            # Stock's channels stay last where they are contiguous so.
            strides = (
                (height * width, width, 1)
                if channels > 1 < height * width
                else (1, width * channels, channels)
            )
            out = torch.empty_strided((channels, height, width), strides, dtype=dtype, device="cpu")
            jobs += (
                (source, image_steps, ("store_planes", out.data_ptr(), out.nbytes, table), steps[:count]),
            )
        elif has_core:  # channels last, like `pil_to_tensor`, since torch's rounding depends on the layout
            strides = 1, width * channels, channels
            out = torch.empty_strided((channels, height, width), strides, dtype=torch.uint8, device="cpu")
            jobs += ((source, image_steps, ("store_interleaved", out.data_ptr(), out.nbytes), ()),)
        else:
            out = torch.from_numpy(np.atleast_3d(np.array(_with_pillow(record)))).permute(2, 0, 1)
        started += ((out, steps[count:]),)
    run(jobs, threads)
    return [_after_steps(out, steps) if steps else out for out, steps in started]


def computed_with_alpha(record: Record, bands: int) -> torch.Tensor:
    """As `computed`, with 2 or 4 bands. Its tensor steps are `ToTensor` or none."""
    (source, image_steps, steps), (height, width) = record, record.size
    shape, interleaved = (bands, height, width), (1, width * bands, bands)
    if not steps:
        out = torch.empty_strided(shape, interleaved, dtype=torch.uint8, device="cpu")
        run([(source, image_steps, ("store_with_alpha", out.data_ptr(), out.nbytes), ())])
        return out
    source, (table, dtype) = settled([record])[0].source, tables.of(steps, 1)
    strides = (height * width, width, 1) if height * width > 1 else interleaved
    out = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    start, plane, colors = out.data_ptr(), out.nbytes // bands, bands - 1
    color = "store_planes", start, colors * plane, table * colors
    alpha = "store_planes", start + colors * plane, plane, table
    run([(source, () if colors == 3 else (Band(0),), color, steps), (source, (Band(3),), alpha, ())])
    return out


def _write_stepwise(items: list[Item]) -> None:
    for tensor, (_, out, place) in zip(computed([record for record, _, _ in items]), items):
        out[place].copy_(tensor)


def write(items: Sequence[Item], threads: int) -> None:
    """Computes each record straight into its place."""
    jobs: list[Job] = []
    erased: list[tuple[torch.Tensor, Steps]] = []
    stepwise: dict[object, list[Item]] = {}  # one file at a time, since its whole image may be needed
    latest_steps = latest_out = None
    for item in items:
        record, out, place = item
        if out is not latest_out:
            latest_out, address, size = out, out.data_ptr(), out.nbytes // len(out)
        if record[2] != latest_steps:
            latest_steps, (per_sample, per_value, erasures) = record[2], record.stages()
            table = tables.of(per_value)[0] if per_value and not per_sample else None
        if per_sample or MISSING:
            stepwise.setdefault(record.source, []).append(item)
            continue
        jobs += ((record[0], record[1], ("store_planes", address + place * size, size, table), per_value),)
        if erasures:
            erased.append((out[place], erasures))
    run(jobs, threads)
    for sample, erasures in erased:
        tables.erase(sample, erasures)
    spread(_write_stepwise, list(stepwise.values()), threads)


def expand(pixels: torch.Tensor, per_value: Steps, out: torch.Tensor) -> None:
    """Runs steps that convert values on contiguous [N, C, H, W], and leaves `pixels` as they are."""
    if has_core and per_value and pixels.dtype == torch.uint8:
        tables.expand(pixels, per_value, out)
    else:
        out.copy_(_after_steps(pixels.clone() if per_value else pixels, per_value))
