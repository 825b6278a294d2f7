"""This package's own host time on the way to DVPP, with launches that do nothing.

    python benchmarks/dvpp_overhead.py           each functional's time for one launch
    python benchmarks/dvpp_overhead.py FOLDER    the training thread's time for each image of a DataLoader

CANN is replaced by C functions that do nothing, torch_npu by a module that does nothing, and the device's
tensors are `meta` tensors. What is left is the whole path down to the C calls. Needs `cc`.
"""

from __future__ import annotations

import argparse
import contextlib
import ctypes
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
import warnings
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Callable
from unittest import mock

os.environ.update(TORCH_DEVICE_BACKEND_AUTOLOAD="0", TORCHVISION_NPU_ENGINE="dvpp")

import torch
import torch._meta_registrations
import torchvision
from torchvision.transforms import functional as v1
from torchvision.transforms.v2 import functional as v2

import torchvision_npu
from torchvision_npu.cli import timing
from torchvision_npu.cli.recipes import recipe
from torchvision_npu.engines.dvpp import cann
from torchvision_npu.loader.device import conversions, trial

LAUNCH_TARGET, IMAGE_TARGET = 60, 200  # microseconds


def load_idle_cann(folder: Path) -> None:
    """A library that is already loaded under a name is what a later search for that name finds."""
    kinds = "Tensor", "IntArray", "FloatArray"
    returning_zero = [
        "acldvppInit",
        "aclGetRecentErrMsg",
        "aclGetViewShape",
        *(f"aclDestroy{k}" for k in kinds),
    ]
    returning_zero += [
        f"acldvpp{name}{phase}" for name in cann.OPERATORS for phase in ("", "GetWorkspaceSize")
    ]
    source = [f"long {name}(void) {{ return 0; }}" for name in returning_zero]
    source += [f"long aclCreate{kind}(void) {{ return 64; }}" for kind in kinds]
    source += ['const char *aclrtGetSocName(void) { return "Ascend910B4"; }']
    (folder / "idle.c").write_text("\n".join(source))
    for name in "libascendcl.so", "libnnopbase.so", "libacl_dvpp_op.so":
        command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{name}", "idle.c", "-o", name]
        subprocess.run(command, cwd=folder, check=True)
        ctypes.CDLL(str(folder / name))


class Idle:
    def __getattr__(self, name: str) -> Callable[..., int]:
        return lambda *arguments: 1


class IdleStream(Idle):
    npu_stream, stream_id = 64, 0


class IdleNpu(Idle):
    _stream = IdleStream()
    device = stream = staticmethod(contextlib.nullcontext)

    def current_stream(self, device: int) -> Any:
        return self._stream

    Stream = current_stream

    def _is_in_bad_fork(self) -> bool:
        return False


def install_idle_torch_npu() -> None:
    idle: Any = SimpleNamespace(
        __version__=torch.__version__, npu=IdleNpu(), _C=None, get_npu_format=lambda tensor: 2
    )
    sys.modules["torch_npu"] = idle
    from torchvision_npu.engines.dvpp import runtime

    runtime.DEVICE_TYPE = "meta"


def calls() -> dict[str, tuple[Callable[[], Any], int]]:
    """Each with its number of launches."""
    image = torch.empty(3, 224, 224, dtype=torch.uint8, device="meta")
    floats, batch = image.float(), torch.empty(32, *image.shape, dtype=torch.uint8, device="meta")
    mean, std = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
    return {
        "hflip": (lambda: v1.hflip(image), 1),
        "crop": (lambda: v1.crop(image, 8, 8, 100, 100), 1),
        "resize": (lambda: v1.resize(image, [256, 256], antialias=True), 1),
        "pad": (lambda: v1.pad(image, [4]), 1),
        "to_tensor": (lambda: v1.to_tensor(image), 1),
        "normalize": (lambda: v1.normalize(floats, mean, std), 1),
        "v2 resized_crop": (lambda: v2.resized_crop(image, 8, 8, 100, 100, [224, 224], antialias=True), 1),
        "v2 gaussian_blur": (lambda: v2.gaussian_blur(image, [5, 5]), 1),
        "v2 adjust_hue, 32 images": (lambda: v2.adjust_hue(batch, 0.1), 32),
    }


