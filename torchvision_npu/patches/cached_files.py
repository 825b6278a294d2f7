"""`load()` on a progressive JPEG, a PNG or a WebP file, when there is a cache of decoded pixels.

Opening stays Pillow's. Loading takes the pixels from the cache, and leaves the image and its file as Pillow's
decoding would. A file is admitted only if it decodes in a way that `LOAD_TRUNCATED_IMAGES` has no part in.
Any other goes to Pillow each time, with its errors and warnings.
"""

from __future__ import annotations

import functools
import inspect
import io
import re
import struct
from typing import Any, Callable

from PIL import Image

from .. import report, settings
from ..deferred import cached
from ..deferred import image as deferred
from ..deferred.image import SLOT
from ..records import Declined
from .mechanics import Group, Moved, Patch, is_compiling, require_used

_PNG, _WEBP = 0, 1
classes: list[Any] = []  # their modules are imported with the patches

_FAULTY = "the file is damaged, cut short or laid out unusually"
_ALTERED = "`draft` or other code has changed how Pillow decodes it"
_JPEG_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
_PNG_BYTES_LEFT, _WEBP_LOADED_FRAME = "_PngImageFile__idat", "_WebPImageFile__loaded"


def _needs_decoding(image: Any) -> bool:
    return type(image) in classes and image.__dict__.get(SLOT) is None and settings.backend() == "npu"


def is_unread(image: Any) -> bool:
    """Whether it is a PNG or WebP file that `load` would look for in the cache."""
    return _needs_decoding(image) and deferred.is_supported and cached.current() is not None


def _require_plain(image: Any) -> None:
    if image.mode not in cached.MODES:
        raise Declined(f"the cache holds no images of mode {image.mode}")
    if getattr(image, "is_animated", False):
        raise Declined("the cache holds no animations")


def _only_tile(image: Any, codec: str) -> tuple[int, Any]:
    """Its offset and its decoder's arguments."""
    if image.decoderconfig or [tuple(tile[:2]) for tile in image.tile or ()] != [
        (codec, (0, 0, *image.size))
    ]:
        raise Declined(_ALTERED)
    return image.tile[0][2:]


