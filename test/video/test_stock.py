"""Comparisons with torchvision's own readers. After release 0.25, `make test-stock-video` supplies them."""

import pytest
import torch
import torchvision

from torchvision_npu import profile

pytest.importorskip("av")
if not hasattr(torchvision.io.read_video, "__wrapped__"):
    pytest.skip("make test-stock-video runs these", allow_module_level=True)

from video import clips

pytestmark = pytest.mark.filterwarnings("ignore")

# torchvision reads nothing from raw streams, and puts AVI's H.264 frames in the order of decoding.
COMPARABLE = [name for name in clips.RECIPES if not name.startswith("raw") and name != "h264.avi"]
# Its seek loses frames in these.
SEEKABLE = [name for name in COMPARABLE if name not in ("transport.ts", "intra-refresh.mp4", *clips.COLOURS)]
# It also loses the frames just before a key frame that they refer to, if the range starts among them.
OPEN_GROUPS = "open-gop.mp4", "h265.mp4", "h265-layers.mp4", "10-bit.mp4"


def both(call, engine_calls=1):
    torchvision.set_video_backend("pyav")
    with profile() as seen:
        stock = call()
    assert seen.calls() == seen.calls("batch"), str(seen)  # VideoClips lists frames through a DataLoader
    torchvision.set_video_backend("npu")
    with profile() as seen:
        ours = call()
    assert seen.calls("read_video", "host") == engine_calls
    return ours, stock


def assert_same_reading(*args, engine_calls=1, **kwargs):
    ours, stock = both(lambda: torchvision.io.read_video(*args, **kwargs), engine_calls)
    torch.testing.assert_close(ours[:2], stock[:2], rtol=0, atol=0, msg=lambda text: f"{args}: {text}")
    assert ours[0].numel() == 0 or ours[0].stride()[1:] == stock[0].stride()[1:]
    assert ours[2] == stock[2]


@pytest.mark.parametrize("name", COMPARABLE)
def test_whole_clip(clip, name):
    assert_same_reading(clip(name))
    assert_same_reading(clip(name), output_format="TCHW")
    for unit in "pts", "sec":
        ours, stock = both(lambda unit=unit: torchvision.io.read_video_timestamps(clip(name), unit), 0)
        assert ours == stock


@pytest.mark.parametrize("name", SEEKABLE)
def test_ranges(clip, name):
    seconds, _ = torchvision.io.read_video_timestamps(clip(name), "sec")
    for start, end in [*clips.ranges(seconds), (0.33, 0.91), (0.001, None), (-1, 0.2)]:
        if name not in OPEN_GROUPS or start != seconds[23]:
            assert_same_reading(clip(name), start, end, "sec")
    ticks, _ = torchvision.io.read_video_timestamps(clip(name))
    for start, end in (ticks[5], ticks[30]), (ticks[13] + 1, ticks[20] - 1):
        assert_same_reading(clip(name), start, end)


def test_bad_files(clip, tmp_path, monkeypatch):
    # The name that torchvision 0.16 catches.
    monkeypatch.setattr(clips.av, "AVError", clips.av.FFmpegError, raising=False)
    whole = clips.write(tmp_path / "whole.mp4", audio="aac", muxer={"movflags": "faststart"})
    assert_same_reading(clips.write(tmp_path / "song.mp4", count=0, audio="aac"), engine_calls=0)
    for keep in 0.5, 0.8:
        assert_same_reading(clips.damaged(whole, tmp_path / "cut.mp4", keep))
        assert_same_reading(clips.damaged(clip("sound.mkv"), tmp_path / "cut.mkv", keep))


def test_reader_imported_before_the_patches(clip):
    early = torchvision.io.read_video.__wrapped__
    ours, stock = both(lambda: early(clip("sound.mp4"), 0.3, 0.9, "sec", "TCHW"))
    torch.testing.assert_close(ours[:2], stock[:2], rtol=0, atol=0)


def test_video_datasets_work_under_the_backend(clip):
    from torchvision.datasets.video_utils import VideoClips

    ours, stock = both(lambda: VideoClips([clip("b-frames.mp4")], 8, 8).get_clip(2)[0])
    assert torch.equal(ours, stock)
    assert torchvision.get_video_backend() == "npu"


def test_video_reader_class_stays_on_pyav(clip):
    ours, stock = both(lambda: next(torchvision.io.VideoReader(clip("b-frames.mp4")))["data"], 0)
    assert torch.equal(ours, stock)
