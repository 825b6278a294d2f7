"""The NEON path equals the plain C one, under an emulator. This says nothing about its speed."""

import platform
import shutil
import subprocess
from pathlib import Path

import pytest
from support import ROOT

SOURCES = ROOT / "torchvision_npu" / "engines" / "host" / "csrc"
KERNELS = [
    path
    for path in SOURCES.glob("*.c")
    if not path.stem.startswith(("module", "bind_", "decode", "huffman", "program"))
]
IS_ARM = platform.machine() == "aarch64"
COMPILER, EMULATOR = ("gcc", []) if IS_ARM else ("aarch64-linux-gnu-gcc", ["qemu-aarch64"])


def digests(program, mode, *flags):
    harness = Path(__file__).with_name("kernel_digest.c")
    options = ["-std=gnu11", "-O3", "-fno-trapping-math", "-static", f"-I{SOURCES}", *flags]
    subprocess.run([COMPILER, *options, harness, *KERNELS, "-lm", "-o", program], check=True)
    return subprocess.run(
        [*EMULATOR, program, mode], capture_output=True, text=True, check=True
    ).stdout.splitlines()


@pytest.mark.skipif(
    not all(map(shutil.which, (COMPILER, *EMULATOR))), reason="needs an aarch64 compiler and qemu"
)
def test_neon_equals_plain_c(tmp_path):
    neon = digests(tmp_path / "neon", "vectors")
    plain = digests(tmp_path / "plain", "plain", "-fno-tree-vectorize")
    assert (neon[0], plain[0]) == ("NEON", "plain C")
    assert neon[1:] == plain[1:] and len(neon) == 18
