"""Tells a damaged file from a failing device, after a decode has gone wrong."""

from __future__ import annotations

from ...records.jpeg import Jpeg, open_with_pillow
from .native import MISSING, core

REASON = "the JPEG's data is damaged"


def is_damaged(jpeg: Jpeg) -> bool:
    """Only a whole decode shows damage inside the scan. Without the C core, only what Pillow refuses does."""
    if MISSING:
        try:
            open_with_pillow(jpeg.data, jpeg.name)
        except OSError:
            return True
        return False
    try:
        core.decode_jpeg(jpeg.data, (0, 0, *jpeg.size[::-1]), 1)
    except core.JpegError:
        return True
    return False
