"""Compares video reading under the 'npu' backend with PyAV, on clips made on the spot."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from time import perf_counter
from typing import Any, Callable, NamedTuple

import numpy as np
import torch

from .. import report
from ..video import api, backend, read_frames, read_video
from .outcome import Outcome

_DVPP_BOUND = 3
_FPS, _FRAMES = 25, 24
_INDICES = [22, 2, 13, 2]
_H264 = "libx264", "x264-params", "keyint=10:bframes=2:b-adapt=0:scenecut=0"
_H265 = "libx265", "x265-params", "keyint=10:bframes=2:b-adapt=0:scenecut=0:log-level=none"


class _Case(NamedTuple):
    label: str
    file: str
    encoder: tuple[str, str, str]
    colours: str = ""
    size: tuple[int, int] = 256, 144


_CASES = (
    _Case("H.264", "a.mp4", _H264),
    _Case("H.265", "b.mp4", _H265),
    _Case("raw H.264", "c.h264", _H264),
    _Case("BT.709 full", "d.mp4", _H264, ":colormatrix=bt709:fullrange=on"),
    _Case("170x130", "e.mp4", _H264, size=(170, 130)),  # shows whether the decoder pads rows
)


def video_outcomes() -> Iterator[Outcome]:
    """Leaves the video backend as it was."""
    try:
        api.require_pyav()
    except ImportError as error:
        yield _skipped("read_video", str(error))
        return
    import av

    with tempfile.TemporaryDirectory() as folder:
        for case in _CASES:
            if case.encoder[0] in av.codecs_available:
                yield from _outcomes(case, str(Path(folder, case.file)))
            else:
                yield _skipped(f"read_video {case.label}", f"this PyAV has no {case.encoder[0]} encoder")


def _skipped(name: str, reason: str) -> Outcome:
    return Outcome(name, "skipped", 0.0, None, 0.0, reason)


def _outcomes(case: _Case, path: str) -> Iterator[Outcome]:
    def read(first: int) -> torch.Tensor:
        return read_video(path, Fraction(first, _FPS), pts_unit="sec", output_format="TCHW")[0]

    _write(case, path)
    yield _compare(f"read_video {case.label}", lambda: read(0), path, slice(None))
    if case in _CASES[:2]:
        yield _compare(f"read_video {case.label} part", lambda: read(13), path, slice(13, None))
        yield _compare(f"read_frames {case.label}", lambda: read_frames(path, _INDICES), path, _INDICES)


def _write(case: _Case, path: str) -> None:
    import av

    encoder, option, parameters = case.encoder
    y, x = np.mgrid[: case.size[1], : case.size[0]]
    with av.open(path, "w") as container:
        stream = container.add_stream(encoder, _FPS, options={option: parameters + case.colours})
        assert isinstance(stream, av.video.stream.VideoStream)
        stream.width, stream.height = case.size
        for index in range(_FRAMES):
            waves = np.sin(np.stack([(x + 5 * index) / 9, (y - 3 * index) / 7, (x + y + 7 * index) / 13], -1))
            frame = av.VideoFrame.from_ndarray((127 + 120 * waves).astype(np.uint8), "rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def reference(path: str) -> torch.Tensor:
    """PyAV's frames, as [T, 3, H, W]."""
    import av

    with av.open(path) as container:
        frames: list[Any] = list(container.decode(video=0))
    pixels = np.stack([frame.to_ndarray(format="rgb24") for frame in frames])
    return torch.from_numpy(pixels).permute(0, 3, 1, 2)


@contextmanager
def _npu_backend() -> Iterator[None]:
    before, backend.name = backend.name, "npu"
    try:
        yield
    finally:
        backend.name = before


def _compare(name: str, read: Callable[[], torch.Tensor], path: str, part: slice | list[int]) -> Outcome:
    started = perf_counter()
    try:
        with _npu_backend(), report.profile() as profile:
            frames = read().cpu()
    except Exception as error:  # a check reports a failure and goes on
        return Outcome(
            name, "failed", math.inf, 0, perf_counter() - started, f"{type(error).__name__}: {error}"
        )
    seconds, row = perf_counter() - started, profile.rows[0]
    expected = reference(path)[part]
    bound = _DVPP_BOUND if row.engine == "dvpp" else 0
    if frames.shape != expected.shape:
        note = f"the shape is {list(frames.shape)}, not {list(expected.shape)}"
        return Outcome(name, row.engine, math.inf, bound, seconds, note)
    difference = (frames.short() - expected.short()).abs().max().item()
    return Outcome(name, row.engine, difference, bound, seconds, row.reason)
