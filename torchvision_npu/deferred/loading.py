"""Opens files: as a deferred image for transforms, or as the loader's tensor."""

from __future__ import annotations

import io
import os
from time import perf_counter
from typing import IO, Any, Union

import numpy as np
import torch
from PIL import Image

from .. import report
from ..engines import selection
from ..engines.host import engine as host
from ..native import MISSING
from ..records import Declined
from ..sources import jpeg_header as jpeg
from . import cached, fetch
from .image import derived, of_source, pixels_of, require_supported
from .pixels import DeferredPixels

File = Union[str, "os.PathLike[str]", bytes, bytearray, memoryview, IO[bytes]]

# Pillow takes as long over a header as the core over a resize, and most files of a dataset have the same
# few application segments. So `info` is kept by those segments, if they are short and cannot warn.
_infos: dict[bytes, dict[Any, Any]] = {}
_MOST_INFOS, _LONGEST_METADATA = 256, 8192
_UNSHARED_INFO = frozenset(("exif", "mp", "photoshop"))
_BLANK = Image.Image()


def _require_worthwhile() -> None:
    require_supported()
    if not (host.has_core or fetch.current().is_for_device or selection.engine_for_loading()):
        raise Declined(MISSING)


def _info(file: jpeg.Jpeg) -> dict[Any, Any]:
    """Pillow's, with its errors and warnings."""
    metadata = file.metadata
    info = _infos.get(metadata)
    if info is None:
        with jpeg.naming_errors(file.name):
            info = Image.open(io.BytesIO(file.without_tables)).info
        if len(metadata) <= _LONGEST_METADATA and _UNSHARED_INFO.isdisjoint(info):
            if len(_infos) >= _MOST_INFOS:
                _infos.clear()
            _infos[metadata] = info
    return dict(info)


def _decode_now(data: bytes | IO[bytes], name: str, reason: str) -> Image.Image:
    if cached.current():
        return cached.open_as_rgb(data, name, reason)
    started, (image, kind) = perf_counter(), jpeg.open_with_pillow(data, name)
    report.note("decode", report.STOCK, started, cached.UNCACHED if kind in ("PNG", "WEBP") else reason)
    return image


def open_image(file: File) -> Image.Image:
    """Opens a path, a file's bytes or a binary file like `Image.open(file).convert("RGB")`.

    A whole baseline JPEG is decoded later, and only as far as the transforms need. Any other file is
    decoded by Pillow now, so a bad one raises here.
    """
    if type(file) is not str and isinstance(file, (bytes, bytearray, memoryview)):
        return _open_bytes(bytes(file), "<bytes>")
    if type(file) is not str and not isinstance(file, (str, os.PathLike)):
        return _open_bytes(file.read(), str(getattr(file, "name", "<file>")))
    name = file if type(file) is str else os.fsdecode(file)
    with open(file, "rb", buffering=0) as stream:
        if not stream.seekable() or os.pread(stream.fileno(), 3, 0) == jpeg.SIGNATURE:
            return _open_bytes(stream.read(), name)
        # Pillow reads only what it needs, so a large file of junk costs nothing.
        with io.BufferedReader(stream) as buffered:
            return _decode_now(buffered, name, jpeg.NOT_JPEG)


def _open_bytes(data: bytes, name: str) -> Image.Image:
    try:
        _require_worthwhile()
        file = jpeg.parse(data, name)
        if Image.MAX_IMAGE_PIXELS is not None and file.size[0] * file.size[1] > Image.MAX_IMAGE_PIXELS:
            raise Declined("more pixels than Image.MAX_IMAGE_PIXELS")  # Pillow warns or refuses
        file = host.checked(file)
    except Declined as declined:
        reason = declined.reason
    else:
        image = derived(_BLANK, of_source(cached.jpeg_source(file)))
        image.info = _info(file)
        return image
    return _decode_now(data, name, reason)


def read_opened(image: Any) -> DeferredPixels:
    """Reads the file of a JPEG that Pillow has opened, and leaves it where Pillow's decoding would."""
    _require_worthwhile()
    if image.info.get("progressive"):
        raise Declined(jpeg.PROGRESSIVE)
    if image.mode not in ("RGB", "L"):
        raise Declined("a JPEG that is not 8-bit gray or three-channel")
    whole = "jpeg", (0, 0, *image.size), 0, (image.mode, "")
    if image.decoderconfig or [tuple(tile) for tile in image.tile] != [whole]:
        raise Declined("`draft` or other code has changed how Pillow decodes it")
    stream, block = image.fp, image.decodermaxblock
    # More may follow the picture, even a whole archive. No picture needs 4 bytes for each pixel.
    metadata = sum(len(content) for _, content in image.applist)
    stream.seek(0)
    data = bytes(stream.read(((metadata + 4 * image.width * image.height) // block + 2) * block))
    name = image.filename or getattr(stream, "name", None)
    file = jpeg.parse(data, os.fsdecode(name) if name and isinstance(name, (str, bytes)) else "<file>")
    if file.size != image.size[::-1] or file.channels != len(image.mode):
        raise Declined("the file has changed since it was opened")
    file = host.checked(file)
    position = len(file.data) + -len(file.data) % block
    if position < len(data):
        stream.seek(position)
    return of_source(cached.jpeg_source(file, file.channels), image.mode)


def _tensor_on_host(image: Image.Image) -> torch.Tensor:
    if pixels := pixels_of(image):
        out = torch.empty((1, 3, image.height, image.width), dtype=torch.uint8, device="cpu")
        host.write([(pixels.record(), out, 0)], 1)
        return out
    return torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous().unsqueeze(0)


def load_tensor(file: File) -> torch.Tensor:
    """Returns contiguous uint8 [1, 3, H, W] on the engine's device."""
    image = open_image(file)
    engine = selection.opened().device_engine if selection.engine_for_loading() else None
    if engine is None:
        return _tensor_on_host(image)
    if (pixels := pixels_of(image)) and (compressed := pixels.record().source.jpeg):
        try:
            return engine.decode(compressed)
        except Declined as declined:
            report.note("sample", "host", reason=declined.reason)
    return _tensor_on_host(image).to(engine.device_type)
