"""A pytest plugin for a library's tests: sets the backend, picks the tests, and writes down who passed."""

import json
import os
import random
import warnings
import zlib
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision

_job_file = Path(os.environ["UPSTREAM_JOB"])
_job = json.loads(_job_file.read_text())
_passed = {}
_host_calls = 0

torch.set_num_threads(1)
if _job["backend"] == "npu":
    import torchvision_npu


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    if "only" in _job:
        wanted = set(_job["only"])
        items[:] = [item for item in items if item.nodeid in wanted]
    else:
        items[:] = [item for item in items if zlib.crc32(item.nodeid.encode()) % _job["one_in"] == 0]


@pytest.fixture(autouse=True)
def _same_draws_on_either_backend():
    global _host_calls
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    torchvision.set_image_backend(_job["backend"])
    with torchvision_npu.profile() if _job["backend"] == "npu" else nullcontext() as profile:
        yield
    _host_calls += profile.calls(engine="host") if profile else 0


@pytest.fixture(autouse=True)
def _allow_later_deprecations():
    """The tests turn warnings into errors, and are older than these."""
    warnings.filterwarnings("ignore", r"`torch\.jit\.\w+` is deprecated")
    warnings.filterwarnings("ignore", "The image decoding and encoding capabilities")


def pytest_runtest_logreport(report):
    if report.failed or (report.when == "call" and report.passed):
        _passed[report.nodeid] = report.passed


def pytest_sessionfinish():
    _job_file.write_text(json.dumps({"passed": _passed, "host_calls": _host_calls}))
