"""The public functions, and the checks on their arguments."""

from __future__ import annotations

import inspect
import math
import operator
import warnings
from collections.abc import Iterable
from importlib import import_module
from typing import TYPE_CHECKING, Any, Callable

import torch

from ..engines import Declined

if TYPE_CHECKING:
    from fractions import Fraction

_OLDEST_PYAV = 14  # earlier ones lose frames after seeking into an open group, and keep their threads
_CURE = "Run pip install -U av"


def require_pyav() -> None:
    try:
        version = import_module("av").__version__
    except ImportError as error:
        raise ImportError(f"Reading video needs PyAV ({error}). {_CURE}") from error
    if int(version.partition(".")[0]) < _OLDEST_PYAV:
        raise ImportError(f"Reading video needs PyAV {_OLDEST_PYAV} or later, not {version}. {_CURE}")


def _time(name: str, value: Any) -> float | Fraction:
    """Timestamps kept in a tensor or an array come as its elements."""
    number = value.item() if hasattr(value, "item") else value
    if math.isnan(number):
        raise ValueError(f"{name} must be a number, not NaN")
    return number


def _is_seconds(pts_unit: str) -> bool:
    if pts_unit not in ("pts", "sec"):
        warnings.warn(f"pts_unit={pts_unit!r} is taken as 'pts'. For seconds, use 'sec'.", stacklevel=3)
    return pts_unit == "sec"


def read_video(
    filename: Any,
    start_pts: float | Fraction = 0,
    end_pts: float | Fraction | None = None,
    pts_unit: str = "pts",
    output_format: str = "THWC",
) -> tuple[torch.Tensor, torch.Tensor, dict[str, Any]]:
    """Returns uint8 frames, audio `[channels, samples]`, and a dict with `video_fps` and `audio_fps`.

    Both ends of the range are included, as is the frame still on screen at `start_pts`. They are in seconds
    if `pts_unit` is 'sec', otherwise in ticks of the stream's time base. `output_format` is 'THWC' or 'TCHW'.
    Under the 'npu' backend, a long clip's frames on the CPU are decoded when they are used.
    """
    request = _request(start_pts, end_pts, output_format)
    require_pyav()
    from . import reading

    return reading.video(filename, *request, _is_seconds(pts_unit))


def _request(start_pts: Any, end_pts: Any, output_format: str) -> tuple[Any, Any, bool]:
    layout = output_format.upper()
    if layout not in ("THWC", "TCHW"):
        raise ValueError(f"output_format must be 'THWC' or 'TCHW', not {output_format!r}")
    start = _time("start_pts", start_pts)
    end = math.inf if end_pts is None else _time("end_pts", end_pts)
    if end < start:
        raise ValueError(f"end_pts ({end_pts}) is before start_pts ({start_pts})")
    return start, end, layout == "TCHW"


def read_video_timestamps(filename: Any, pts_unit: str = "pts") -> tuple[list[Any], float | None]:
    """Returns each frame's time, as ticks or with 'sec' as a `Fraction` of seconds, and the frame rate."""
    require_pyav()
    from . import reading

    return reading.timestamps(filename, _is_seconds(pts_unit))


def before_stock(reader: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Calls one of the two above where it does better than torchvision's own, and otherwise declines."""
    try:
        call = inspect.signature(reader).bind(*args, **kwargs)
        call.apply_defaults()
        given, is_video = call.arguments, reader is read_video
        request = _request(given["start_pts"], given["end_pts"], given["output_format"]) if is_video else None
        require_pyav()
    except (AttributeError, ImportError, TypeError, ValueError):
        raise Declined("an argument is wrong, or PyAV is too old") from None
    from . import reading

    if request:
        return reading.video(given["filename"], *request, given["pts_unit"] == "sec", before_stock=True)
    return reading.timestamps(given["filename"], given["pts_unit"] == "sec", before_stock=True)


def read_frames(filename: Any, indices: Iterable[int]) -> torch.Tensor:
    """Returns `read_video(filename, output_format='TCHW')[0][indices]`, decoding only what those frames need.

    Indices may be in any order, repeated, or negative to count from the end. Unlike `read_video`, it turns
    the frames as the container asks, so that a phone's portrait video is upright.
    """
    # An array's own list keeps masks and floats recognisable.
    listed = list(indices.tolist() if hasattr(indices, "tolist") else indices)
    for index in listed:
        if isinstance(index, bool) or not hasattr(index, "__index__"):
            raise TypeError(f"indices must be integers, not {type(index).__name__}")
    require_pyav()
    from . import reading

    return reading.frames(filename, [operator.index(index) for index in listed])
