import os
import sys
from functools import cache
from itertools import product

import pytest
import torchvision
from support import BLUR_NOT_ONEDNN, BLUR_OTHER_ORDER, ROOT

import torchvision_npu

# The self-check answers for each size of kernel. These are the sizes that the marked tests use.
_BLUR_KERNELS = (3, 1), (1, 7), (3, 3), (5, 3), (5, 5), (5, 7), (5, 9), (9, 9), (23, 23), (71, 3)


@cache
def _why_no_host_blur():
    from torchvision_npu.engines.host import blur
    from torchvision_npu.records import Declined
    from torchvision_npu.records.steps import GaussianBlur

    for kernel, api, channels in product(_BLUR_KERNELS, ("v1", "v2"), (3, 1)):
        try:
            blur.prepared(GaussianBlur(kernel, (1.0, 1.0), api), channels, (160, 160))
        except Declined as declined:
            if declined.reason not in (BLUR_NOT_ONEDNN, BLUR_OTHER_ORDER):  # not the machine's doing
                raise
            return declined.reason
    return None


def pytest_configure(config):
    paths = os.environ.get("PYTHONPATH"), str(ROOT / "test" / "startup")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    config.addinivalue_line("markers", "host_blur: skips where the Gaussian blur's self-check declines")


def pytest_runtest_setup(item):
    if item.get_closest_marker("host_blur") and (reason := _why_no_host_blur()):
        pytest.skip(f"the Gaussian blur is left to stock code on this machine: {reason}")


@pytest.fixture(autouse=True)
def _stock_backend_afterwards():
    yield
    torchvision_npu.patch()
    torchvision.set_image_backend("PIL")


@pytest.fixture
def npu():
    torchvision.set_image_backend("npu")


@pytest.fixture(autouse=True)
def _no_reformatter_afterwards():
    """Encoding a clip leaves PyAV one for this thread, whose own threads hang a later fork from another."""
    yield
    if kept := getattr(sys.modules.get("av.video.frame"), "_thread_local", None):
        vars(kept).clear()
