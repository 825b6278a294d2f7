"""`load()` on a JPEG, PNG or WebP file.

Opening stays Pillow's. Loading defers the pixels, and leaves the image and its file as Pillow's decoding
would. A file that is declined goes to Pillow, with its errors and warnings.

`ImageFile.load` starts by calling `Image.load`, and stops there if that leaves nothing to decode. So a file
is read in `Image.load`, beneath any lock or other wrapper that a script has put around `ImageFile.load`.
"""

from __future__ import annotations

import functools
import inspect
import threading
from time import perf_counter
from typing import Any, Callable

from PIL import Image

from .. import originals, report, settings
from ..deferred import cached, files
from ..deferred import image as deferred
from ..deferred.image import SLOT, of_source, replace_pixels
from ..engines.host.opening import Request, opened
from ..modes import is_compiling
from ..originals import WRAPPED
from ..records import Declined
from ..sources.file import FAULTY, PIXEL_SIZES
from ..sources.png import PngSource
from ..sources.webp import ANIMATED
from .arguments import require
from .mechanics import Group, Moved, Patch, require_used, resolve

# By Pillow's class for a format. Its module is imported with the patches.
loaders: dict[type, Callable[[Any], None]] = {}

_PNG_BYTES_LEFT, _WEBP_LOADED_FRAME = "_PngImageFile__idat", "_WebPImageFile__loaded"
_WEBP_DECODER = "PIL._webp.WebPAnimDecoder"


class _Thread(threading.local):
    why_declined = ""  # the file that it is loading


_thread = _Thread()


def is_unread(image: Any) -> bool:
    """Whether it is a file that `load` would try to defer."""
    return (
        type(image) in loaders
        and image.__dict__.get(SLOT) is None
        and settings.backend() == "npu"
        and deferred.is_supported
    )


def may_gain_info(image: Any) -> bool:
    return is_unread(image) and image.format != "JPEG"


@functools.cache
def _hooks_are_pillows(cls: type) -> Callable[[], bool]:
    """`ImageFile.load` would call these around its decoding."""
    return originals.watching(cls, dict.fromkeys(("load_prepare", "load_read", "load_end"), "PIL"))


def offer(image: Any) -> None:
    """For an unread file."""
    try:
        require(image.format == "WEBP" or _hooks_are_pillows(image.__class__)(), WRAPPED)
        loaders[type(image)](image)
    except Declined as declined:
        _thread.why_declined = declined.reason
    else:
        if (file := image.fp) and image._exclusive_fp:
            file.close()
        image.fp = None


def noting_declined(original: Any) -> Any:
    @functools.wraps(original)
    def load(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or not is_unread(self):
            return original(self, *args, **kwargs)
        started, _thread.why_declined = perf_counter(), ""
        access = original(self, *args, **kwargs)
        if reason := _thread.why_declined:
            report.note("decode", report.STOCK, started, reason)
        _thread.why_declined = ""
        return access

    return load


def _set_loaded(image: Any, pixels: Any) -> None:
    replace_pixels(image, None, pixels)
    image.tile, image.readonly, image.map = [], 0, None


def load_jpeg(image: Any) -> None:
    _set_loaded(image, of_source(files.jpeg_source(image), image.mode))


def _require_plain(image: Any) -> None:
    require(image.mode in PIXEL_SIZES, "a PNG of one bit a pixel, or of 16-bit gray")
    require(not getattr(image, "is_animated", False), ANIMATED)


def _palette_holder(image: Any) -> Any:
    """Pillow gives the palette to whichever C object an image has."""
    if image.mode != "P":
        return None
    dot = Image.Image()
    dot.im, dot.palette, dot.info = Image.core.new("P", (1, 1)), image.palette, image.info
    dot.load()
    return dot.im


def _load_png(image: Any) -> None:
    _require_plain(image)
    require(getattr(vars(image).get("png"), "im_n_frames", 1) is None, ANIMATED)
    tiles = [tuple(tile[:2]) for tile in image.tile or ()]
    require(tiles == [("zip", (0, 0, *image.size))] and not image.decoderconfig, files.ALTERED)
    require(not image.palette or len(image.palette.palette) <= 768, FAULTY)
    offset, raw_mode = image.tile[0][2:]
    config, most = (1,) if image.info.get("interlace") else (), files.most_bytes(image, offset)
    is_large = files.is_too_large_to_hold(image)
    data = files.read(image, offset if is_large else most)
    first_length = int.from_bytes(data[offset - 8 : offset - 4], "big")
    require(first_length == getattr(image.png, "im_idat", first_length), FAULTY)  # it has been rewritten
    if is_large:
        file = PngSource(data, image.mode, image.size, offset, raw_mode, *config)
        pixels, end = files.large_png(file, image.fp, most), file.end
    else:
        request = Request("PNG", image.mode, image.size, decoder_arguments=(offset, raw_mode, *config))
        source, end = opened(data, request, cached.current())
        pixels = of_source(source, image.mode, _palette_holder(image))
    image.decoderconfig = config
    image.fp.seek(end)
    setattr(image, _PNG_BYTES_LEFT, 0)
    try:
        image.load_end()  # Pillow reads the chunks after the pixels, and finds any fault in them, every time
    finally:
        _set_loaded(image, pixels)  # last, since another thread then takes the image for loaded


class _WebPDecoder:
    """Pillow reads a WebP file when it opens it. By the time of `load` the file may hold something else.

    Pillow's decoder holds a copy of the file, so it is made again only if it is needed.
    """

    def __init__(self, data: bytes) -> None:
        self.data = data

    @functools.cached_property
    def decoder(self) -> Any:
        return resolve(_WEBP_DECODER)(self.data)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "decoder"), name)


