"""Opens files: as a deferred image for transforms, or as the loader's tensor."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any, NamedTuple, Union

import numpy as np
import PIL.JpegImagePlugin
import torch
from PIL import Image

from .. import originals, report, settings
from ..engines import selection
from ..engines.host import engine, samples
from ..engines.host.opening import Request, opened
from ..records import Declined
from ..records.program import Program, compiled
from ..records.source import Source
from ..sources import jpeg_header as jpeg
from ..sources.errors import naming_errors
from ..sources.jpeg import JpegSource
from . import cached
from .image import begin_use, derived, of_source, pixels_of, require_supported

File = Union[str, "os.PathLike[str]", bytes, bytearray, memoryview, IO[bytes]]

# Pillow takes as long over a header as the core over a resize, and most files of a dataset have the same
# few application segments. So `info` is kept by those segments, if they are short and cannot warn.
_infos: dict[bytes, dict[Any, Any]] = {}
_MOST_INFOS, _LONGEST_METADATA = 256, 8192
_UNSHARED_INFO = frozenset(("exif", "mp", "photoshop"))
_JPEG_METHODS = "__init__", "_open", "load", "load_prepare", "load_read", "load_end"
_BLANK = Image.Image()
# A JPEG's own way calls none of these on the whole file, so it would pass a wrapper by.
_pillow_is_unwrapped = originals.watching(
    PIL,
    {
        "Image.open": "PIL.Image",
        "Image.Image.convert": "PIL.Image",
        "ImageFile.ImageFile.load": "PIL.ImageFile",
        **{f"JpegImagePlugin.JpegImageFile.{name}": "PIL" for name in _JPEG_METHODS},
    },
)


def _info(file: jpeg.Jpeg) -> dict[Any, Any]:
    """Pillow's, with its errors and warnings."""
    metadata = file.metadata
    info = _infos.get(metadata)
    if info is None:
        with naming_errors(file.name):
            info = Image.open(io.BytesIO(file.without_tables)).info
        if len(metadata) <= _LONGEST_METADATA and _UNSHARED_INFO.isdisjoint(info):
            if len(_infos) >= _MOST_INFOS:
                _infos.clear()
            _infos[metadata] = info
    return dict(info)


def _open_with_pillow(file: IO[bytes], name: str, reason: str) -> Image.Image:
    """Pillow's `load` then asks the core and the cache, unless they have just declined the file."""
    begin_use()
    with naming_errors(name), settings.using("npu"):
        image = Image.open(file)
        is_offered = (
            image.format in ("PNG", "WEBP") or image.info.get("progressive") or reason == originals.WRAPPED
        )
        if is_offered and engine.has_core:
            return image.convert("RGB")
        with report.declined("decode", reason), settings.using("PIL"):
            return image.convert("RGB")


@contextmanager
def _stream_of(file: File) -> Iterator[tuple[IO[bytes], str]]:
    """One that can seek, at its start, with the file's name."""
    if isinstance(file, (str, os.PathLike)):
        with open(file, "rb", buffering=0) as stream:
            yield stream if stream.seekable() else io.BytesIO(stream.read()), os.fsdecode(file)
    elif isinstance(file, (bytes, bytearray, memoryview)):
        yield io.BytesIO(file), "<bytes>"
    else:
        with suppress(AttributeError, io.UnsupportedOperation):
            file.seek(0)
        yield io.BytesIO(file.read()), str(getattr(file, "name", "<file>"))


class _JpegFile(NamedTuple):
    source: Source
    info: dict[Any, Any]


def _open(file: File, is_for_device: bool = False) -> _JpegFile | Image.Image:
    """Pillow reads only what it needs of any other file, so a large one of junk costs nothing."""
    with _stream_of(file) as (stream, name):
        try:
            if engine.has_core or not is_for_device:
                require_supported()
            if not _pillow_is_unwrapped():
                raise Declined(originals.WRAPPED)
            if stream.read(3) != jpeg.SIGNATURE:
                raise Declined(jpeg.NOT_JPEG)
            stream.seek(0)
            request = Request("JPEG", "RGB", most_pixels=Image.MAX_IMAGE_PIXELS, name=name)
            source = opened(stream.read(), request, cached.current()).source
        except Declined as declined:
            reason = declined.reason
        else:
            return _JpegFile(source, _info(source.jpeg))
        stream.seek(0)
        with io.BufferedReader(stream) if isinstance(stream, io.FileIO) else stream as buffered:
            return _open_with_pillow(buffered, name, reason)


def open_image(file: File) -> Image.Image:
    """Opens a path, a file's bytes or a binary file like `Image.open(file).convert("RGB")`.

    A whole JPEG is decoded later, and only as far as the transforms need. So is a PNG or WebP file that
    has decoded before. Any other is decoded now, so a bad one raises here.
    """
    found = _open(file)
    if isinstance(found, Image.Image):
        return found
    image = derived(_BLANK, of_source(found.source))
    image.info = found.info
    return image


def _tensor_on_host(found: _JpegFile | Image.Image) -> torch.Tensor:
    if isinstance(found, _JpegFile) and engine.has_core:
        program = Program(found.source)
    elif pixels := pixels_of(found):
        program = compiled(pixels.record())
    else:
        image = JpegSource(found.source.jpeg).with_pillow() if isinstance(found, _JpegFile) else found
        return torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous().unsqueeze(0)
    out = torch.empty((1, *program.pixel_shape), dtype=torch.uint8, device="cpu")
    samples.write([(program, out, 0)], 1)
    return out


def load_tensor(file: File) -> torch.Tensor:
    """Returns contiguous uint8 [1, 3, H, W] on the engine's device."""
    is_for_device = selection.engine_for_loading() is not None
    found = _open(file, is_for_device)
    if not (is_for_device and (device := selection.opened().device_engine)):
        return _tensor_on_host(found)
    if isinstance(found, _JpegFile):
        try:
            return device.decode(found.source.jpeg)
        except Declined as declined:
            report.note("sample", "host", reason=declined.reason)
    return _tensor_on_host(found).to(device.device_type)
