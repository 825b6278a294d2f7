"""What a script can see of Pillow, as plain values that compare across patched and unpatched runs."""

import hashlib
import io
import re
import warnings
from contextlib import contextmanager

import numpy as np
import torch
import torchvision
from PIL import Image, ImagePalette, JpegImagePlugin
from support import stock

from torchvision_npu.deferred.image import pixels_of

# The pixels, which are read only when a test chooses to, Pillow's own lazy caches, and its WebP decoder.
_NOT_ATTRIBUTES = ("im", "_im", "_exif", "pyaccess", "_decoder", "_WebPImageFile__physical_frame")

_PLAIN = {int, float, bool, str, type(None)}


@contextmanager
def unpatched():
    with stock():
        for owner in Image, Image.Image, JpegImagePlugin.JpegImageFile:
            for value in vars(owner).values():
                code = getattr(getattr(value, "fget", value), "__code__", None)
                assert code is None or "patches" not in code.co_filename.split("/")[-2:], value
        yield


def is_deferred(image):
    return pixels_of(image) is not None


def _text(value):
    """Without addresses, temporary names, and the suffix by which pickle finds a patched function."""
    return re.sub(r"0x[0-9a-fA-F]{6,}|/tmp\w{8}'|\.__wrapped__", "", str(value))


def _digest(data):
    return len(data), hashlib.md5(data).hexdigest()


def seen(value):
    """It leaves an image's pixels alone."""
    if type(value) in _PLAIN:
        return repr(value)
    if isinstance(value, Image.Image):
        state = {name: seen(item) for name, item in vars(value).items() if name not in _NOT_ATTRIBUTES}
        try:
            state["readonly"] = value.readonly
        except ValueError:
            state["readonly"] = "closed"
        return type(value), value.format, state
    if isinstance(value, io.IOBase):
        return type(value), "closed" if value.closed else value.seekable() and value.tell()
    if isinstance(value, torch.Tensor):
        return type(value), seen(value.numpy())
    if isinstance(value, np.ndarray) and value.dtype != object:
        return value.shape, value.dtype, value.strides, value.flags.writeable, _digest(value.tobytes())
    if isinstance(value, (bytes, bytearray)):
        return type(value), _digest(value)
    if isinstance(value, (dict, Image.Exif)):
        return type(value), {key: seen(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        if len(value) > 50 or _PLAIN.issuperset(map(type, value)):
            return repr(value)
        return type(value), [seen(item) for item in value]
    if isinstance(value, ImagePalette.ImagePalette):
        return type(value), value.mode, seen(value.palette)
    if hasattr(type(value), "getpixel"):  # Pillow's C object
        return type(value), value.mode, value.size, seen(list(value))
    return type(value), _text(repr(value))


def pixels(image):
    return seen(image), seen(image.tobytes()), seen(image.getpalette())


def _place(warning):
    """Pillow 11.3's `fromarray`, and Python 3.9's C arguments, blame one on the caller: our code."""
    text = str(warning.message)
    return None if "'mode' parameter is deprecated" in text or "using __int__" in text else warning.filename


def outcome(call, describe=seen):
    """The result or the error, and the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.simplefilter("ignore", ResourceWarning)  # the garbage collector chooses when
        try:
            result = "returned", describe(call())
        except Exception as error:
            result = "raised", type(error), _text(error)
    return result, [(warning.category, _text(warning.message), _place(warning)) for warning in caught]


def on_both(job):
    """What `job` gives under 'npu', and on stock Pillow."""
    with unpatched():
        expected = job()
    torchvision.set_image_backend("npu")
    return job(), expected
