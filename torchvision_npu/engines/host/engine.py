"""What the host engine can do in this installation."""

from __future__ import annotations

from ...native import CURE, MISSING, core, cure_for
from ...records import Declined
from ...records.steps import Size, Step
from ...sources.jpeg import JpegSource
from ...sources.jpeg_header import Jpeg
from . import selfcheck
from .kernels import KERNELS

has_core = not MISSING

DIFFERS = "the installed Pillow computes it differently"


def require_core() -> None:
    if MISSING:
        raise Declined(MISSING)


def shortfall() -> str:
    """What the user should be warned of, or ''."""
    return MISSING and f"Stock code does the host's work, because {MISSING}. {CURE}"


def describe() -> dict[str, str]:
    if MISSING:
        return {"C core": f"{MISSING}, so stock code does the work. {CURE}"}
    formats = {"PNG": ("libdeflate", core.LIBDEFLATE), "WebP": ("libwebp", core.LIBWEBP)}
    libraries = {
        library: version or f"not built in, so Pillow decodes {name} files. {cure_for(library)}"
        for name, (library, version) in formats.items()
    }
    decoders = [f"decode of {name}" for name in formats if formats[name][1] and why_not_decoded(name)]
    withdrawn = ", ".join(sorted([*selfcheck.withdrawn(), *decoders]))
    kernels = f"left to Pillow, whose results differ: {withdrawn}" if withdrawn else "all agree with Pillow"
    return {"vector path": core.VECTORS, "libjpeg-turbo": core.LIBJPEG_TURBO, **libraries, "kernels": kernels}


def why_not_decoded(format: str) -> str:
    """For a PNG or WebP file that the core has a library for."""
    return "" if selfcheck.decodes_format_alike(format) else DIFFERS


def is_damaged(jpeg: Jpeg) -> bool:
    """Tells a damaged file from a failing device. Pillow notices only the worst damage."""
    try:
        return not (core.check_scan(jpeg.data) if has_core else JpegSource(jpeg).with_pillow())
    except OSError:
        return True


def require_runnable(step: Step, size: Size) -> None:
    """For a step with Pillow's arithmetic."""
    if type(step) not in KERNELS:
        raise Declined("the host engine has no kernel for it")
    if step.operation in selfcheck.withdrawn():
        raise Declined(DIFFERS)
    for reason, holds in KERNELS[type(step)].limits:
        if not holds(step, size):
            raise Declined(reason)
