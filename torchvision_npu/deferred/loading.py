"""Opens files: as a deferred image for transforms, or as the loader's tensor."""

from __future__ import annotations

import io
import os
from contextlib import suppress
from typing import IO, Any, Union

import numpy as np
import torch
from PIL import Image

from .. import report, settings
from ..engines import selection
from ..engines.host import engine as host
from ..native import MISSING
from ..reasons import Cure, Reason
from ..records import Declined
from ..records.source import Source
from ..sources import jpeg_header as jpeg
from ..sources.odd_jpeg import OddJpegSource
from . import cached, fetch, files
from .image import begin_use, derived, of_source, pixels_of, require_supported
from .pixels import DeferredPixels

File = Union[str, "os.PathLike[str]", bytes, bytearray, memoryview, IO[bytes]]

# Pillow takes as long over a header as the core over a resize, and most files of a dataset have the same
# few application segments. So `info` is kept by those segments, if they are short and cannot warn.
_infos: dict[bytes, dict[Any, Any]] = {}
_MOST_INFOS, _LONGEST_METADATA = 256, 8192
_UNSHARED_INFO = frozenset(("exif", "mp", "photoshop"))
_BLANK = Image.Image()
# By the `decoderconfig` that `draft` sets.
_SCALES: dict[Any, int] = {(): 1, **{(scale, 0): scale for scale in (1, 2, 4, 8)}}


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


def _open_with_pillow(file: bytes | IO[bytes], name: str, reason: str) -> Image.Image:
    """For some formats, Pillow's `load` then asks the core and the cache."""
    begin_use()
    with jpeg.naming_errors(name), settings.using("npu"):
        image = Image.open(io.BytesIO(file) if isinstance(file, bytes) else file)
        if image.format in ("PNG", "WEBP") or (image.format == "JPEG" and image.info.get("progressive")):
            return image.convert("RGB")
        with report.declined("decode", reason), settings.using("PIL"):
            return image.convert("RGB")


def open_image(file: File) -> Image.Image:
    """Opens a path, a file's bytes or a binary file like `Image.open(file).convert("RGB")`.

    A whole JPEG is decoded later, and only as far as the transforms need. So is a PNG or WebP file that
    has decoded before. Any other is decoded now, so a bad one raises here.
    """
    if type(file) is not str and isinstance(file, (bytes, bytearray, memoryview)):
        return _open_bytes(bytes(file), "<bytes>")
    if type(file) is not str and not isinstance(file, (str, os.PathLike)):
        with suppress(AttributeError, io.UnsupportedOperation):
            file.seek(0)
        return _open_bytes(file.read(), str(getattr(file, "name", "<file>")))
    name = file if type(file) is str else os.fsdecode(file)
    with open(file, "rb", buffering=0) as stream:
        if not stream.seekable() or os.pread(stream.fileno(), 3, 0) == jpeg.SIGNATURE:
            return _open_bytes(stream.read(), name)
        # Pillow reads only what it needs, so a large file of junk costs nothing.
        with io.BufferedReader(stream) as buffered:
            return _open_with_pillow(buffered, name, jpeg.NOT_JPEG)


def _open_bytes(data: bytes, name: str) -> Image.Image:
    try:
        _require_worthwhile()
        file = jpeg.parse(data, name)
        if Image.MAX_IMAGE_PIXELS is not None and file.size[0] * file.size[1] > Image.MAX_IMAGE_PIXELS:
            raise Declined("more pixels than Image.MAX_IMAGE_PIXELS")  # Pillow warns or refuses
        if file.is_progressive and cached.current():
            raise Declined("its entry is found by what Pillow's `load` reads")
        file = host.checked(file)
    except Declined as declined:
        reason = declined.reason
    else:
        image = derived(_BLANK, of_source(cached.jpeg_source(file)))
        image.info = _info(file)
        return image
    return _open_with_pillow(data, name, reason)


def _checked(image: Any, data: bytes, scale: int) -> jpeg.Jpeg:
    name = image.filename or getattr(image.fp, "name", None)
    file = jpeg.parse(data, os.fsdecode(name) if name and isinstance(name, (str, bytes)) else "<file>")
    if tuple(-(-side // scale) for side in file.size) != image.size[::-1] or file.channels != image.layers:
        raise Declined("the file has changed since it was opened")
    return host.checked(file)


def _source_and_end(image: Any, data: bytes, scale: int) -> tuple[Source, int]:
    if scale > 1 or image.layers != len(image.mode):
        file = _checked(image, data, scale)
        return host.drafted(file, image.mode, scale), len(file.data)
    try:
        file = _checked(image, data, 1)
    except Declined as declined:
        if not (image.info.get("progressive") and host.has_core):
            raise
        odd = OddJpegSource(data, image.mode, image.size, Reason(declined.reason, Cure.CACHE))
        return files.vouched_for(odd), odd.end
    if file.is_progressive:
        return cached.progressive_source(file, data, image.mode), len(file.data)
    return cached.jpeg_source(file, file.channels), len(file.data)


def read_opened(image: Any) -> DeferredPixels:
    """Reads the file of a JPEG that Pillow has opened, and leaves it where Pillow's decoding would."""
    _require_worthwhile()
    if image.mode not in ("RGB", "L"):
        raise Declined("a JPEG that is not 8-bit gray or three-channel")
    whole = "jpeg", (0, 0, *image.size), 0, (image.mode, "")
    if image.decoderconfig not in _SCALES or [tuple(tile) for tile in image.tile] != [whole]:
        raise Declined(files.ALTERED)
    metadata, scale = sum(len(content) for _, content in image.applist), _SCALES[image.decoderconfig]
    data = files.read(image, files.most_bytes(image, metadata, scale))
    source, end = _source_and_end(image, data, scale)
    position = end + -end % image.decodermaxblock
    if position < len(data):
        image.fp.seek(position)
    return of_source(source, image.mode)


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
