import io
import os
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from torchvision.transforms import v2

av = pytest.importorskip("av")

from video import clips  # noqa: E402

from torchvision_npu import profile  # noqa: E402
from torchvision_npu.testing.video import video_outcomes  # noqa: E402
from torchvision_npu.video import host, read_frames  # noqa: E402

PLANNED = {("host", "")}
LONG = [*clips.FOR_DVPP, *clips.OTHERS]


def read(*args, **kwargs):
    return torchvision.io.read_video(*args, **{"pts_unit": "sec", **kwargs})


@pytest.mark.parametrize("name", clips.RECIPES)
def test_whole_clip_equals_pyav(clip, name):
    expected, times = clips.plain(clip(name))
    with profile() as seen:
        frames, _, info = read(clip(name))
    assert clips.routes(seen) == PLANNED
    assert frames.dtype == torch.uint8 and frames.is_contiguous()
    assert torch.equal(frames, expected)
    assert torchvision.io.read_video_timestamps(clip(name), "sec") == (times, info["video_fps"])


@pytest.mark.parametrize("name", LONG)
def test_ranges(clip, name):
    expected, times = clips.plain(clip(name))
    for start, end in clips.ranges(times):
        with profile() as seen:
            frames = read(clip(name), start, end)[0]
        assert torch.equal(frames, expected[clips.between(times, start, end)]), (start, end)
        assert clips.routes(seen) == PLANNED


@pytest.mark.parametrize("name", LONG)
def test_chosen_frames(clip, name):
    expected = clips.plain(clip(name))[0].permute(0, 3, 1, 2)
    for indices in [0], [-1], [31, 2, 2, 23, -3], [11, 34], range(1, len(expected), 3):
        with profile() as seen:
            assert torch.equal(read_frames(clip(name), indices), expected[list(indices)]), indices
        assert clips.routes(seen) == PLANNED


@pytest.mark.parametrize(
    ("name", "indices", "packets"),
    [
        ("b-frames.mp4", [24], 1),  # a key frame
        ("b-frames.mp4", [0, 36], 2),
        ("b-frames.mp4", [8], 4),  # 0, 4, 2 and 8, without the B-frames that nothing refers to
        ("raw.h264", [20], 4),
        ("h265.mp4", [8], 4),
        ("no-b-frames.mp4", [15], 4),
        ("vp9.webm", [13], 2),
    ],
)
def test_only_the_needed_packets_are_decoded(clip, monkeypatch, name, indices, packets):
    sent, frames_of = [], host._frames

    def counting(decoder, run):
        run = list(run)
        sent.extend(run)
        return frames_of(decoder, run)

    monkeypatch.setattr(host, "_frames", counting)
    read_frames(clip(name), indices)
    assert len(sent) == packets


def test_colours_that_change_on_the_way(clip, tmp_path):
    second = clips.write(tmp_path / "second.h264", count=3, params="colormatrix=bt709")
    path = clips.joined(tmp_path / "both.h264", clip("raw.h264"), second)
    assert torch.equal(read(path)[0], clips.plain(path)[0])


def test_ticks_are_the_default_unit(clip):
    path = clip("variable-rate.mp4")
    ticks, _ = torchvision.io.read_video_timestamps(path)
    assert all(type(tick) is int for tick in ticks)
    assert torch.equal(torchvision.io.read_video(path, ticks[7], ticks[19])[0], clips.plain(path)[0][7:20])


def test_a_range_before_the_first_frame_is_empty(clip):
    assert read(clip("transport.ts"), 0, 0.01)[0].shape == (0, 1, 1, 3)


def test_raw_stream_is_timed_by_its_own_rate(tmp_path, monkeypatch):
    monkeypatch.setattr(clips, "FPS", 10)
    times, rate = torchvision.io.read_video_timestamps(clips.write(tmp_path / "a.h264", count=5), "sec")
    assert (times, rate) == ([Fraction(n, 10) for n in range(5)], 10)


def test_raw_stream_with_scaling_lists(tmp_path):
    path = clips.write(tmp_path / "a.h264", params="cqm4=" + ",".join(map(str, range(10, 26))))
    with profile() as seen:
        assert torch.equal(read(path)[0], clips.plain(path)[0])
    assert clips.routes(seen) == PLANNED


def test_audio(clip):
    _, whole, info = read(clip("sound.mkv"))
    with av.open(clip("sound.mkv")) as container:
        expected = np.concatenate([frame.to_ndarray() for frame in container.decode(audio=0)], 1)
    assert info == {"video_fps": 25.0, "audio_fps": 16000}
    assert np.array_equal(whole, expected)

    _, part, _ = read(clip("sound.mp4"), 0.5, 1.0)
    assert part.dtype == torch.float32 and abs(part.shape[1] - 8000) <= 2 * 1024  # cut by whole blocks
    _, none, info = read(clip("b-frames.mp4"))
    assert (none.shape, none.dtype, info) == ((1, 0), torch.float32, {"video_fps": 25.0})


def test_a_range_in_ticks_warns_that_audio_has_other_ticks(clip):
    with pytest.warns(UserWarning, match="Use 'sec'"):
        torchvision.io.read_video(clip("sound.mp4"), 512, 2048)


