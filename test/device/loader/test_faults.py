"""Bad files, and a device that fails."""

import gc

import numpy as np
import pytest
import torch
from device.loaders import (
    DAMAGED,
    TRAIN,
    WHOLE,
    compare,
    moved,
    on_dvpp,
    plain_files,
    write_folder,
)
from device.npu import (
    reasons,
    simulated,
    simulator,
)
from torch.utils.data import DataLoader
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

from torchvision_npu.cli.recipes import TwoViews
from torchvision_npu.loader.device import place
from torchvision_npu.testing.parity_cases import jpeg_file, picture

pytestmark = [
    pytest.mark.usefixtures("dvpp"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
]


def labels_or_errors(batches):
    results = []
    while True:
        try:
            results.append(moved(next(batches))[1].tolist())
        except StopIteration:
            return results
        except (OSError, RuntimeError) as error:
            results.append(str(error))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("data", [b"", WHOLE[:1500]], ids=["empty", "cut"])
def test_a_corrupt_file_is_named_at_its_own_batch(tmp_path, data, workers):
    write_folder(tmp_path, [WHOLE, WHOLE, data, WHOLE, WHOLE, WHOLE])
    first, second, third = labels_or_errors(
        iter(DataLoader(ImageFolder(tmp_path, TRAIN), 2, num_workers=workers))
    )
    assert (first, third) == ([0, 1], [4, 5])
    assert "file2.jpg" in second


@pytest.mark.parametrize("workers", [0, 1])
def test_auto_keeps_a_damaged_file_off_the_device(auto, tmp_path, workers):
    large = jpeg_file(picture(900, 700))
    write_folder(tmp_path, [large, large[:9000] + large[14000:], large])
    seen = compare(lambda: ImageFolder(tmp_path, TwoViews(TRAIN)), num_workers=workers)
    assert (seen.calls("decode", "dvpp"), seen.calls("sample", "host")) == (2, 2)
    assert "damaged" in reasons(seen)


@simulated
def test_no_damage_that_faults_the_device_passes_the_check(auto, tmp_path, monkeypatch):
    monkeypatch.setattr(place, "device_wins", lambda *_: True)
    random, files = np.random.default_rng(0), []
    for restart_rows in [0, 1] * 60:
        data = bytearray(jpeg_file(picture(48, 40), restart_marker_rows=restart_rows))
        at, length = random.integers(data.index(b"\xff\xda") + 14, len(data) - 8), random.integers(4)
        data[at : at + random.integers(1, 4)] = random.integers(255, size=length, dtype=np.uint8).tobytes()
        files.append(bytes(data))
    write_folder(tmp_path, files)
    seen = compare(lambda: ImageFolder(tmp_path, T.PILToTensor()), batch_size=40)
    assert min(seen.calls("sample", "dvpp"), seen.calls("sample", "host")) > 10


@simulated
@pytest.mark.parametrize("late", [True, False])
def test_dvpp_skips_the_check_and_names_the_damaged_file(tmp_path, late):
    write_folder(tmp_path, [*plain_files(5), DAMAGED])
    named = r"file5\.jpg'\] has damaged data, which TORCHVISION_NPU_ENGINE=auto"
    with simulator.late(late), pytest.raises(RuntimeError, match=named):
        list(map(moved, DataLoader(ImageFolder(tmp_path, TRAIN), 6, num_workers=1)))


@simulated
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("operator", "phase", "nth"),
    [("DecodeJpeg", 2, 6), ("DecodeJpeg", "device", 6), ("aten::scatter", "queue", 2)],
)
def test_after_a_failure_no_batch_is_given_and_nothing_more_is_queued(folder, operator, phase, nth, workers):
    shrinking = T.Compose([T.Resize((20, 20), antialias=True), T.ToTensor()])
    loader, given = DataLoader(ImageFolder(folder, shrinking), 4, num_workers=workers), []
    failing = simulator.inject(operator, phase, nth, message="out of order")
    with failing, pytest.raises(RuntimeError, match=r"out of order.*file4\.jpg"):
        for _, labels in map(moved, loader):
            given += labels.tolist()
    assert given in ([], [0, 1, 2, 3])  # the look-ahead may find it a batch early
    launches = simulator.counters().launches
    with pytest.raises(RuntimeError, match=r"needs a restart.*file4\.jpg") as refusal:
        moved(next(iter(loader)))
    assert "out of order" not in str(refusal.value)
    assert simulator.counters().launches == launches
    simulator.replace_devices()


@simulated
def test_the_look_ahead_raises_at_once(folder):
    batches = iter(DataLoader(ImageFolder(folder, TRAIN), 4, num_workers=2))
    moved(next(batches))
    with simulator.inject("DecodeJpeg", 2, nth=6), pytest.raises(RuntimeError, match=r"file8\.jpg"):
        next(batches)


@simulated
@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}], ids=str)
def test_a_refused_call_leaves_the_device_usable_and_leaks_nothing(folder, options):
    loader = DataLoader(ImageFolder(folder, TRAIN), 6, **options)
    gc.collect()
    before = simulator.counters().live_bytes
    with simulator.inject("DecodeJpeg", 1, nth=11), pytest.raises(RuntimeError, match=r"Jpeg.*file6\.jpg"):
        list(map(moved, loader))
    assert len(list(map(moved, loader))) == 2
    gc.collect()
    assert simulator.counters().live_bytes == before


def test_a_batch_size_finder_can_go_on_after_running_out_of_memory(folder, monkeypatch):
    def cat(tensors):
        raise RuntimeError("NPU out of memory. Tried to allocate 2 GiB")

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match=r"^NPU out of memory\."):
        patch.setattr(torch, "cat", cat)
        moved(next(iter(DataLoader(ImageFolder(folder, TRAIN), 12))))
    assert on_dvpp(compare(lambda: ImageFolder(folder, TRAIN), batch_size=6)) == 12


@simulated
@pytest.mark.parametrize("waiter", ["the script", "torch_npu"])
def test_a_device_wide_wait_does_not_swallow_the_fault_of_the_next_batch(folder, waiter):
    with simulator.inject("DecodeJpeg", "device", nth=6):
        exact = T.Compose([T.CenterCrop(40), T.PILToTensor()])
        batches = iter(DataLoader(ImageFolder(folder, exact), 2, num_workers=1))
        with pytest.raises(RuntimeError, match=r"while building the batch.*file4\.jpg"):
            moved(next(batches))
            next(batches)
            if waiter == "the script":
                torch.npu.synchronize()
            else:
                iter(DataLoader(range(2), num_workers=1))  # it waits here, and only prints an error
                next(batches)
