"""Why a faster way was not taken, as a value that the profile's advice can act on."""

from __future__ import annotations

from enum import Enum, auto


class Cure(Enum):
    """What the user could change. `summary.py` has the words."""

    NONE_NEEDED = auto()  # stock code is the quick way here
    INSTALL_CORE = auto()
    INSTALL_DECODER = auto()
    CACHE = auto()
    LARGER_CACHE = auto()
    PILLOW_AND_CACHE = auto()
    CONVERT_TO_RGB = auto()
    CONVERT_LAST = auto()
    FAST = auto()


class Reason(str):
    """A sentence with a cure. One without is a plain string. Neither names a file or a size."""

    cure: Cure | None

    def __new__(cls, text: str, cure: Cure | None = None) -> Reason:
        reason = super().__new__(cls, text)
        reason.cure = cure
        return reason


def cure_of(reason: str) -> Cure | None:
    return getattr(reason, "cure", None)
