"""The deferred image: one of Pillow's own classes, holding `DeferredPixels` until they are needed."""

from __future__ import annotations

import os
from typing import Any, Callable

from PIL import Image

from .. import report
from ..engines.host import engine
from ..engines.host.pillow_memory import snapshot
from ..reasons import Cure, Reason
from ..records import Declined
from ..records.record import Record
from ..records.source import Source
from ..records.steps import Crop, Step
from . import policy
from .pixels import COMPUTED, DeferredPixels, replacing
from .weak_id_set import WeakIdSet

# The attribute behind `Image.im`, which is a property from Pillow 11.
SLOT = "im" if "im" in vars(Image.Image()) else "_im"
MODES = ("RGB", "L", "P", "RGBA", "LA")
_LEAST_PIXELS = 128 * 128
_MOST_COPIED = 1 << 24  # pixels

is_supported = False  # whether Pillow is patched, without which a deferred image would be broken
on_first_use: list[Callable[[], None]] = []  # applies the patches that wait until then
holders: WeakIdSet[Image.Image] = WeakIdSet()  # of deferred pixels


def begin_use() -> None:
    while on_first_use:
        on_first_use.pop()()


def require_supported() -> None:
    if not is_supported:
        engine.require_core()
        begin_use()
        if not is_supported:
            raise Declined("Pillow is not patched")


def replace_pixels(image: Image.Image, old: Any, new: Any) -> bool:
    """Unless another thread has given the image other pixels, while the new ones were being made."""
    with replacing:
        if is_unchanged := vars(image).get(SLOT) is old:
            image.im = new
    return is_unchanged


def compute_all() -> None:
    """Gives every image real pixels, so that it can outlive the patches, or be shared with a child."""
    held = [(image, vars(image).get(SLOT)) for image in holders.pop_all()]
    deferred = [(image, pixels) for image, pixels in held if type(pixels) is DeferredPixels]
    policy.before_fork(pixels for _, pixels in deferred)
    for image, pixels in deferred:
        replace_pixels(image, pixels, pixels.computed)


os.register_at_fork(before=compute_all)


def is_large(size: tuple[int, ...]) -> bool:
    """Whether the core saves more on an ordinary image than a snapshot and a record cost."""
    return size[0] * size[1] >= _LEAST_PIXELS


def repays_copy(image: Image.Image | Crop) -> bool:
    """A snapshot of a huge image would show in the peak of memory, unless Pillow makes a copy too."""
    return image.width * image.height <= _MOST_COPIED


def has_alpha(image: Image.Image) -> bool:
    return image.mode in ("RGBA", "LA")


def pixels_of(image: Any) -> DeferredPixels | None:
    """None unless the image is deferred."""
    pixels = getattr(image, "__dict__", {}).get(SLOT)
    return pixels if type(pixels) is DeferredPixels and pixels.computed is None else None


def of_source(source: Source, mode: str = "RGB", palette_holder: Any = None) -> DeferredPixels:
    return DeferredPixels(Record(source), mode, source.size[::-1], palette_holder)


def derived(image: Image.Image, pixels: Any) -> Image.Image:
    """A plain image with a copy of `image`'s info, as Pillow's methods return."""
    return Image.Image._new(image, pixels)


def defer(image: Image.Image, box: Crop | None = None) -> Image.Image:
    """The image if it is deferred. Otherwise a snapshot of it, so that later steps can fuse.

    With a box, the result is cropped to it.
    """
    if not type(image).__module__.startswith("PIL."):
        raise Declined("the image is of the user's own class")
    if image.mode in MODES and (image.palette or not pixels_of(image)):
        require_supported()
        image.load()  # which defers a JPEG file, and puts a new palette in place
    if image.mode not in MODES:  # loading may change it
        raise Declined(Reason("the image is not RGB, RGBA, L, LA or P", Cure.CONVERT_TO_RGB))
    if pixels_of(image):
        return image.crop((box.left, box.top, box.left + box.width, box.top + box.height)) if box else image
    if not (has_alpha(image) or repays_copy(box or image)):
        raise Declined("a copy of so large a decoded image would raise the peak of memory")
    source = snapshot(image, box)
    if box:
        report.note(box.operation, "host")
    palette_holder = image.im.crop((0, 0, 1, 1)) if image.mode == "P" else None
    return derived(image, of_source(source, image.mode, palette_holder))


def deferred_pixels(image: Image.Image) -> DeferredPixels:
    pixels = pixels_of(image) if type(image) is Image.Image and not image.palette else None
    if pixels := pixels or pixels_of(defer(image)):
        return pixels
    raise Declined(COMPUTED)  # another thread, just now


def with_step(image: Image.Image, step: Step, keeps_info: bool) -> Image.Image:
    require_supported()
    engine.require_runnable(step, image.size[::-1])  # before the snapshot, which would be wasted
    result = derived(image, deferred_pixels(image).then((step,)))
    if not keeps_info:
        result.info = {}
    return result
