"""The clips of `video.py`: H.264 made from photographs, with motion."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from PIL import Image

FPS, FRAMES = 30, 300
SHOT = 2 * FPS


class Clips(NamedTuple):
    tiny: str  # to warm a process up
    short: str  # 10 seconds
    long: str  # those, 12 times
    episodes: str  # 30,000 small frames, with a key frame every 20


def mosaic(files: Iterator[Path], width: int, height: int) -> Image.Image:
    """One photograph enlarged to a whole frame would have too little detail, and be too easy to decode."""
    tile = width // 4, height // 3
    scene = Image.new("RGB", (5 * tile[0], 4 * tile[1]))
    for index in range(20):
        with Image.open(next(files)) as photo:
            scene.paste(photo.convert("RGB").resize(tile), (index % 5 * tile[0], index // 5 * tile[1]))
    return scene


def film(photos: Path, path: Path, size: tuple[int, int], count: int, parameters: str = "") -> None:
    """Shots that pan and zoom, by default with x264's own choice of key frames and B-frames."""
    files = sorted(file for file in photos.rglob("*") if file.suffix.lower() in (".jpg", ".jpeg", ".png"))
    if not files:
        sys.exit(f"{photos} holds no photographs")
    endless, (width, height) = cycle(files), size
    with av.open(str(path), "w", format="mp4") as container:
        stream = container.add_stream(
            "libx264", FPS, options={"preset": "veryfast", "x264-params": parameters}
        )
        stream.width, stream.height, stream.thread_type = width, height, "FRAME"
        for index in range(count):
            if index % SHOT == 0:
                scene = mosaic(endless, width, height)
            moved = index % SHOT / SHOT
            box = (
                width * 0.08 * moved,
                height * 0.1 * moved,
                width * (1 + 0.16 * moved),
                height * (1 + 0.18 * moved),
            )
            view = scene.resize(size, Image.BILINEAR, box)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.asarray(view), "rgb24")))
        container.mux(stream.encode())


def repeat(source: Path, path: Path, times: int) -> None:
    with av.open(str(path), "w", format="mp4") as container:
        for turn in range(times):
            with av.open(str(source)) as part:
                video = part.streams.video[0]
                stream = container.streams.video[0] if turn else container.add_stream_from_template(video)
                shift = int(turn * FRAMES / FPS / video.time_base)
                for packet in part.demux(video):
                    if packet.size:
                        packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                        container.mux(packet)


def made(photos: Path, folder: Path, height: int) -> Clips:
    """Those that the folder lacks."""
    short, episode = folder / f"10s-{height}p.mp4", folder / "episode.mp4"
    recipes = {
        episode: lambda path: film(photos, path, (224, 224), FRAMES, "keyint=20:scenecut=0"),
        folder / "tiny.mp4": lambda path: film(photos, path, (256, 144), 8),
        short: lambda path: film(photos, path, (height * 16 // 9, height), FRAMES),
        folder / f"2min-{height}p.mp4": lambda path: repeat(short, path, 12),
        folder / "episodes.mp4": lambda path: repeat(episode, path, 100),
    }
    folder.mkdir(parents=True, exist_ok=True)
    for path, make in recipes.items():
        if not path.exists():
            make(unfinished := path.with_suffix(".part"))
            unfinished.rename(path)
    return Clips(*map(str, list(recipes)[1:]))
