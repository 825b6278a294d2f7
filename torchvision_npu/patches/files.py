"""`load()` on a PNG or a WebP file.

Opening stays Pillow's. Loading takes the pixels from the core or the cache, and leaves the image and its file
as Pillow's decoding would. A file that they decline goes to Pillow, with its errors and warnings.
"""

from __future__ import annotations

import functools
import inspect
from typing import Any, Callable

from PIL import Image

from .. import report, settings
from ..deferred import files
from ..deferred import image as deferred
from ..deferred.image import SLOT, of_source
from ..engines.host import engine
from ..records import Declined
from ..sources.file import FAULTY, PIXEL_SIZES
from ..sources.png import PngSource
from ..sources.webp import ANIMATED, WebpSource
from .arguments import require
from .mechanics import Group, Moved, Patch, is_compiling, require_used, resolve

_PNG, _WEBP = 0, 1
classes: list[Any] = []  # their modules are imported with the patches

_PNG_BYTES_LEFT, _WEBP_LOADED_FRAME = "_PngImageFile__idat", "_WebPImageFile__loaded"
_WEBP_DECODER = "PIL._webp.WebPAnimDecoder"


def _needs_decoding(image: Any) -> bool:
    return type(image) in classes and image.__dict__.get(SLOT) is None and settings.backend() == "npu"


def is_unread(image: Any) -> bool:
    """Whether it is a PNG or WebP file that `load` would try to defer."""
    return _needs_decoding(image) and deferred.is_supported


def _require_plain(image: Any) -> None:
    engine.require_core()
    require(image.mode in PIXEL_SIZES, "a PNG of one bit a pixel, or of 16-bit gray")
    require(not getattr(image, "is_animated", False), ANIMATED)


def _set_loaded(image: Any, pixels: Any) -> None:
    image.im, image.tile, image.readonly, image.map = pixels, [], 0, None


def _swatch(image: Any) -> Any:
    """Pillow gives the palette to whichever C object the image has, and deferred pixels keep that one."""
    if image.mode != "P":
        return None
    image.im = swatch = Image.core.new("P", (1, 1))
    Image.Image.load(image)
    return swatch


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
    file = PngSource(data, image.mode, image.size, offset, raw_mode, *config)
    if is_large:
        _set_loaded(image, files.large_png(file, image.fp, most))
        Image.Image.load(image)  # for any palette
    else:
        _set_loaded(image, of_source(files.vouched_for(file), image.mode, _swatch(image)))
    image.decoderconfig = config
    image.fp.seek(file.end)
    setattr(image, _PNG_BYTES_LEFT, 0)
    image.load_end()  # Pillow reads the chunks after the pixels, and finds any fault in them, every time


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
        if is_compiling() or not (is_unread(self) and engine.has_core):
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
    source = files.vouched_for(WebpSource(decoder.data, image.mode, image.size))
    _set_loaded(image, of_source(source, image.mode))
    image.info.update(timestamp=0, duration=0)
    setattr(image, _WEBP_LOADED_FRAME, 0)


def _loading(index: int, load_pixels: Callable[[Any], None]) -> Callable[[Any], Any]:
    def make(original: Any) -> Any:
        cls = classes[index]

        def load(self: Any, *args: Any, **kwargs: Any) -> Any:
            stock_load = original.__get__(self) if original else super(cls, self).load
            if args or kwargs or is_compiling() or not _needs_decoding(self):
                return stock_load(*args, **kwargs)
            try:
                require(is_unread(self) and "_exclusive_fp" in vars(self), "Pillow is not patched")
                load_pixels(self)
            except Declined as declined:
                reason = declined.reason
            else:
                if self.fp and self._exclusive_fp:
                    self.fp.close()
                self.fp = None
                return stock_load()
            with report.declined("decode", reason):
                return stock_load()

        return functools.update_wrapper(load, cls.load)

    return make


class _PluginGroup(Group):
    def apply(self) -> None:
        from PIL.ImageFile import ImageFile
        from PIL.PngImagePlugin import PngImageFile
        from PIL.WebPImagePlugin import WebPImageFile

        classes[:] = PngImageFile, WebPImageFile
        if _PNG_BYTES_LEFT not in inspect.unwrap(PngImageFile.load_end).__code__.co_names:
            raise Moved(f"PIL.PngImagePlugin.PngImageFile.{_PNG_BYTES_LEFT}")
        require_used(WebPImageFile, "_decoder", _WEBP_LOADED_FRAME)
        require_used(ImageFile, "_exclusive_fp")
        super().apply()


_DECODES = "Decodes the file in the core, unless it is known to be good and can wait, and defers its steps"

PATCHES = _PluginGroup(
    [
        Patch("PIL.PngImagePlugin.PngImageFile.load", _loading(_PNG, _load_png), _DECODES, is_addition=True),
        Patch("PIL.WebPImagePlugin.WebPImageFile.load", _loading(_WEBP, _load_webp), _DECODES),
        Patch(
            "PIL.WebPImagePlugin.WebPImageFile._open",
            _open_webp,
            "Keeps the file's bytes for `load`",
        ),
    ],
)