def _open_webp(original: Any) -> Any:
    @functools.wraps(original)
    def _open(self: Any) -> None:
        if is_compiling() or not is_unread(self):
            return original(self)
        start = self.fp.tell()
        original(self)
        is_usual = type(vars(self).get("_decoder")).__name__ == _WEBP_DECODER.rpartition(".")[2]
        if is_usual and vars(self).get(_WEBP_LOADED_FRAME) == -1 and not self.is_animated:
            self.fp.seek(start)
            self._decoder = _WebPDecoder(bytes(self.fp.read()))

    return _open


def _load_webp(image: Any) -> None:
    _require_plain(image)
    decoder = vars(image).get("_decoder")
    if type(decoder) is not _WebPDecoder or image.tile or vars(image)[_WEBP_LOADED_FRAME] != -1:
        raise Declined("it was opened under another backend, or has been altered")
    source, _ = opened(decoder.data, Request("WebP", image.mode, image.size), cached.current())
    _set_loaded(image, of_source(source, image.mode))
    image.info.update(timestamp=0, duration=0)
    setattr(image, _WEBP_LOADED_FRAME, 0)


def _offering_webp(original: Any) -> Any:
    """Pillow decodes a WebP file before it calls `ImageFile.load`."""

    @functools.wraps(original)
    def load(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or not is_unread(self):
            return original(self, *args, **kwargs)
        offer(self)
        if not is_unread(self):
            return original(self, *args, **kwargs)
        with report.declined("decode", _thread.why_declined), settings.using("PIL"):
            return original(self, *args, **kwargs)

    return load


class _PluginGroup(Group):
    def apply(self) -> None:
        from PIL.PngImagePlugin import PngImageFile
        from PIL.WebPImagePlugin import WebPImageFile

        if _PNG_BYTES_LEFT not in inspect.unwrap(PngImageFile.load_end).__code__.co_names:
            raise Moved(f"PIL.PngImagePlugin.PngImageFile.{_PNG_BYTES_LEFT}")
        require_used(WebPImageFile, "_decoder", _WEBP_LOADED_FRAME)
        super().apply()
        loaders.update({PngImageFile: _load_png, WebPImageFile: _load_webp})

    def undo(self) -> None:
        for cls in [cls for cls, load in loaders.items() if load is not load_jpeg]:
            del loaders[cls]
        super().undo()


PATCHES = _PluginGroup(
    [
        Patch(
            "PIL.WebPImagePlugin.WebPImageFile.load", _offering_webp, "Checks the file, and defers its pixels"
        ),
        Patch("PIL.WebPImagePlugin.WebPImageFile._open", _open_webp, "Keeps the file's bytes for `load`"),
    ],
)
