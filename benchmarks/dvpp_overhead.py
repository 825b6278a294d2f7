"""This package's own host time for each DVPP launch. The target is at most 60 microseconds.

    python benchmarks/dvpp_overhead.py

CANN is replaced by C functions that do nothing, torch_npu by a module that does nothing, and the tensors
are `meta` tensors. What is left is the whole path from the public functional to the C calls. Needs `cc`.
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
import timeit
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Callable

os.environ.update(TORCH_DEVICE_BACKEND_AUTOLOAD="0", TORCHVISION_NPU_ENGINE="dvpp")

import torch
import torchvision
from torchvision.transforms import functional as v1
from torchvision.transforms.v2 import functional as v2

import torchvision_npu
from torchvision_npu.engines.dvpp import cann

TARGET = 60  # microseconds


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


class IdleNpu:
    _stream = SimpleNamespace(npu_stream=64)
    device = staticmethod(contextlib.nullcontext)

    def current_stream(self, device: int) -> Any:
        return self._stream

    def __getattr__(self, name: str) -> Callable[..., int]:
        return lambda *arguments: 1


def install_idle_torch_npu() -> None:
    idle: Any = SimpleNamespace(__version__=torch.__version__, npu=IdleNpu(), get_npu_format=lambda tensor: 2)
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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--launches", type=int, default=2000, help="in each of 7 rounds")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        load_idle_cann(Path(folder))
    install_idle_torch_npu()
    torchvision.set_image_backend("npu")

    print(f"{'call':<28}{'us per launch':>14}")
    worst = 0.0
    for name, (call, launches) in calls().items():
        with torchvision_npu.profile() as profile:
            call()
        assert {row.engine for row in profile.rows} == {"dvpp"}, profile
        number = max(options.launches // launches, 1)
        each = statistics.median(timeit.repeat(call, number=number, repeat=7)) / number / launches * 1e6
        worst = max(worst, each)
        print(f"{name:<28}{each:>14.1f}")
    print(f"\nThe slowest takes {worst:.1f} us; the target is {TARGET}.")
    return int(worst > TARGET)


if __name__ == "__main__":
    sys.exit(main())
