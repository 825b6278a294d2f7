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
    if clip.audio.codec_context is None:
        return {}
    start = max(time_range.start - _TICKS_BEFORE, 0)
    origins = clip.origins(start, "audio") if clip.is_block_stamped else [int(min(start, 2**62))]
    for origin in origins:
        blocks = _decode_from(clip, origin, time_range.end)
        # A block overlaps the one before it, so the first after a seek is not exact.
        if sum(time <= time_range.start for time in blocks) > 1:
            break
    return blocks


def _decode_from(clip: Clip, origin: int, end: float) -> dict[int, Any]:
    blocks = {}
    with suppress(av.FFmpegError):
        for frame in clip.frames(origin, "audio"):
            if frame.pts is not None:
                if frame.pts > end:
                    break
                blocks[frame.pts] = frame.to_ndarray()
    return blocks
