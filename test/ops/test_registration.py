import subprocess
import sys

import torch
import torchvision

import torchvision_npu
from torchvision_npu.patches.operators import PATCHES


def registered():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return [has_kernel("torchvision::" + patch.path.rpartition(".")[2], patch.key) for patch in PATCHES]


def test_kernels_come_and_go_and_no_function_is_replaced():
    functions = dict(vars(torchvision.ops))
    assert registered() == [True] * 17
    torchvision_npu.unpatch()
    try:
        assert not any(registered())
        assert vars(torchvision.ops) == functions
    finally:
        torchvision_npu.patch()
    torchvision_npu.patch()
    assert all(registered())


def test_another_librarys_kernel_is_left_alone():
    torchvision_npu.unpatch()
    library = torch.library.Library("torchvision", "IMPL")
    try:
        library.impl("nms", lambda *args: None, "PrivateUse1")
        torchvision_npu.patch()
        torchvision_npu.unpatch()
        assert registered() == [True] + [False] * 16
    finally:
        del library
        torchvision_npu.patch()


def test_importing_the_package_loads_no_kernel():
    code = (
        "import sys, torchvision_npu; print([n for n in sys.modules if n.startswith('torchvision_npu.ops')])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
