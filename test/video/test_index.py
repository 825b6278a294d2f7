"""`read_frames` far into a file."""

import io
import struct
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision

av = pytest.importorskip("av")

from video import clips  # noqa: E402

from torchvision_npu import profile, read_frames  # noqa: E402
from torchvision_npu.video.clip import Clip  # noqa: E402

COUNT = 420
DAMAGED = "the stream is damaged or irregular"
UNORDERED = "the packets do not give the frames' order"
HAS_INDEX = hasattr(av.stream.Stream, "index_entries")
write = partial(clips.write, count=COUNT, size=(32, 32))


def with_edits(path, *edits):
    """Each is a first frame and a number of frames, in a file whose `moov` is last."""
    data = bytearray(Path(write(path)).read_bytes())
    new = [struct.pack(">IiI", count * 40, 1024 + first * 512, 1 << 16) for first, count in edits]
    new = clips.box(b"elst", struct.pack(">II", 0, len(edits)), *new)
    start = data.rindex(b"elst") - 4
    growth = len(new) - int.from_bytes(data[start : start + 4], "big")
    data[start : start + len(new) - growth] = new
    for kind in b"moov", b"trak", b"edts":
        at = data.rindex(kind) - 4
        data[at : at + 4] = struct.pack(">I", int.from_bytes(data[at : at + 4], "big") + growth)
    Path(path).write_bytes(data)
    return str(path)


