"""The NPU, real or simulated, and its fixtures. Importing it skips the module where there is no NPU."""

import os

import pytest
import torch
import torchvision

from torchvision_npu.engines import selection, stock
from torchvision_npu.loader.device import run as device_run
from torchvision_npu.loader.device import trial
from torchvision_npu.testing.parity import difference
from torchvision_npu.testing.parity_cases import picture

IS_SIMULATED = "NPU_SIMULATOR_BUILD" in os.environ
if IS_SIMULATED:  # a simulator that does not load is a failure, never a reason to skip
    import npu_simulator as simulator
    import torch_npu
else:
    simulator, torch_npu = None, pytest.importorskip("torch_npu")

simulated = pytest.mark.skipif(not IS_SIMULATED, reason="needs the simulated device's counters or switches")
IS_REAL_WHEEL = "NPU_SIMULATOR_REAL_TORCH_NPU" in os.environ
on_stand_in = pytest.mark.skipif(IS_REAL_WHEEL, reason="a failed task ends the real torch_npu's queue")
two_devices = pytest.mark.skipif(torch.npu.device_count() < 2, reason="needs two devices")

# DataLoader's options. Before torch 2.7, `pin_memory=True` alone means CUDA.
PINNED = {"pin_memory": True, **({"pin_memory_device": "npu"} if torch.__version__ < (2, 7) else {})}


@pytest.fixture
def dvpp(monkeypatch):
    """The 'npu' backend at the default precision, on one thread: the test images are too small to share."""
    monkeypatch.setenv("TORCHVISION_NPU_ENGINE", "dvpp")
    monkeypatch.delenv("TORCHVISION_NPU_PRECISION", raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torchvision.set_image_backend("npu")
    if simulator:  # each test gets new devices
        # Both trials would be in the first test's counts.
        if (engine := selection.opened().device_engine) not in trial._differing:
            trial.differing(device_run.device_of(engine, 0))
        device_run._devices.clear()
        simulator.reset()
    yield
    torch.set_num_threads(threads)
    if simulator:
        counters = simulator.counters()
        # A task queue that fails between an operator's two phases leaves no way to free its executor.
        failures = sum(bool(device.failure) for device in device_run._devices.values())
        assert counters.leaked_descriptors == 0 and counters.leaked_executors <= failures


@pytest.fixture
def auto(dvpp, monkeypatch):
    monkeypatch.delenv("TORCHVISION_NPU_ENGINE")


@pytest.fixture
def fast(dvpp, monkeypatch):
    monkeypatch.setenv("TORCHVISION_NPU_PRECISION", "fast")


def pixels(*leading, channels=3, size=(53, 67), dtype=torch.uint8):
    """The default size makes every image of a batch but the first misaligned."""
    count = torch.Size(leading).numel()
    images = [
        stock.call(torchvision.transforms.functional.pil_to_tensor, picture(*size[::-1], seed))
        for seed in range(count)
    ]
    batch = torch.stack(images)[:, :channels].reshape(*leading, channels, *size).contiguous()
    return batch if dtype == torch.uint8 else (batch / 255).to(dtype)


def assert_close(actual, expected, bound=0):
    """`bound` is in levels of 255."""
    assert (actual.device.type, actual.dtype, actual.shape) == ("npu", expected.dtype, expected.shape)
    assert difference(actual, expected) <= bound


def routes(profile):
    return {row.engine for row in profile.rows}


def reasons(profile):
    return " | ".join(row.reason for row in profile.rows if row.reason)
