"""The host engine for PIL images: what it accepts, and turning a record into an image."""

from __future__ import annotations

from PIL import Image

from ... import report
from ...records.jpeg import Jpeg, open_with_pillow
from ...records.steps import Crop, GaussianBlur, Grayscale, HorizontalFlip, Pad, Resize, Size, Step, Steps
from .. import Declined
from . import kernels, selfcheck
from .native import FILTERS, MISSING, core, to_pillow
from .sources import JpegSource, Source

_DIFFERS = "the installed Pillow computes it differently"


def require_decodable(jpeg: Jpeg) -> None:
    """Declines a file that might fail later, outside the caller's `try`."""
    if MISSING:
        return jpeg.require_whole()
    if selfcheck.DECODE in selfcheck.withdrawn():
        raise Declined(_DIFFERS)
    try:
        core.check_jpeg(jpeg.data)
    except core.JpegError:
        raise Declined("the JPEG is damaged, cut short or laid out unusually") from None


def require_runnable(step: Step, size: Size) -> None:
    if step.selects_pixels:
        return
    if MISSING:
        if isinstance(step, Resize):  # a device may still run it
            return
        raise Declined(MISSING)
    if step.operation in selfcheck.withdrawn():
        raise Declined(_DIFFERS)
    height, width = size
    if max(step.size_after(size)) > core.LONGEST_SIDE:
        raise Declined("the result is too long")
    if isinstance(step, Resize) and height > 100 * width:
        raise Declined("Pillow's releases disagree on very tall images")
    if isinstance(step, Grayscale) and step.channels != 3:
        raise Declined("the result is not RGB")
    if isinstance(step, GaussianBlur) and (
        step.kernel_size[0] // 2 >= width or step.kernel_size[1] // 2 >= height
    ):
        raise Declined("the kernel is larger than the image")
    reflects = isinstance(step, Pad) and step.mode in ("reflect", "symmetric")
    if (
        isinstance(step, Pad)
        and reflects
        and (max(step.left, step.right) >= width or max(step.top, step.bottom) >= height)
    ):
        raise Declined("the reflection is larger than the image")


def _run_with_pillow(image: Image.Image, step: Step) -> Image.Image:
    if isinstance(step, Crop):
        return image.crop((step.left, step.top, step.left + step.width, step.top + step.height))
    if isinstance(step, Resize):
        return image.resize((step.width, step.height), FILTERS[step.interpolation])
    mirrors = isinstance(step, HorizontalFlip)
    return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT if mirrors else Image.Transpose.FLIP_TOP_BOTTOM)


def compute(source: Source, image_steps: Steps) -> Image.Image:
    if not MISSING:
        return to_pillow(kernels.render(source, image_steps))
    assert isinstance(source, JpegSource), "pixel sources need the core"
    with report.declined("decode", MISSING):
        image = open_with_pillow(source.jpeg.data, source.jpeg.name)
    for step in image_steps:
        with report.declined(step.operation, MISSING):
            image = _run_with_pillow(image, step)
    return image
