"""Times video reading on the host, on a 10-second 1080p H.264 clip made from photographs.

    python benchmarks/video.py PHOTOS

Exits with status 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import multiprocessing
import statistics
import sys
import tempfile
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path
from time import perf_counter
from typing import Callable

import av
import numpy as np
import torch
from PIL import Image

from torchvision_npu.video import read_frames, read_video

WIDTH, HEIGHT, FPS, SECONDS = 1920, 1080, 25, 10
FRAMES, SHOT = FPS * SECONDS, FPS * 2
TILE = 480, 360
SPREAD = np.linspace(0, FRAMES - 1, 16).round().astype(int).tolist()
RUN = list(range(FRAMES // 2, FRAMES // 2 + 32, 2))


def mosaic(files: Iterator[Path]) -> Image.Image:
    """One photograph enlarged to 1080p would have too little detail, and be too easy to decode."""
    scene = Image.new("RGB", (5 * TILE[0], 4 * TILE[1]))
    for index in range(20):
        with Image.open(next(files)) as photo:
            scene.paste(photo.convert("RGB").resize(TILE), (index % 5 * TILE[0], index // 5 * TILE[1]))
    return scene


def make_clip(photos: Path, path: str) -> None:
    """Five shots that pan and zoom, with x264's own choice of key frames and B-frames."""
    files = sorted(file for file in photos.rglob("*") if file.suffix.lower() in (".jpg", ".jpeg", ".png"))
    if not files:
        sys.exit(f"{photos} holds no photographs")
    endless = cycle(files)
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", FPS, options={"preset": "veryfast"})
        stream.width, stream.height, stream.thread_type = WIDTH, HEIGHT, "FRAME"
        for index in range(FRAMES):
            step = index % SHOT
            if step == 0:
                scene = mosaic(endless)
            box = 3 * step, 2 * step, WIDTH + 6.2 * step, HEIGHT + 3.8 * step
            view = scene.resize((WIDTH, HEIGHT), Image.BILINEAR, box)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.asarray(view), "rgb24")))
        container.mux(stream.encode())


def pyav_loop(path: str) -> torch.Tensor:
    with av.open(path) as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    return torch.from_numpy(np.stack(frames))


def torchcodec(path: str, indices: list[int] | None = None) -> torch.Tensor:
    from torchcodec.decoders import VideoDecoder

    decoder = VideoDecoder(path, num_ffmpeg_threads=torch.get_num_threads())
    return decoder[:] if indices is None else decoder.get_frames_at(indices).data


PLAIN, WHOLE = "PyAV loop", "read_video"
SPARSE, DENSE = "read_frames, 16 spread", "read_frames, 16 at stride 2"
READERS: dict[str, Callable[[str], torch.Tensor]] = {
    PLAIN: pyav_loop,
    WHOLE: lambda path: read_video(path)[0],
    SPARSE: lambda path: read_frames(path, SPREAD),
    DENSE: lambda path: read_frames(path, RUN),
    "TorchCodec": torchcodec,
    "TorchCodec, 16 spread": lambda path: torchcodec(path, SPREAD),
    "TorchCodec, 16 at stride 2": lambda path: torchcodec(path, RUN),
}


def runnable(path: str) -> list[str]:
    try:
        torchcodec(path, [0])
    except (ImportError, OSError, RuntimeError) as error:
        print(f"TorchCodec does not run here: {str(error).strip().splitlines()[0]}")
        return [name for name in READERS if "TorchCodec" not in name]
    return list(READERS)


def resident(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(1024 * int(line.split()[1]) for line in lines if line.startswith(field))


def peak_over_result(name: str, path: str) -> float:
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = resident("VmRSS")
    size = READERS[name](path).numel()
    return (resident("VmHWM") - before) / size


def measure_memory(names: list[str], path: str) -> dict[str, float]:
    """Each in a new process, where no memory freed earlier can hide the growth."""
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        return {name: pool.apply(peak_over_result, (name, path)) for name in names}


def require_equal_frames(path: str) -> None:
    expected = pyav_loop(path)
    for name, indices in (WHOLE, slice(None)), (SPARSE, SPREAD), (DENSE, RUN):
        frames = READERS[name](path)
        if not torch.equal(frames if name == WHOLE else frames.permute(0, 2, 3, 1), expected[indices]):
            sys.exit(f"{name} differs from PyAV")


def measure_times(names: list[str], path: str, rounds: int) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            started = perf_counter()
            READERS[name](path)
            times[name].append(perf_counter() - started)
    return times


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photos", type=Path, help="a folder of photographs")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "clip.mp4"))
        make_clip(options.photos, path)
        megabits = Path(path).stat().st_size * 8 / SECONDS / 1e6
        print(f"{megabits:.1f} Mbit/s, {torch.get_num_threads()} threads, PyAV {av.__version__}")
        names = runnable(path)
        require_equal_frames(path)
        times = measure_times(names, path, options.rounds)
        peaks = measure_memory([name for name in names if "16" not in name], path)

    median = {name: statistics.median(values) for name, values in times.items()}
    print(f"\n{'':<28}{'median s':>9}{'range':>14}{'speed':>8}{'peak / result':>15}")
    for name, values in times.items():
        spread = f"{min(values):.2f}-{max(values):.2f}"
        peak = f"{peaks[name]:.2f}" if name in peaks else ""
        print(f"{name:<28}{median[name]:>9.2f}{spread:>14}{median[PLAIN] / median[name]:>7.1f}x{peak:>15}")

    whole, sparse = median[PLAIN] / median[WHOLE], median[WHOLE] / median[SPARSE]
    targets = {
        f"read_video is {whole:.2f}x the PyAV loop (target: at least 1.5)": whole >= 1.5,
        f"its peak memory is {peaks[WHOLE]:.2f}x the result (target: at most 1.2)": peaks[WHOLE] <= 1.2,
        f"read_frames, 16 spread, is {sparse:.2f}x read_video (target: at least 2)": sparse >= 2,
    }
    print()
    for line, is_met in targets.items():
        print("met   " if is_met else "MISSED", line)
    return 0 if all(targets.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
