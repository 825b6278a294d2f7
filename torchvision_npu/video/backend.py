"""The video backend of this process."""

from __future__ import annotations

from .. import settings

name: str | None = None  # until the script sets one


def is_npu() -> bool:
    return name == "npu"


def is_on() -> bool:
    """The image backend speaks for video too, unless the script has set one for video."""
    return (name or settings.backend()) == "npu"
