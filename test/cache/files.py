"""Image files for the cache's tests, and ways to look at the cache."""

import os
import struct
import zlib

import numpy as np
from PIL import Image
from support import encode_drawing, noise, pillow

import torchvision_npu
from torchvision_npu.deferred import cached

KINDS = {
    "baseline": ("RGB", "JPEG", {}),
    "baseline gray": ("L", "JPEG", {}),
    "progressive": ("RGB", "JPEG", {"progressive": True}),
    "progressive gray": ("L", "JPEG", {"progressive": True}),
    "png": ("RGB", "PNG", {}),
    "png rgba": ("RGBA", "PNG", {}),
    "png gray with alpha": ("LA", "PNG", {}),
    "png gray": ("L", "PNG", {}),
    "png gray with a clear level": ("L", "PNG", {"transparency": 7}),
    "png palette": ("P", "PNG", {}),
    "png palette with a clear entry": ("P", "PNG", {"transparency": 3}),
    "webp": ("RGB", "WEBP", {}),
    "webp rgba": ("RGBA", "WEBP", {"lossless": True}),
}


def make(kind, size=(83, 61), seed=0):
    return encode_drawing(noise, size, seed, *KINDS[kind])


def chunk(name, content=b""):
    return struct.pack(">I", len(content)) + name + content + struct.pack(">I", zlib.crc32(name + content))


def gray_png(size, *chunks, interlace=0):
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", *size, 8, 0, 0, 0, interlace))
    return b"\x89PNG\r\n\x1a\n" + header + b"".join(chunks) + chunk(b"IEND")


def entries(cache):
    return sorted(path for path in cache.glob("*/*") if path.name != "ledger")


def use(cache):
    block = min(os.statvfs(cache).f_frsize, 1 << 16)
    return sum(-(-path.stat().st_size // block) * block for path in entries(cache))


def counts(profile):
    return profile.calls("cache hit"), profile.calls("cache miss")


def read(*files):
    """Checks each file's pixels against Pillow's. Returns the hits and the misses."""
    with torchvision_npu.profile() as profile:
        for data in files:
            image = torchvision_npu.open_image(data)
            assert type(image) is Image.Image and np.array_equal(image, pillow(data))
    return counts(profile)


def as_new_process():
    cached._cache.cache_clear()
