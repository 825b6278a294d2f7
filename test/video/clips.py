"""Small generated clips, and plain PyAV readings of them to compare with."""

import io
import os
import struct
import time
from fractions import Fraction
from functools import cache, partial
from pathlib import Path

import av
import numpy as np
import pytest
import torch
import torchvision
from PIL import Image

FPS = 25
_X265 = "log-level=none:pools=none:frame-threads=1:scenecut=0:b-adapt=0"


@cache
def picture(index, width, height):
    """Saturated stripes that move, so that a wrong frame or a wrong colour matrix is far off."""
    y, x = np.mgrid[:height, :width]
    waves = [np.sin((x + 5 * index) / 9), np.sin((y - 3 * index) / 7), np.sin((x + y + 7 * index) / 13)]
    return (127 + 120 * np.stack(waves, -1)).astype(np.uint8)


def write(
    path,
    codec="libx264",
    params="",
    count=40,
    size=(144, 128),
    gop=12,
    b_frames=3,
    pix_fmt="yuv420p",
    ticks=None,
    audio=None,
    seconds_of_audio=1.6,
    muxer=None,
    draw=picture,
    degrees=0,
    mirrored=False,
):
    """`ticks` gives each frame's time in frame periods. A `count` of 0 leaves the video stream out."""
    options = {
        "libx264": {
            "preset": "veryfast",
            "x264-params": f"keyint={gop}:bframes={b_frames}:scenecut=0:b-adapt=0:{params}",
        },
        "libx265": {
            "preset": "ultrafast",
            "x265-params": f"keyint={gop}:bframes={b_frames}:{_X265}:{params}",
        },
        "mpeg1video": {"g": str(gop), "bf": str(b_frames)},
        "mpeg2video": {"g": str(gop), "bf": str(b_frames)},
        "mpeg4": {"g": str(gop), "bf": str(b_frames)},
        "libvpx-vp9": {"g": str(gop), "deadline": "realtime"},
    }.get(codec, {})
    with av.open(str(path), "w", options=muxer or {}) as container:
        video = container.add_stream(codec, FPS, options=options) if count else None
        sound = container.add_stream(audio, 16000) if audio else None
        if video is not None:
            (video.width, video.height), video.pix_fmt = size, pix_fmt
            if degrees or mirrored:
                video.set_display_rotation(degrees, hflip=mirrored)
            for index in range(count):
                frame = av.VideoFrame.from_ndarray(draw(index, *size), "rgb24")
                frame.pts, frame.time_base = ticks(index) if ticks else index, Fraction(1, FPS)
                container.mux(video.encode(frame))
            container.mux(video.encode())
        if sound is not None:
            tone = (8000 * np.sin(np.arange(16000 * seconds_of_audio) ** 1.2 / 40)).astype(np.int16)
            frame = av.AudioFrame.from_ndarray(tone[None], "s16", "mono")
            frame.pts, frame.sample_rate = 0, 16000
            container.mux(sound.encode(frame))
            container.mux(sound.encode())
    return str(path)


def write_rotated(path, degrees, **options):
    """Players turn it that far anticlockwise."""
    if not hasattr(av.VideoStream, "set_display_rotation"):
        pytest.skip("this PyAV cannot write a rotation")
    return write(path, degrees=degrees, **options)


def with_repeated_times(source, path, *numbers):
    """Each of those frames gets the next one's time, as some recorders write. The source has no B-frames."""
    with av.open(str(source)) as original, av.open(str(path), "w") as container:
        stream = container.add_stream_from_template(original.streams[0])
        packets = [packet for packet in original.demux() if packet.size]
        for number, packet in enumerate(packets):
            packet.pts, packet.stream = packets[number + (number in numbers)].pts, stream
            container.mux(packet)
    return str(path)


_h265 = partial(write, codec="libx265")

