"""Files as people have them: behind a server, with a cover, with EXIF, and read late in a process's life."""

import _thread
import gc
import io
import os
import re
import signal
import subprocess
import sys
from functools import partial
from operator import itemgetter

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image, ImageOps

av = pytest.importorskip("av")

from video import clips  # noqa: E402
from video.serving import served  # noqa: E402

from torchvision_npu import read_frames  # noqa: E402
from torchvision_npu.video import download, memory  # noqa: E402

LARGE = {
    "front.mp4": {"muxer": {"movflags": "faststart"}, "audio": "aac"},
    "back.mp4": {},
    "a.mkv": {},
    "a.ts": {},
}


def read(source, *span):
    return torchvision.io.read_video(source, *span, pts_unit="sec")


def noise(index, width, height):
    return np.random.default_rng(index).integers(0, 256, (height, width, 3), np.uint8)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Each file is larger than all that FFmpeg and we read before trying to seek."""
    folder = tmp_path_factory.mktemp("site")
    for name, options in LARGE.items():
        path = clips.write(folder / name, params="qp=4:cabac=0", count=30, draw=noise, **options)
        assert os.path.getsize(path) > 700_000
    return folder


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("name", LARGE)
@pytest.mark.parametrize("kind", ["ignores ranges", "states no length", "claims ranges", "serves ranges"])
def test_a_url_gives_what_its_file_gives(site, name, kind):
    path = str(site / name)
    calls = [
        lambda source: read(source)[:2],
        lambda source: read(source, 0.6, 0.9)[:2],
        lambda source: read_frames(source, [0, -1]),
        lambda source: torchvision.io.read_video_timestamps(source)[0],
    ]
    with served(site, kind) as (url, requests):
        for call in calls:
            requests.clear()
            torch.testing.assert_close(call(f"{url}/{name}"), call(path), rtol=0, atol=0)
            assert len(requests) == 1 or kind in ("claims ranges", "serves ranges")


def test_only_a_server_without_ranges_is_downloaded(site):
    for kind, is_downloaded in ("serves ranges", False), ("claims ranges", True), ("ignores ranges", True):
        with served(site, kind) as (url, _):
            found = download.Download.if_needed(f"{url}/back.mp4")
            assert bool(found) == is_downloaded, kind
            if found:
                assert found.read() == (site / "back.mp4").read_bytes()
                found.close()


def test_a_live_stream_is_fetched_only_as_far_as_it_is_read(site, monkeypatch):
    with served(site, "never ends") as (url, requests):
        assert torch.equal(read_frames(f"{url}/a.ts", [3]), read_frames(site / "a.ts", [3]))
        assert len(requests) == 1
        monkeypatch.setattr(download, "_CHECKED_EVERY", 1 << 20)
        monkeypatch.setattr(memory, "free_memory", lambda: 1 << 20)
        with pytest.raises(MemoryError, match=r"a\.ts: the rest of its download would not fit"):
            read(f"{url}/a.ts")


def test_a_download_that_is_cut_short_warns(site):
    with served(site, keep=0.8) as (url, _), pytest.warns(RuntimeWarning) as given:
        frames = read(f"{url}/a.mkv")[0]
    assert any("a.mkv: the download stopped early" in str(warning.message) for warning in given)
    assert 12 < len(frames) < 30 and torch.equal(frames[:12], read(site / "a.mkv")[0][:12])


@pytest.mark.parametrize("interrupt", [KeyboardInterrupt, SystemExit])
@pytest.mark.parametrize("after", [0, 600_000])
def test_an_interrupt_stops_a_download(site, monkeypatch, interrupt, after):
    fetch = download.Download._fetch

    def interrupted(self, size):
        if size > after:
            monkeypatch.setattr(download.Download, "_fetch", fetch)
            raise interrupt
        return fetch(self, size)

    monkeypatch.setattr(download.Download, "_fetch", interrupted)
    with served(site) as (url, _), pytest.raises(interrupt):
        read(f"{url}/a.mkv")


def test_ctrl_c_stops_the_reading_of_a_file_object(site, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    request.addfinalizer(partial(signal.signal, signal.SIGINT, before))
    file = io.BytesIO((site / "a.mkv").read_bytes())
    # Like a real file's, this `read` runs no Python. Each call leaves a Ctrl-C pending.
    blocks = zip(iter(partial(file.read, 4096), None), iter(_thread.interrupt_main, "never"))
    file.read = partial(next, map(itemgetter(0), blocks))
    with pytest.raises(KeyboardInterrupt):
        read(file)


def test_a_playlist_and_a_missing_url(clip, tmp_path):
    clips.joined(tmp_path / "part.ts", clip("transport.ts"))
    (tmp_path / "a.m3u8").write_text(
        "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:1.6,\npart.ts\n#EXT-X-ENDLIST\n"
    )
    with served(tmp_path) as (url, _):
        assert torch.equal(read(f"{url}/a.m3u8")[0], clips.plain(clip("transport.ts"))[0])
        with pytest.raises(RuntimeError, match=r"absent\.mp4 cannot be opened: .*404"):
            read_frames(f"{url}/absent.mp4", [0])


def test_a_download_cannot_name_a_local_file(clip, tmp_path, monkeypatch):
    monkeypatch.setattr(download, "_PLAYLIST", re.compile(b"a kind of playlist that only FFmpeg knows"))
    lines = (
        "#EXTM3U",
        "#EXT-X-TARGETDURATION:2",
        "#EXTINF:1.6,",
        f"file:{clip('transport.ts')}",
        "#EXT-X-ENDLIST",
    )
    (tmp_path / "a.m3u8").write_text("\n".join(lines))
    with served(tmp_path) as (url, _), pytest.raises(RuntimeError, match=r"a\.m3u8 cannot be opened"):
        read_frames(f"{url}/a.m3u8", [0])


def test_a_cover_is_not_the_video(clip, tmp_path):
    path = clips.with_cover_first(clip("sound.mp4"), tmp_path / "drone.mp4")
    with av.open(path) as container:
        assert container.streams.video[0].name == "mjpeg"
    torch.testing.assert_close(read(path), read(clip("sound.mp4")), rtol=0, atol=0)
    assert torch.equal(read_frames(path, [30]), read_frames(clip("sound.mp4"), [30]))
    assert len(torchvision.io.read_video_timestamps(path)[0]) == 40


def test_a_song_with_a_cover_has_no_video(tmp_path):
    song = clips.write(tmp_path / "song.mp4", count=0, audio="aac")
    frames, audio, info = read(clips.with_cover_first(song, tmp_path / "covered.mp4"))
    assert (len(frames), info) == (0, {"audio_fps": 16000}) and torch.equal(audio, read(song)[1])


@pytest.mark.parametrize("orientation", [1, 2, 6, 7])
def test_motion_jpeg_with_exif(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112], exif[0x010F] = orientation, "A camera"
    Image.fromarray(clips.picture(0, 64, 48)).save(file := io.BytesIO(), "JPEG", exif=exif)
    (path := tmp_path / "a.mjpeg").write_bytes(file.getvalue() * 3)
    stored = read(path)[0]
    assert torch.equal(stored, clips.plain(path)[0])
    shown = Image.fromarray(stored[1].numpy())
    shown.getexif()[0x0112] = orientation
    assert np.array_equal(read_frames(path, [1])[0].permute(1, 2, 0), ImageOps.exif_transpose(shown))


def test_no_call_leaves_a_frame_in_a_cycle(clip, small_clips_wait):
    def frames_alive():
        return sum(type(each) is av.VideoFrame for each in gc.get_objects())

    path = clip("b-frames.mp4")
    gc.collect()
    gc.disable()
    try:
        before = frames_alive()
        read(path, 0, 0.2), read_frames(path, [5]), read(path)[0][5].sum(), read(path)[0].sum()
        assert frames_alive() == before
    finally:
        gc.enable()


def test_reading_after_the_main_thread_has_ended(clip):
    script = """if True:
        import atexit, sys, threading, torch, torchvision, torchvision_npu
        torchvision.set_video_backend("npu")
        torch.set_num_threads(2)
        def read():
            frames = torchvision.io.read_video(sys.argv[1], pts_unit="sec")[0]
            print(int(frames.sum()), int(torchvision_npu.read_frames(sys.argv[1], range(40)).sum()))
        threading.Thread(target=lambda: (threading.main_thread().join(), read())).start()
        atexit.register(read)
    """
    path = clip("b-frames.mp4")
    printed = subprocess.check_output([sys.executable, "-c", script, path], text=True, timeout=120)
    assert printed.split() == [str(int(clips.plain(path)[0].sum()))] * 4
