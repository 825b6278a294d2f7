"""Containers without an index, in which a seek can land inside a frame, and the streams' own headers."""

import numpy as np
import pytest
import torch
import torchvision

av = pytest.importorskip("av")

from video import clips  # noqa: E402

from torchvision_npu import read_frames  # noqa: E402
from torchvision_npu.video import device, plan  # noqa: E402
from torchvision_npu.video.clip import Clip  # noqa: E402
from torchvision_npu.video.requests import Indices  # noqa: E402

COUNT = 150


def noisy(index, width, height):
    """Small frames of uneven size, so that several share one stamped block."""
    pixels = clips.picture(index, width, height).copy()
    pixels[:16] = np.random.default_rng(index).integers(0, 256, (16, width, 3))
    return pixels


def write(path, codec, **options):
    return clips.write(path, codec, count=COUNT, size=(64, 48), draw=noisy, **options)


def assert_every_range_is_right(path, step=3):
    expected = clips.plain(path)[0]
    ticks, _ = torchvision.io.read_video_timestamps(path)
    assert len(ticks) == len(expected) == COUNT
    for first in range(0, COUNT - 5, step):
        frames = torchvision.io.read_video(path, ticks[first], ticks[first + 5])[0]
        assert torch.equal(frames, expected[first : first + 6]), first
    for indices in [0], [-1], [131, 2, 77]:
        assert torch.equal(read_frames(path, indices).permute(0, 2, 3, 1), expected[indices])
    with av.open(path) as container:
        stamps = [frame.pts for frame in container.decode(video=0)]
    return ticks, stamps


@pytest.mark.parametrize(
    ("name", "codec", "b_frames"),
    [
        ("a.mpg", "mpeg2video", 0),
        ("a.mpg", "mpeg1video", 2),
        ("a.vob", "mpeg2video", 2),
        ("a.ts", "mpeg2video", 2),
        ("a.m1v", "mpeg1video", 0),
        ("a.m2v", "mpeg2video", 2),
    ],
)
def test_a_range_holds_the_frames_that_decoding_from_the_start_gives(tmp_path, name, codec, b_frames):
    ticks, stamps = assert_every_range_is_right(write(tmp_path / name, codec, b_frames=b_frames))
    assert ticks == stamps


def test_h264_in_a_program_stream_where_most_frames_have_no_stamp(tmp_path):
    ticks, stamps = assert_every_range_is_right(write(tmp_path / "a.mpg", "libx264"), step=11)
    assert None in stamps and ticks[0] == stamps[0]


def test_asf_stamps_h264_in_the_order_of_decoding(tmp_path):
    assert_every_range_is_right(write(tmp_path / "a.asf", "libx264"), step=11)


def test_a_late_range_of_a_program_stream_is_not_read_from_the_start(tmp_path, monkeypatch):
    path = write(tmp_path / "a.mpg", "mpeg2video", b_frames=0)
    ticks, _ = torchvision.io.read_video_timestamps(path)
    origins, packets = [], Clip.packets
    monkeypatch.setattr(
        Clip, "packets", lambda clip, at, *kind: origins.append(at) or packets(clip, at, *kind)
    )
    assert len(torchvision.io.read_video(path, ticks[120], ticks[125])[0]) == 6
    assert min(origins) > ticks[60]


@pytest.mark.parametrize("name", ["a.mpg", "a.ts"])
def test_audio_of_a_range_is_that_part_of_the_whole(tmp_path, name):
    path = clips.write(tmp_path / name, "mpeg2video", size=(64, 48), audio="mp2", seconds_of_audio=6)
    with av.open(path) as container:
        blocks = [(frame.pts * frame.time_base, frame.to_ndarray()) for frame in container.decode(audio=0)]
    for first in range(0, len(blocks) - 4, 5):
        audio = torchvision.io.read_video(path, blocks[first][0], blocks[first + 3][0], "sec")[1]
        expected = np.concatenate([samples for _, samples in blocks[first : first + 4]], 1)
        # MP2's decoder carries its rounding error from each sample to the next.
        assert audio.shape == expected.shape and np.abs(audio.numpy() - expected).max() <= 1, first


@pytest.mark.parametrize(
    ("name", "codec", "params", "level", "is_interlaced"),
    [
        ("a.mp4", "libx264", "level=3.1", 31, False),
        ("a.h264", "libx264", "level=5.2:interlaced=1", 52, True),
        ("a.mp4", "libx265", "level-idc=5.2", 156, False),
        ("a.h265", "libx265", "level-idc=4:interlace=tff", 120, True),
    ],
)
def test_level_and_fields_are_known_on_any_pyav(tmp_path, name, codec, params, level, is_interlaced):
    with Clip(clips.write(tmp_path / name, codec, params, count=3)) as clip:
        found = device._format(clip, plan.make(clip, Indices([0], name)))
    assert (found.level, found.is_interlaced) == (level, is_interlaced)
