"""The jobs of `video.py`, and the processes that run them. Only `start` imports torchvision."""

from __future__ import annotations

import contextlib
import hashlib
import io
import multiprocessing
import os
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path
from typing import Any, Callable, NamedTuple

import av
import numpy as np
import torch

KEPT = 20  # frames
SAMPLES, WORKERS = 6, 2


class Measurement(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float  # the rise of the peak
    digest: str


def start(package: Path | None, old_torchvision: Path | None) -> None:
    """`package` is the checkout to turn on."""
    warnings.simplefilter("ignore")
    os.environ["TORCHVISION_NPU_ENGINE"] = "host"
    os.environ["TRANSFORMERS_VERBOSITY"] = "error"
    sys.path.remove(str(Path(__file__).parent))  # transformers would import this folder's `kernels`
    sys.path[:0] = [str(folder) for folder in (package, old_torchvision) if folder]
    if old_torchvision:  # its compiled operators do not load beside this torch, and its import names this one
        torch.library.define("torchvision::nms", "(Tensor boxes, Tensor scores, float threshold) -> Tensor")
    import_module("qwen_vl_utils")
    if package:
        plugin = import_module("torchvision_npu")
        assert Path(plugin.__file__).is_relative_to(package), "no such build there"
        plugin.set_image_backend("npu")


def preload(*names: str) -> None:
    for name in names:
        import_module(name)


def _chosen_by_pyav(element: dict[str, Any]) -> tuple[torch.Tensor, dict[str, Any], float]:
    """A reader for qwen-vl-utils that decodes every frame, and converts only those that it keeps."""
    with av.open(element["video"]) as container:
        count = container.streams.video[0].frames
        wanted = set(torch.linspace(0, count - 1, element["nframes"]).round().long().tolist())
        frames = enumerate(container.decode(video=0))
        kept = [frame.to_ndarray(format="rgb24") for number, frame in frames if number in wanted]
    return torch.from_numpy(np.stack(kept)).permute(0, 3, 1, 2), {"video_backend": "pyav"}, 2.0


def qwen(path: str, reader: str) -> torch.Tensor:
    from qwen_vl_utils import vision_process

    vision_process.VIDEO_READER_BACKENDS["pyav"] = _chosen_by_pyav
    vision_process.FORCE_QWENVL_VIDEO_READER = reader
    element = {"video": path, "nframes": 4 if path.endswith("tiny.mp4") else KEPT}
    with contextlib.redirect_stderr(io.StringIO()):
        video, metadata = vision_process.fetch_video(element, 16, return_video_metadata=True)
    assert metadata["video_backend"] == reader, f"qwen-vl-utils fell back from {reader}"
    return video


def loader(path: str, reader: str) -> tuple[torch.Tensor, float]:
    """Also gives its own time, which leaves out each worker's first sample."""
    from transformers import Qwen3VLVideoProcessor

    processor = Qwen3VLVideoProcessor()

    def collate(paths: list[str]) -> torch.Tensor:
        options = {"do_resize": False, "do_sample_frames": False, "return_tensors": "pt"}
        return processor(videos=[qwen(paths[0], reader)], **options)["pixel_values_videos"]

    options = {"num_workers": WORKERS, "collate_fn": collate, "multiprocessing_context": "fork"}
    arrivals = []
    for batch in torch.utils.data.DataLoader([path] * (WORKERS + SAMPLES), **options):  # noqa: B007
        arrivals.append(time.perf_counter())
    return batch, (arrivals[-1] - arrivals[WORKERS - 1]) / SAMPLES


def one_frame(path: str, index: int) -> torch.Tensor:
    return import_module("torchvision_npu").read_frames(path, [0 if path.endswith("tiny.mp4") else index])


def whole(path: str, reader: str) -> torch.Tensor:
    if reader == "torchcodec":
        from torchcodec.decoders import VideoDecoder

        return VideoDecoder(path, num_ffmpeg_threads=torch.get_num_threads())[:].permute(0, 2, 3, 1)
    frames = import_module("torchvision").io.read_video(path, pts_unit="sec")[0]
    frames.data_ptr()  # decodes a deferred clip
    return frames


def _megabytes(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) / 1024 for line in lines if line.startswith(field))


def _measure(job: Callable[..., Any], tiny: str, path: str, argument: Any) -> Measurement:
    if job is not loader:
        # On a virtual machine, the first run to touch so many pages pays far more for them than the next.
        job(path if job is whole else tiny, argument)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before, started, cpu_started = _megabytes("VmRSS"), time.perf_counter(), time.process_time()
    result = job(path, argument)
    seconds, cpu_seconds = time.perf_counter() - started, time.process_time() - cpu_started
    rise = _megabytes("VmHWM") - before
    result, seconds = result if job is loader else (result, seconds)
    return Measurement(seconds, cpu_seconds, rise, hashlib.sha1(result.contiguous().numpy()).hexdigest())


def measure(*arguments: Any) -> Measurement:
    """In a new fork, where no memory freed earlier can hide the rise."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        return child.submit(_measure, *arguments).result()
