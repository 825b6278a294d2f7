"""The sound track, cut sample for sample as torchvision cut it."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import av
import numpy as np
import torch

from .clip import Clip
from .requests import TimeRange

# A lossy decoder's output depends on where it started, so this has to stay torchvision's margin.
_TICKS_BEFORE = 6


def silence() -> torch.Tensor:
    return torch.empty((1, 0), dtype=torch.float32, device="cpu")


def read(clip: Clip, time_range: TimeRange) -> torch.Tensor:
    blocks = _decode(clip, time_range)
    times = time_range.choose(sorted(blocks))
    if not times:
        return silence()
    if len({len(blocks[time]) for time in times}) > 1:
        raise ValueError(f"{clip.name}: the number of audio channels changes. Read each part by itself.")
    samples = torch.from_numpy(np.concatenate([blocks[time] for time in times], axis=1))
    first, last = times[0], times[-1]
    ticks_per_sample = (last - first + 1) / samples.shape[1]
    return samples[:, int((time_range.start - first) / ticks_per_sample) if first < time_range.start else 0 :]


def _decode(clip: Clip, time_range: TimeRange) -> dict[int, Any]:
    blocks: dict[int, Any] = {}
    if clip.audio.codec_context is None:
        return blocks
    with suppress(av.FFmpegError):
        clip.container.seek(int(min(max(time_range.start - _TICKS_BEFORE, 0), 2**62)), stream=clip.audio)
        for frame in clip.container.decode(clip.audio):
            if frame.pts is not None:
                if frame.pts > time_range.end:
                    break
                blocks[frame.pts] = frame.to_ndarray()
    return blocks
