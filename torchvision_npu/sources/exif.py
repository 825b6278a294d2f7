"""The orientation in EXIF data."""

from __future__ import annotations

import struct

_ORIENTATION_TAG, _SHORT = 0x0112, 3


def is_upright(tiff: bytes) -> bool:
    """Data that cannot be read counts as rotated."""
    order = ">" if tiff.startswith(b"MM") else "<"
    try:
        (directory,) = struct.unpack_from(f"{order}I", tiff, 4)
        (count,) = struct.unpack_from(f"{order}H", tiff, directory)
        for index in range(count):
            tag, kind, _, value = struct.unpack_from(f"{order}HHIH", tiff, directory + 2 + 12 * index)
            if tag == _ORIENTATION_TAG:
                return kind == _SHORT and value < 2
    except struct.error:
        return False
    return True
