"""Comparisons with torchvision's own readers. After release 0.25, `make test-stock-video` supplies them."""

import pytest
import torch
import torchvision

from torchvision_npu import profile

pytest.importorskip("av")
if not hasattr(torchvision.io.read_video, "__wrapped__"):
    pytest.skip("make test-stock-video runs these", allow_module_level=True)

from video import clips
from video.serving import served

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


def test_frames_with_one_time(clip, tmp_path):
    path = clips.with_repeated_times(clip("no-b-frames.mp4"), tmp_path / "a.mp4", 5, 23)
    assert_same_reading(path)
    ours, stock = both(lambda: torchvision.io.read_video_timestamps(path), 0)
    assert ours == stock and len(set(ours[0])) == len(ours[0]) - 2


def test_bad_files(clip, tmp_path, monkeypatch):
    # The name that torchvision 0.16 catches.
    monkeypatch.setattr(clips.av, "AVError", clips.av.FFmpegError, raising=False)
    whole = clips.write(tmp_path / "whole.mp4", audio="aac", muxer={"movflags": "faststart"})
    assert_same_reading(clips.write(tmp_path / "song.mp4", count=0, audio="aac"), engine_calls=0)
    for keep in 0.5, 0.8:
        assert_same_reading(clips.damaged(whole, tmp_path / "cut.mp4", keep))
        assert_same_reading(clips.damaged(clip("sound.mkv"), tmp_path / "cut.mkv", keep))


@pytest.fixture
def image_backend_alone(no_video_backend, npu, monkeypatch):
    """Gives a function from a call to its result, and the engines that the profile saw."""
    monkeypatch.setattr(clips.av, "AVError", clips.av.FFmpegError, raising=False)  # for torchvision 0.16

    def call(function, *args, **kwargs):
        with profile() as seen:
            result = function(*args, **kwargs)
            if clips.is_deferred(result[0]) and isinstance(result[0], torch.Tensor):
                result[0].data_ptr()
        return result, {engine for engine, _ in clips.routes(seen)}

    return call


@pytest.mark.parametrize(
    "name", ["sound.mp4", "h265.mp4", "edit-list.mp4", "vp9.webm", "raw.h264", "h264.avi"]
)
def test_the_image_backend_defers_or_leaves_it_to_stock(clip, name, image_backend_alone, small_clips_wait):
    read, stock = torchvision.io.read_video, torchvision.io.read_video.__wrapped__
    for span, is_long in ((0, None), True), ((0.1, 1.5), True), ((0, 0.5), False):
        result, engines = image_backend_alone(read, clip(name), *span, pts_unit="sec", output_format="TCHW")
        assert engines == {"host" if is_long and name.endswith(".mp4") else "stock"}
        torch.testing.assert_close(result, stock(clip(name), *span, "sec", "TCHW"), rtol=0, atol=0)
    assert image_backend_alone(torchvision.io.read_video_timestamps, clip("sound.mp4"))[1] == {"stock"}
    torchvision.set_video_backend("pyav")
    assert image_backend_alone(read, clip(name))[1] == set()


def test_under_the_image_backend_errors_are_stocks(clip, image_backend_alone):
    with pytest.raises(ValueError, match="should be larger than start_pts"):
        torchvision.io.read_video(clip("sound.mp4"), 2, 1)
    with pytest.raises(TypeError, match="unexpected keyword"):
        torchvision.io.read_video(clip("sound.mp4"), colour=True)


def test_the_image_backend_mends_what_stock_misreads(clip, tmp_path, image_backend_alone, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    covered = clips.with_cover_first(clip("b-frames.mp4"), tmp_path / "drone.mp4")
    clips.joined(tmp_path / "a.mp4", clip("b-frames.mp4"))
    with served(tmp_path) as (url, requests):
        for source in covered, f"{url}/a.mp4":
            (frames, _, _), engines = image_backend_alone(torchvision.io.read_video, source)
            assert engines == {"host"} and torch.equal(frames, clips.plain(clip("b-frames.mp4"))[0])
            assert len(torchvision.io.read_video_timestamps(source)[0]) == 40
        assert len(requests) == 2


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
