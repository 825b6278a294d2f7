"""Opens files: as a deferred image for transforms, or as the loader's tensor."""

from __future__ import annotations

import io
import os
from typing import IO, Union

import numpy as np
import torch
from PIL import Image

from .. import report
from ..engines import Declined, selection
from ..engines.host import images, tensors
from ..engines.host.native import MISSING
from ..engines.host.sources import JpegSource
from ..records import jpeg
from .image import DeferredImage
from .tensor import fetch

File = Union[str, "os.PathLike[str]", bytes, bytearray, memoryview, IO[bytes]]


def _whole_jpeg(data: bytes, name: str) -> jpeg.Jpeg:
    parsed = jpeg.parse(data, name)
    if Image.MAX_IMAGE_PIXELS is not None and parsed.size[0] * parsed.size[1] > Image.MAX_IMAGE_PIXELS:
        raise Declined("more pixels than Image.MAX_IMAGE_PIXELS")  # Pillow warns or refuses
    images.require_decodable(parsed)
    return parsed


def _decode_now(data: bytes | IO[bytes], name: str, reason: object) -> Image.Image:
    with report.declined("decode", str(reason)):
        return jpeg.open_with_pillow(data, name)


def open_image(file: File) -> Image.Image:
    """Opens a path, a file's bytes or a binary file like `Image.open(file).convert("RGB")`.

    A whole baseline JPEG is decoded later, and only as far as the transforms need. Any other file is
    decoded by Pillow now, so a bad one raises here.
    """
    if isinstance(file, (bytes, bytearray, memoryview)):
        return _open_bytes(bytes(file), "<bytes>")
    if not isinstance(file, (str, os.PathLike)):
        return _open_bytes(file.read(), str(getattr(file, "name", "<file>")))
    with open(file, "rb", buffering=0) as stream:
        if not stream.seekable() or os.pread(stream.fileno(), len(jpeg.SIGNATURE), 0) == jpeg.SIGNATURE:
            return _open_bytes(stream.read(), os.fsdecode(file))
        # Pillow reads only what it needs, so a large file of junk costs nothing.
        return _decode_now(io.BufferedReader(stream), os.fsdecode(file), jpeg.NOT_JPEG)


def _open_bytes(data: bytes, name: str) -> Image.Image:
    if MISSING and not (fetch.is_for_device or selection.engine_for_loading()):
        return _decode_now(data, name, MISSING)
    try:
        parsed = _whole_jpeg(data, name)
    except Declined as declined:
        reason = str(declined)
    else:
        return DeferredImage(JpegSource(parsed), (), parsed.size, None)
    return _decode_now(data, name, reason)


def _pixels_on_host(image: Image.Image) -> torch.Tensor:
    if isinstance(image, DeferredImage):
        out = torch.empty((1, 3, image.height, image.width), dtype=torch.uint8, device="cpu")
        tensors.write(image._record, out[0])
        return out
    return torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous().unsqueeze(0)


def load_tensor(file: File) -> torch.Tensor:
    """Returns contiguous uint8 [1, 3, H, W] on the engine's device."""
    image = open_image(file)
    engine = None if fetch.will_be_pinned else selection.engine_for_loading()
    if engine is None:
        return _pixels_on_host(image)
    if isinstance(image, DeferredImage) and isinstance(image._record.source, JpegSource):
        try:
            return engine.decode(image._record.source.jpeg)
        except Declined as declined:
            report.note("sample", "host", reason=str(declined))
    return _pixels_on_host(image).to(torch.device(engine.device_type, engine.runtime.current_device()))