# H.264 and H.265 within DVPP's range.
FOR_DVPP = {
    "b-frames.mp4": write,
    "no-b-frames.mp4": partial(write, b_frames=0),
    "open-gop.mp4": partial(write, params="open-gop=1"),
    "variable-rate.mp4": partial(write, ticks=lambda index: index + index**2 // 30),
    "edit-list.mp4": partial(write, ticks=lambda index: index - 5),
    "unaligned.mp4": partial(write, size=(170, 130)),
    "sound.mp4": partial(write, audio="aac"),
    "sound.mkv": partial(write, audio="pcm_s16le"),
    "h265.mp4": _h265,
    "h265-closed.mkv": partial(_h265, params="open-gop=0"),
    "h265-layers.mp4": partial(_h265, params="temporal-layers=3"),
    "transport.ts": write,
    "raw.h264": write,
    "raw-no-b-frames.h264": partial(write, b_frames=0),
    "raw-long-gop.h264": partial(write, count=80, gop=70),
    "raw-open-gop.h264": partial(write, params="open-gop=1:slices=2"),
    "raw.h265": _h265,
    "raw-long-gop.h265": partial(_h265, count=50, gop=45, params="log2-max-poc-lsb=4:temporal-layers=3"),
}
OTHERS = {
    "mpeg4.avi": partial(write, codec="mpeg4", b_frames=2),
    "mpeg4.mp4": partial(write, codec="mpeg4", b_frames=0),
    "vp9.webm": partial(write, codec="libvpx-vp9"),
    "odd-size.mkv": partial(write, codec="ffv1", size=(67, 35)),
    "small.mp4": partial(write, size=(64, 48)),
    "444.mp4": partial(write, pix_fmt="yuv444p"),
    "10-bit.mp4": partial(_h265, pix_fmt="yuv420p10le"),
    "intra-refresh.mp4": partial(write, b_frames=0, params="intra-refresh=1"),
    "raw-interlaced.h264": partial(write, params="interlaced=1"),
    "h264.avi": write,
}
COLOURS = {
    f"{matrix}-{levels}.mp4": partial(write, count=4, params=f"colormatrix={matrix}:fullrange={full}")
    for matrix in ("smpte170m", "bt709", "bt2020nc")
    for levels, full in (("narrow", "off"), ("full", "on"))
}
RECIPES = {**FOR_DVPP, **OTHERS, **COLOURS}


def maker(folder):
    """Gives a function from a recipe's name to its clip, which is written on first use."""
    return lambda name: str(folder / name) if (folder / name).exists() else RECIPES[name](folder / name)


def plain(path):
    """Frames [T, H, W, 3] in the decoder's order and their times in seconds, up to the first error."""
    frames = []
    with av.open(str(path)) as container:
        container.streams.video[0].codec_context.thread_count = 1
        try:
            for frame in container.decode(video=0):
                frames.append(frame)
        except av.FFmpegError:
            pass
        base = container.streams.video[0].time_base
    times = [Fraction(n, FPS) if frame.pts is None else frame.pts * base for n, frame in enumerate(frames)]
    reformatter = av.video.reformatter.VideoReformatter()  # a frame's own would hang a fork from a thread
    pictures = [reformatter.reformat(frame, format="rgb24").to_ndarray() for frame in frames]
    return torch.from_numpy(np.stack(pictures)), sorted(times)


def between(times, start, end):
    """The positions that a range covers, with the frame still on screen at its start."""
    following = [*times[1:], float("inf")]
    return [n for n, shown in enumerate(times) if shown <= end and following[n] > start]


def ranges(times):
    """On a key frame, between two, among an open group's leading frames, between frames, and past the end."""
    halfway = (times[17] + times[18]) / 2
    return [
        (times[12], times[20]),
        (times[15], times[28]),
        (times[23], times[23]),
        (times[9], times[11]),
        (halfway, times[-1]),
        (times[-1] + 5, times[-1] + 6),
    ]


def routes(profile):
    return {(row.engine, row.reason) for row in profile.rows if row.operation.startswith("read_")}


def damaged(source, path, keep=1.0, noise_at=None):
    data = bytearray(Path(source).read_bytes())
    if noise_at:
        start = int(len(data) * noise_at)
        data[start : start + 300] = np.random.default_rng(0).bytes(300)
    Path(path).write_bytes(data[: int(len(data) * keep)])
    return str(path)


def joined(path, *sources):
    Path(path).write_bytes(b"".join(Path(source).read_bytes() for source in sources))
    return str(path)


def with_packet_damaged(source, path, number, change):
    """`change` edits that video packet's bytes, in an MP4 file."""
    with av.open(source) as container:
        packet = [packet for packet in container.demux(video=0) if packet.size][number]
        place = slice(packet.pos, packet.pos + packet.size)
    data = bytearray(Path(source).read_bytes())
    change(memoryview(data)[place])
    Path(path).write_bytes(data)
    return str(path)


def box(kind, *contents):
    return struct.pack(">I4s", 8 + sum(map(len, contents)), kind) + b"".join(contents)


def with_cover_first(source, path):
    """As some drones write it: the tags ahead of the tracks, in an MP4 file that ends with them."""
    Image.fromarray(picture(0, 48, 32)).save(cover := io.BytesIO(), "JPEG")
    tags = box(b"ilst", box(b"covr", box(b"data", struct.pack(">II", 13, 0), cover.getvalue())))
    meta = box(b"meta", bytes(4), box(b"hdlr", bytes(8), b"mdirappl", bytes(9)), tags)
    before, _, tracks = Path(source).read_bytes().rpartition(b"moov")
    Path(path).write_bytes(before[:-4] + box(b"moov", box(b"udta", meta), tracks))
    return str(path)


def is_deferred(tensor):
    return type(tensor) is not torch.Tensor


class Reader:
    """A dataset that says how its worker read the clip."""

    def __init__(self, path):
        self.path = path

    def __len__(self):
        return 1

    def __getitem__(self, index):
        frames = torchvision.io.read_video(self.path, pts_unit="sec")[0]
        return frames, frames.device.type, torchvision.get_video_backend()


def threads_since(before):
    """A joined thread stays listed for a moment."""
    deadline = time.monotonic() + 2
    while (new := set(os.listdir("/proc/self/task")) - before) and time.monotonic() < deadline:
        time.sleep(0.01)
    return new