INDEXED = {
    "b-frames.mp4": write,
    "sound.mov": partial(write, audio="aac"),
    "open-gop.mp4": partial(write, params="open-gop=1"),
    "h265.mp4": partial(write, codec="libx265", size=(64, 64)),
    "variable-rate.mp4": partial(write, ticks=lambda index: index + index**2 // 50 + index // 7),
    "early-start.mp4": partial(write, ticks=lambda index: index - 17),
    "late-start.mp4": partial(write, ticks=lambda index: index + 50),
    "trimmed.mp4": lambda path: with_edits(path, (29, 370)),
    "no-edit-list.mp4": partial(write, muxer={"use_editlist": "0"}),
    "negative-offsets.mp4": partial(write, muxer={"movflags": "negative_cts_offsets"}),
    "fragments.mp4": partial(write, muxer={"movflags": "frag_keyframe+empty_moov"}),
    "vp9.mp4": partial(write, codec="libvpx-vp9"),
    "mjpeg.avi": partial(write, codec="mjpeg", pix_fmt="yuvj420p"),
}
LISTED = {
    "two-edits.mp4": lambda path: with_edits(path, (5, 130), (150, 260)),
    "segments.mp4": partial(write, muxer={"movflags": "frag_keyframe+dash+global_sidx"}),
    "refresh.mp4": partial(write, b_frames=0, params="intra-refresh=1"),
    "a.mkv": write,
}


@pytest.fixture
def listed(monkeypatch):
    """Grows by each packet that is read."""
    seen, packets = [], Clip.packets
    monkeypatch.setattr(Clip, "packets", lambda *given: (seen.append(1) or each for each in packets(*given)))
    return seen


@pytest.mark.parametrize("name", [*INDEXED, *LISTED])
def test_any_frame_is_right_and_an_index_spares_the_packets_before_it(tmp_path, listed, name):
    path = {**INDEXED, **LISTED}[name](tmp_path / name)
    expected = clips.plain(path)[0].permute(0, 3, 1, 2)
    count = len(expected)
    chosen = np.random.default_rng(0).integers(-count, count, (3, 5)).tolist()
    for indices in [0, -1], *chosen, range(1, count, 15):
        assert torch.equal(read_frames(path, indices), expected[list(indices)]), indices
    for index in *range(count - 40, count - 26), count - 1, -1:
        listed.clear()
        with profile() as seen:
            assert torch.equal(read_frames(path, [index])[0], expected[index]), index
        if name in INDEXED and HAS_INDEX:
            assert len(listed) < 150 and clips.routes(seen) == {("host", "")}, index
    for index in count, -count - 1:
        with pytest.raises(IndexError, match=f"has {count} frames, so there is no frame {index}"):
            read_frames(path, [300, index])


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
@pytest.mark.parametrize("first", [5, 55])  # a repeat at the very start rules the index out
def test_frames_with_one_time_both_count_near_them_and_far_away(tmp_path, listed, name, first):
    source = write(tmp_path / "source.mp4", b_frames=0)
    path = clips.with_repeated_times(source, tmp_path / name, first, 203, 210)
    expected = clips.plain(source)[0].permute(0, 3, 1, 2)
    for indices in [first, first + 1], [30], [150], [203, 204], [215], [400], [-1], [400, 5, -COUNT]:
        assert torch.equal(read_frames(path, indices), expected[indices]), indices
    listed.clear()
    with profile() as seen:
        read_frames(path, [400])
    is_indexed = name == "a.mp4" and first == 55 and HAS_INDEX
    assert (len(listed) < 150) == is_indexed
    assert clips.routes(seen) == {("host", "" if is_indexed else UNORDERED)}
    assert len(torchvision.io.read_video_timestamps(path)[0]) == COUNT


@pytest.mark.parametrize("name, start", [("a.ts", 0), ("a.ts", 50), ("a.ts", 1000), ("a.mkv", 1000)])
def test_recordings_that_were_joined_are_counted_one_after_the_other(tmp_path, name, start):
    first = write(tmp_path / f"first-{name}", count=60, ticks=lambda index: start + index)
    second = write(
        tmp_path / f"second-{name}", count=60, draw=lambda index, *size: clips.picture(~index, *size)
    )
    path = clips.joined(tmp_path / name, first, second)
    expected = torch.cat([clips.plain(part)[0] for part in (first, second)]).permute(0, 3, 1, 2)
    assert len(expected.unique(dim=0)) == 120
    for indices in [3], [30], [45], [59], [60], [70], [119], [3, -1]:
        with profile() as seen:
            assert torch.equal(read_frames(path, indices), expected[indices]), indices
        ((engine, reason),) = clips.routes(seen)
        assert (engine, reason in (UNORDERED, DAMAGED)) == ("host", indices != [3]), indices


def without_first_packets(path):
    """As a recorder that joins a stream late writes it."""
    with av.open(write(path.with_suffix(".mkv"))) as source, av.open(str(path), "w") as container:
        stream = container.add_stream_from_template(source.streams[0])
        for packet in [packet for packet in source.demux() if packet.size][5:]:
            packet.stream = stream
            container.mux(packet)
    return str(path)


@pytest.mark.skipif(not HAS_INDEX, reason="this PyAV does not give the index")
@pytest.mark.parametrize(
    "make",
    [partial(write, params="open-gop=1", ticks=lambda index: index - 9), without_first_packets],
    ids=["cut inside an open group", "no first key frame"],
)
def test_frames_that_read_video_leaves_out_at_the_start_are_not_counted(tmp_path, make):
    path = make(tmp_path / "a.mp4")
    expected = torchvision.io.read_video(path, pts_unit="sec", output_format="TCHW")[0]
    assert len(expected) < COUNT - 9
    for indices in [300], [20, 300, -1]:
        assert torch.equal(read_frames(path, indices), expected[indices])


@pytest.mark.skipif(not HAS_INDEX, reason="this PyAV does not give the index")
def test_frames_far_apart_in_a_file_object(tmp_path, listed):
    path = write(tmp_path / "a.mp4")
    frames = read_frames(io.BytesIO(Path(path).read_bytes()), [400, 3, 400])
    assert torch.equal(frames.permute(0, 2, 3, 1), clips.plain(path)[0][[400, 3, 400]]) and len(listed) < 120


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_an_index_that_promises_more_than_the_file_holds(tmp_path):
    whole = write(tmp_path / "a.mp4", muxer={"movflags": "faststart"})
    path = clips.damaged(whole, tmp_path / "cut.mp4", keep=0.7)
    expected = clips.plain(path)[0].permute(0, 3, 1, 2)
    assert torch.equal(read_frames(path, [150]), expected[[150]])
    assert torch.equal(read_frames(path, [-1]), expected[[-1]])
    with pytest.raises(IndexError, match=f"has {len(expected)} frames"):
        read_frames(path, [410])
