"""Small image files of every kind that matters to deferral, and the ways to open one."""

import io
from functools import cache

import numpy as np
import pytest
from PIL import Image
from support import encode, noise

ORIENTATION = 0x0112


def picture(width, height, seed=0):
    """Noise over a ramp, short of the full range, so that autocontrast and equalize have work to do."""
    ramp = np.linspace(20, 140, width)[None, :, None] * (1, 0.7, 0.4)
    return Image.fromarray((ramp + np.asarray(noise(width, height, seed)) * 0.4).astype(np.uint8))


def turned(image, orientation):
    exif = Image.Exif()
    exif[ORIENTATION] = orientation
    return encode(image, exif=exif.tobytes())


def _overwritten(data, at, patch):
    return data[:at] + patch + data[at + len(patch) :]


@cache
def deferred_files():
    return {
        "4:2:0": encode(picture(45, 37), dpi=(72, 72), comment=b"hello"),
        "4:2:2": encode(picture(33, 48, 1), subsampling=1),
        "4:4:4": encode(picture(32, 32, 2), subsampling=0, quality=95),
        "one row": encode(picture(19, 1, 3)),
        "turned": turned(picture(40, 27, 4), 6),
        "gray": encode(picture(41, 30, 5).convert("L")),
        "trailer": encode(picture(45, 37, 6)) + bytes(70_000),
        "heavy metadata": encode(picture(36, 28, 7), icc_profile=bytes(9000)),
    }


@cache
def other_files():
    """Pillow may have to decode these, or refuses them."""
    image = picture(45, 37, 8)
    whole = encode(image, quality=95)
    scan = whole.index(b"\xff\xda")
    return {
        "progressive": encode(image, progressive=True),
        "CMYK": encode(image.convert("CMYK")),
        "MPO": encode(image, "MPO", save_all=True, append_images=[picture(45, 37, 9)]),
        "cut short": whole[:-400],
        "no end marker": whole[:-2],
        "header only": whole[: scan + 14],
        "damaged scan": _overwritten(whole, scan + 300, bytes(range(90, 130))),
        "marker in scan": _overwritten(whole, scan + 300, b"\xff\xc4"),
        "bad tables": _overwritten(whole, whole.index(b"\xff\xc4") + 5, b"\xff" * 8),
        "bad EXIF": encode(image, exif=b"Exif\0\0II*\0\x08\0\0\0\x09\0\x12\x01"),
        **{f"PNG {mode}": encode(image.convert(mode), "PNG") for mode in ("RGB", "RGBA", "L", "LA", "P")},
        "PNG with transparency": encode(image.convert("P"), "PNG", transparency=3),
    }


def all_files():
    return {**deferred_files(), **other_files()}


class Unseekable(io.RawIOBase):
    def __init__(self, data):
        self._file = io.BytesIO(data)

    def readable(self):
        return True

    def readinto(self, buffer):
        return self._file.readinto(buffer)


# Each takes the file's path, and gives what `Image.open` takes.
OPENERS = {
    "str": str,
    "Path": lambda path: path,
    "file": lambda path: path.open("rb"),
    "unbuffered file": lambda path: path.open("rb", buffering=0),
    "BytesIO": lambda path: io.BytesIO(path.read_bytes()),
    "unseekable": lambda path: Unseekable(path.read_bytes()),
}


@pytest.fixture
def folder(tmp_path):
    """Holds every kind of file, under its kind's name."""
    for name, data in all_files().items():
        (tmp_path / name).write_bytes(data)
    return tmp_path
