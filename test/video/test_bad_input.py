import os
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision

av = pytest.importorskip("av")

from video import clips  # noqa: E402

from torchvision_npu import profile  # noqa: E402
from torchvision_npu.video import memory, read_frames  # noqa: E402


def read(path, *span):
    return torchvision.io.read_video(path, *span, pts_unit="sec")


def test_missing_file(tmp_path):
    path = str(tmp_path / "absent.mp4")
    for kind in RuntimeError, FileNotFoundError:
        with pytest.raises(kind, match=r"File not found: .*absent\.mp4"):
            read(path)
    with pytest.raises(FileNotFoundError, match=r"absent\.mp4"):
        read_frames(path, [0])
    with pytest.warns(RuntimeWarning, match=r"absent\.mp4"):
        assert torchvision.io.read_video_timestamps(path) == ([], None)


@pytest.mark.parametrize("keep", [0, 0.5], ids=["empty", "without its index"])
def test_file_that_does_not_open(clip, tmp_path, keep):
    path = clips.damaged(clip("b-frames.mp4"), tmp_path / "bad.mp4", keep)
    cause = r"bad\.mp4 cannot be opened: Invalid data"
    with pytest.warns(RuntimeWarning, match=cause):
        frames, audio, info = read(path)
    assert (frames.shape, audio.shape, info) == ((0, 1, 1, 3), (1, 0), {})
    with pytest.warns(RuntimeWarning, match=cause):
        assert torchvision.io.read_video_timestamps(path) == ([], None)
    with pytest.raises(RuntimeError, match=cause):
        read_frames(path, [0])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ["empty.h264", "empty.h265", "empty.ts"])
def test_empty_stream(tmp_path, name):
    (tmp_path / name).touch()
    assert read(tmp_path / name)[0].shape == (0, 1, 1, 3)


def test_audio_only(tmp_path):
    path = clips.write(tmp_path / "song.mp4", count=0, audio="aac")
    frames, audio, info = read(path)
    assert (frames.shape, info) == ((0, 1, 1, 3), {"audio_fps": 16000})
    assert audio.shape[1] >= 25600
    assert torchvision.io.read_video_timestamps(path) == ([], None)
    with pytest.raises(RuntimeError, match=r"song\.mp4 has no video stream"):
        read_frames(path, [0])


def test_pipe_is_refused_rather_than_waited_for(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="pipe cannot seek"):
        read(tmp_path / "pipe")


def test_truncated_file_gives_the_frames_before_the_cut(tmp_path):
    whole = clips.write(tmp_path / "whole.mp4", muxer={"movflags": "faststart"})
    path = clips.damaged(whole, tmp_path / "cut.mp4", keep=0.7)
    with profile() as seen, pytest.warns(RuntimeWarning, match=r"cut\.mp4: decoding stopped early"):
        frames = read(path)[0]
    assert clips.routes(seen) == {("host", "the stream is damaged or irregular")}
    assert 12 < len(frames) < 40
    assert torch.equal(frames, clips.plain(whole)[0][: len(frames)])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert len(torchvision.io.read_video_timestamps(path)[0]) == len(frames)
        assert torch.equal(read(path, 0.52, 0.6)[0], frames[13:16])
        assert torch.equal(read_frames(path, [-1, 3]), frames[[-1, 3]].permute(0, 3, 1, 2))
        with pytest.raises(IndexError, match=r"cut\.mp4"):
            read_frames(path, [39])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("damage", [{"keep": 0.6}, {"noise_at": 0.5}], ids=["cut", "noise"])
@pytest.mark.parametrize("name", ["raw.h264", "transport.ts", "sound.mkv", "mpeg4.avi"])
def test_damage_gives_what_pyav_gives(clip, tmp_path, name, damage):
    path = clips.damaged(clip(name), tmp_path / name, **damage)
    assert torch.equal(read(path)[0], clips.plain(path)[0])


def test_noise_in_h265_spoils_only_its_own_group(clip, tmp_path):
    """FFmpeg cannot always notice it, and then promises nothing of the blocks that it hits."""
    frames = read(clips.damaged(clip("h265-closed.mkv"), tmp_path / "a.mkv", noise_at=0.5))[0]
    intact = clips.plain(clip("h265-closed.mkv"))[0]
    spoilt = [n for n, frame in enumerate(frames) if not torch.equal(frame, intact[n])]
    assert len(frames) == 40 and len({n // 12 for n in spoilt}) == 1


def test_stream_that_starts_between_key_frames(clip, tmp_path):
    data = Path(clip("transport.ts")).read_bytes()
    path = tmp_path / "late.ts"
    path.write_bytes(data[len(data) // 188 // 6 * 188 :])
    with profile() as seen:
        frames = read(path)[0]
    assert clips.routes(seen) == {("host", "the stream does not start with a key frame")}
    assert torch.equal(frames, clips.plain(clip("transport.ts"))[0][12:])


def test_frame_size_that_changes(clip, tmp_path):
    second = clips.write(tmp_path / "second.h264", size=(64, 48), count=5)
    path = clips.joined(tmp_path / "both.h264", clip("raw.h264"), second)
    with pytest.raises(ValueError, match=r"both\.h264: the frame size changes from 144x128 to 64x48"):
        read(path)
    assert torch.equal(read_frames(path, [42])[0].permute(1, 2, 0), clips.plain(second)[0][2])


def test_audio_channels_that_change(tmp_path):
    for channels, layout in (1, "mono"), (2, "stereo"):
        with av.open(str(tmp_path / f"{layout}.aac"), "w") as container:
            stream = container.add_stream("aac", 16000, layout=layout)
            frame = av.AudioFrame.from_ndarray(np.zeros((channels, 9000), np.float32), "fltp", layout)
            frame.pts, frame.sample_rate = 0, 16000
            container.mux([*stream.encode(frame), *stream.encode()])
    with pytest.raises(ValueError, match=r"both\.aac: the number of audio channels changes"):
        read(clips.joined(tmp_path / "both.aac", tmp_path / "mono.aac", tmp_path / "stereo.aac"))


def test_clip_too_large_for_memory_is_refused_and_a_part_is_not(clip, monkeypatch):
    monkeypatch.setattr(memory, "free_memory", lambda: 2**20)
    message = r"b-frames\.mp4: 40 frames of 144x128 take 2 MiB, and only 1 MiB .*start_pts.*read_frames"
    with pytest.raises(MemoryError, match=message):
        read(clip("b-frames.mp4"))
    assert len(read(clip("b-frames.mp4"), 0, 0.4)[0]) == 11


def test_the_real_limit_refuses_terabytes(tmp_path):
    path = clips.write(tmp_path / "large.mp4", "mpeg4", count=1, size=(2048, 2048))
    with pytest.raises(MemoryError, match="take 6,000,000 MiB, and only"):
        read_frames(path, [0] * 500_000)