def time_launches(count: int) -> bool:
    print(f"{'call':<28}{'us per launch':>14}")
    worst = 0.0
    for name, (call, launches) in calls().items():
        with torchvision_npu.profile() as profile:
            call()
        assert {row.engine for row in profile.rows} == {"dvpp"}, profile
        number = max(count // launches, 1)
        each = (
            statistics.median(timeit.repeat(call, timer=time.thread_time, number=number, repeat=7))
            / number
            / launches
            * 1e6
        )
        worst = max(worst, each)
        print(f"{name:<28}{each:>14.1f}")
    print(f"\nThe slowest takes {worst:.1f} us; the target is {LAUNCH_TARGET}.")
    return worst <= LAUNCH_TARGET


def let_meta_hold_batches() -> None:
    # torch's Python kernels for `meta` are slow. Beneath them are C++ ones, which only work out the shape.
    torch._meta_registrations._meta_lib_dont_use_me_use_register_meta._destroy()
    mock.patch.object(torch.Tensor, "flip", lambda tensor, axis: tensor).start()  # these two have none
    mock.patch.object(torch, "where", lambda mask, chosen, other: chosen).start()
    mock.patch.object(trial, "differing", lambda device: frozenset()).start()  # these two compare values
    mock.patch.object(conversions, "_table_if_needed", lambda *_: None).start()
    autocast = torch.autocast
    mock.patch.object(torch, "autocast", lambda device, enabled: autocast("cpu", enabled=enabled)).start()
    mock.patch.object(torch.Tensor, "record_stream", lambda *_: None).start()
    pinned = torch.empty(0, dtype=torch.uint8)  # torch reuses pinned memory too
    mock.patch.object(
        torch.Tensor, "pin_memory", lambda tensor: pinned.resize_as_(tensor).copy_(tensor)
    ).start()
    warnings.filterwarnings("ignore", "This DataLoader will create")
    mock.patch.object(torch, "npu", None, create=True).start()


def microseconds_per_image(loader: Any) -> float:
    started = time.thread_time()
    for images, _ in loader:
        images.to("meta:0", non_blocking=True)
    return (time.thread_time() - started) / len(loader.dataset) * 1e6


def time_images(folder: Path, images: int) -> bool:
    """From waiting for the worker to holding the batch, with the copy to pinned memory."""
    let_meta_hold_batches()
    torch.set_num_threads(1)
    print(f"{'engine':<8}{'precision':<11}{'workers':>8}{'on DVPP':>9}  us of the training thread an image")
    medians = []
    for engine, precision, workers in ("dvpp", "match", 1), ("dvpp", "fast", 1), ("auto", "match", 8):
        os.environ.update(TORCHVISION_NPU_ENGINE=engine, TORCHVISION_NPU_PRECISION=precision)
        loader = timing.repeating_loader(timing.image_folder(folder, recipe("train")), images, workers)
        with torchvision_npu.profile() as profile:
            microseconds_per_image(loader)
        spread = timing.Spread.of([microseconds_per_image(loader) for _ in range(7)])
        share = profile.calls("decode", "dvpp") / images
        print(
            f"{engine:<8}{precision:<11}{workers:>8}{share:>9.0%}", " {:.0f} ({:.0f}-{:.0f})".format(*spread)
        )
        medians.append(spread.median)
    print(f"\nThe target for the first row is {IMAGE_TARGET}.")
    return medians[0] <= IMAGE_TARGET


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, nargs="?", help="an ImageFolder of JPEG photographs")
    parser.add_argument("--launches", type=int, default=2000, help="in each of 7 rounds")
    parser.add_argument("--images", type=int, default=1024, help="in each of 7 rounds")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        load_idle_cann(Path(folder))
    install_idle_torch_npu()
    torchvision.set_image_backend("npu")
    meets = time_images(options.folder, options.images) if options.folder else time_launches(options.launches)
    return int(not meets)


if __name__ == "__main__":
    sys.exit(main())