@pytest.mark.parametrize("name", ["sound.mp4", "raw.h264"])
def test_paths_and_file_objects(clip, name):
    expected = clips.plain(clip(name))[0]
    for source in Path(clip(name)), os.fsencode(clip(name)), io.BytesIO(Path(clip(name)).read_bytes()):
        assert torch.equal(read(source)[0], expected)


def test_file_object_can_be_read_again(clip):
    file = io.BytesIO(Path(clip("sound.mp4")).read_bytes())
    expected = clips.plain(clip("sound.mp4"))[0]
    with profile() as seen:
        assert len(torchvision.io.read_video_timestamps(file)[0]) == 40
        assert torch.equal(read(file)[0], expected)
        assert torch.equal(read_frames(file, [7])[0].permute(1, 2, 0), expected[7])
    assert clips.routes(seen) == PLANNED and file.tell() == 0


def test_colon_in_a_name_is_not_a_protocol(clip, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with profile() as seen:
        frames = read(clips.joined("12:30.mp4", clip("b-frames.mp4")))[0]
    assert torch.equal(frames, clips.plain(clip("b-frames.mp4"))[0])
    assert clips.routes(seen) == PLANNED
    with pytest.raises(FileNotFoundError, match=r"12:31\.mp4"):
        read("12:31.mp4")


@pytest.mark.parametrize("unit", ["pts", "sec"])
def test_times_from_a_tensor(clip, unit):
    path = clip("b-frames.mp4")
    ticks, _ = torchvision.io.read_video_timestamps(path)
    start, end = torch.tensor([ticks[7], ticks[18]] if unit == "pts" else [0.3, 0.75])
    with profile() as seen:
        frames = read(path, start, end, pts_unit=unit)[0]
    assert torch.equal(frames, clips.plain(path)[0][7:19])
    assert clips.routes(seen) == PLANNED


def test_misspelt_unit_warns(clip):
    for function in torchvision.io.read_video, torchvision.io.read_video_timestamps:
        with pytest.warns(UserWarning, match="'seconds' is taken as 'pts'"):
            function(clip("b-frames.mp4"), pts_unit="seconds")


def test_kinds_of_indices(clip):
    path = clip("b-frames.mp4")
    expected = read(path, output_format="tchw")[0]
    for indices in (
        torch.tensor([5, 1]),
        np.array([5, 1]),
        (n for n in (5, 1)),
        [np.int64(5), torch.tensor(1)],
    ):
        assert torch.equal(read_frames(path, indices), expected[[5, 1]])
    assert read_frames(path, []).shape == (0, 3, 128, 144)
    for indices in [1.0], torch.tensor([True, False]), [[1]]:
        with pytest.raises(TypeError, match="must be integers"):
            read_frames(path, indices)
    for index in 40, -41:
        with pytest.raises(IndexError, match=f"b-frames.mp4 has 40 frames, so there is no frame {index}"):
            read_frames(path, [0, index])


def test_bad_arguments(clip):
    with pytest.raises(ValueError, match="output_format"):
        read(clip("b-frames.mp4"), output_format="CTHW")
    with pytest.raises(ValueError, match="before start_pts"):
        read(clip("b-frames.mp4"), 2, 1)
    with pytest.raises(TypeError, match="a path or a binary file"):
        read(None)
    with open(clip("b-frames.mp4")) as text, pytest.raises(TypeError, match="a path or a binary file"):
        read(text)
    with pytest.raises(TypeError, match="BytesIO"):
        read(Path(clip("b-frames.mp4")).read_bytes())
    with pytest.raises(ValueError, match="end_pts must be a number"):
        read(clip("b-frames.mp4"), 0, float("nan"), pts_unit="pts")


@pytest.mark.parametrize("threads", [1, 4])
def test_any_thread_count_gives_the_same_frames_and_leaves_no_thread(clip, monkeypatch, threads):
    path = clip("b-frames.mp4")
    expected = clips.plain(path)[0]
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    before = set(os.listdir("/proc/self/task"))
    frames = read(path)[0]
    assert clips.threads_since(before) == set()
    assert torch.equal(frames, expected)


def test_transforms_take_clips(clip, npu):
    frames = read_frames(clip("b-frames.mp4"), range(0, 40, 5))
    steps = v2.RandomResizedCrop(64, antialias=True), v2.RandomHorizontalFlip(1)
    recipe = v2.Compose([*steps, v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.4] * 3, [0.2] * 3)])
    results = []
    for backend in "npu", "PIL":
        torchvision.set_image_backend(backend)
        torch.manual_seed(0)
        results.append(recipe(torchvision.tv_tensors.Video(frames)))
    assert results[0].shape == (8, 3, 64, 64)
    torch.testing.assert_close(*results)


def test_check_passes_and_restores_the_backend():
    torchvision.set_video_backend("pyav")
    outcomes = list(video_outcomes())
    assert len(outcomes) == 9
    assert {(outcome.route, outcome.difference, outcome.bound) for outcome in outcomes} == {("host", 0, 0)}
    assert torchvision.get_video_backend() == "pyav"