def _read(image: Any, metadata: int) -> bytes:
    """More may follow the picture, even a whole archive. Hardly any picture needs 5 bytes for each pixel."""
    block = image.decodermaxblock
    try:
        image.fp.seek(0)
        return bytes(image.fp.read(((metadata + 5 * image.width * image.height) // block + 2) * block))
    except (AttributeError, OSError, ValueError):
        raise Declined("the file cannot be read") from None


def _decoded(mode: str, size: tuple[int, int], data: bytes, *decoder: Any, fill: int = 0) -> Image.Image:
    image = Image.new(mode, size, (fill,) * len(mode) if len(mode) > 1 else fill)
    try:
        image.frombytes(data, *decoder)
    except (OSError, ValueError):
        raise Declined(_FAULTY) from None
    return image


def _set_loaded(image: Any, pixels: Any) -> None:
    image.im, image.tile, image.readonly, image.map = pixels, [], 0, None


def _decode_jpeg(data: bytes, mode: str, size: tuple[int, int]) -> tuple[Image.Image, int]:
    at = 2
    while marker := _JPEG_MARKER.search(data, at):
        at = marker.end()
        if data[at - 1] == 0xD9:
            return _decoded(mode, size, data[:at], "jpeg", mode, ""), at
        at += int.from_bytes(data[at : at + 2], "big")
    raise Declined(_FAULTY)


def read_progressive(image: Any) -> Any:
    """Leaves the file where Pillow's decoding would. None for a baseline JPEG, or with no cache."""
    if not (image.info.get("progressive") and cached.current()):
        return None
    _require_plain(image)
    if _only_tile(image, "jpeg") != (0, (image.mode, "")):
        raise Declined(_ALTERED)
    data = _read(image, sum(len(content) for _, content in image.applist))
    pixels, end = cached.pixels_for(
        image, data, "jpeg", functools.partial(_decode_jpeg, data, image.mode, image.size)
    )
    image.fp.seek(min(end + -end % image.decodermaxblock, len(data)))
    return pixels


def _decode_png(
    data: bytes, mode: str, size: tuple[int, int], offset: int, *arguments: Any
) -> tuple[Image.Image, int]:
    parts, at = [], offset - 8
    while data[at + 4 : at + 8] == b"IDAT":
        end = at + 8 + struct.unpack_from(">I", data, at)[0]
        parts.append(data[at + 8 : end])
        at = end + 4
    if not parts or at + 8 > len(data):
        raise Declined(_FAULTY)
    # A stream that ends early passes or fails by how it is fed to the decoder. It leaves this corner unset.
    stream, corner = b"".join(parts), (max(0, size[0] - 2), max(0, size[1] - 2), *size)
    image = _decoded(mode, size, stream, "zip", *arguments, fill=91)
    if bytes([91] * len(mode)) in (last := image.crop(corner).tobytes()) and (
        last != _decoded(mode, size, stream, "zip", *arguments).crop(corner).tobytes()
    ):
        raise Declined(_FAULTY)
    return image, end


def _load_png(image: Any) -> None:
    _require_plain(image)
    if getattr(vars(image).get("png"), "im_n_frames", 1) is not None:
        raise Declined("the cache holds no animations")
    offset, raw_mode = _only_tile(image, "zip")
    config = (1,) if image.info.get("interlace") else ()
    data, how = _read(image, offset), (offset, raw_mode, *config)
    decode = functools.partial(_decode_png, data, image.mode, image.size, *how)
    pixels, end = cached.pixels_for(image, data, f"png {how}", decode)
    _set_loaded(image, pixels)
    image.decoderconfig = config
    image.fp.seek(end)
    setattr(image, _PNG_BYTES_LEFT, 0)
    image.load_end()  # Pillow reads the chunks after the pixels, and finds any fault in them, every time


class _WebPDecoder:
    """Pillow reads a WebP file when it opens it. By the time of `load` the file may hold something else."""

    def __init__(self, decoder: Any, data: bytes) -> None:
        self.decoder, self.data = decoder, data

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "decoder"), name)


def _open_webp(original: Any) -> Any:
    @functools.wraps(original)
    def _open(self: Any) -> None:
        if is_compiling() or not is_unread(self):
            return original(self)
        start = self.fp.tell()
        original(self)
        if vars(self).get(_WEBP_LOADED_FRAME) == -1 and "_decoder" in vars(self) and not self.is_animated:
            self.fp.seek(start)
            self._decoder = _WebPDecoder(self._decoder, bytes(self.fp.read()))

    return _open


def _decode_webp(data: bytes, mode: str, size: tuple[int, int]) -> tuple[Image.Image, int]:
    try:
        image = classes[_WEBP](io.BytesIO(data))
        image.load()
    except (OSError, EOFError, SyntaxError):
        raise Declined(_FAULTY) from None
    if (image.mode, image.size, image.info.get("timestamp"), image.info.get("duration")) != (
        mode,
        size,
        0,
        0,
    ):
        raise Declined("the cache holds no animations")
    return image, len(data)


def _load_webp(image: Any) -> None:
    _require_plain(image)
    decoder = vars(image).get("_decoder")
    if type(decoder) is not _WebPDecoder or image.tile or vars(image)[_WEBP_LOADED_FRAME] != -1:
        raise Declined("it was opened before the cache was on, or has been altered")
    decode = functools.partial(_decode_webp, decoder.data, image.mode, image.size)
    image._decoder = decoder.decoder
    _set_loaded(image, cached.pixels_for(image, decoder.data, "webp", decode)[0])
    image.info.update(timestamp=0, duration=0)
    setattr(image, _WEBP_LOADED_FRAME, 0)


def _loading(index: int, from_cache: Callable[[Any], None]) -> Callable[[Any], Any]:
    def make(original: Any) -> Any:
        cls = classes[index]

        def load(self: Any, *args: Any, **kwargs: Any) -> Any:
            stock_load = original.__get__(self) if original else super(cls, self).load
            if args or kwargs or is_compiling() or not _needs_decoding(self):
                return stock_load(*args, **kwargs)
            if not (is_unread(self) and "_exclusive_fp" in vars(self)):
                with report.declined("decode", cached.UNCACHED):
                    return stock_load()
            try:
                from_cache(self)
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


_FROM_CACHE = "With a cache of decoded pixels, takes them from there"

PATCHES = _PluginGroup(
    [
        Patch(
            "PIL.PngImagePlugin.PngImageFile.load", _loading(_PNG, _load_png), _FROM_CACHE, is_addition=True
        ),
        Patch("PIL.WebPImagePlugin.WebPImageFile.load", _loading(_WEBP, _load_webp), _FROM_CACHE),
        Patch(
            "PIL.WebPImagePlugin.WebPImageFile._open",
            _open_webp,
            "With a cache, keeps the file's bytes for `load`",
        ),
    ],
)
