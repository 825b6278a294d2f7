"""A cluster's agent stops the device and restarts it, and training goes on in the same process."""

import gc
import threading
from contextlib import contextmanager

import pytest
import torch
from device.loaders import TRAIN, assert_stocks, epochs, moved, on_dvpp
from device.npu import IS_REAL_WHEEL, on_stand_in, simulated, simulator, two_devices
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

from torchvision_npu import profile

# Imported by name before any loader, as a recovery library would.
restart_device = torch.npu.restart_device

pytestmark = [
    simulated,  # on a chip these calls are for the cluster's agent alone
    pytest.mark.usefixtures("dvpp"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
]


@pytest.fixture(autouse=True)
def _one_lost_executor(dvpp):
    """A stop between an operator's two phases leaves no way to free it, and a restart forgets the failure."""
    yield
    counters = simulator.counters()
    if not IS_REAL_WHEEL:  # whose own dropped tasks keep theirs
        assert counters.leaked_descriptors == 0 and counters.leaked_executors <= 1
    simulator.reset()


def stock_and_loader(folder, count=1, **options):
    options = {"batch_size": 2, "shuffle": False, **options}
    expected, _ = epochs("PIL", lambda: ImageFolder(folder, TRAIN), count, **options)
    epochs("npu", lambda: ImageFolder(folder, TRAIN), 0, **options)  # sets the backend and the seed
    return expected, DataLoader(ImageFolder(folder, TRAIN), **options)


def on_host(batch):
    """A restart may end the life of every tensor on the device."""
    images, labels = moved(batch)
    return [images.cpu(), labels]


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@contextmanager
def stopped(device=0, restart=restart_device, **options):
    agent = threading.Thread(target=torch.npu.stop_device, args=(device,))
    agent.start()
    agent.join()
    try:
        yield
    finally:
        restart(device, **options)


@pytest.mark.parametrize("rebuilds", [False, True])
@pytest.mark.parametrize("workers", [0, 2])
def test_what_was_built_ahead_is_built_again(folder, workers, rebuilds):
    """The stop drops the queued work, and nothing raises, since nothing is called before the restart."""
    expected, loader = stock_and_loader(folder, num_workers=workers)
    batches = iter(loader)
    with profile() as seen:
        actual, held = [on_host(next(batches))], next(batches)
        with stopped(rebuild_all_resources=rebuilds):
            pass
        actual += map(on_host, [held, *batches])
    assert_equal(actual, expected)
    assert on_dvpp(seen) >= 12


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("call", ["next", "move"])
def test_the_error_keeps_its_words_and_no_batch_is_lost(folder, workers, call):
    expected, loader = stock_and_loader(folder, num_workers=workers)
    batches = iter(loader)
    actual, held = [on_host(next(batches))], [next(batches)] if call == "move" else []
    with stopped(), pytest.raises(RuntimeError, match="FORCE STOP"):
        held = held or [next(batches)]
        on_host(held[0])
    assert_equal([*actual, *map(on_host, [*held, *batches])], expected)


def test_persistent_workers_start_the_next_epoch_afresh(folder):
    _, loader = stock_and_loader(folder, num_workers=2, persistent_workers=True)
    batches = iter(loader)
    moved(next(batches))
    with stopped(), pytest.raises(RuntimeError, match="FORCE STOP"):
        list(map(on_host, batches))
    with profile() as seen:
        assert torch.cat([labels for _, labels in map(on_host, loader)]).tolist() == list(range(12))
    assert on_dvpp(seen) >= 12


@two_devices
def test_a_restart_of_one_device_leaves_the_others_batch_as_it_was_built(folder):
    options = {"num_workers": 1, "persistent_workers": True}
    expected, loader = stock_and_loader(folder, **options)
    iterators, actual = [], ([], [])
    for each in loader, DataLoader(loader.dataset, 2, **options):
        torch.manual_seed(0)
        iterators.append(iter(each))
    with profile() as seen:
        for step, batches in enumerate(zip(*iterators)):
            if step == 2:
                with stopped(1, rebuild_all_resources=True):
                    pass
            for index, (images, labels) in enumerate(batches):
                actual[index].append([images.npu(index).cpu(), labels])
    assert_equal(actual, (expected, expected))
    assert on_dvpp(seen) == 24 + 4  # device 1 had this batch and the next


def test_a_scripts_own_wrapper_of_restart_device_is_served(folder, monkeypatch):
    expected, loader = stock_and_loader(folder, num_workers=1)
    batches, inner = iter(loader), torch.npu.restart_device
    monkeypatch.setattr(torch.npu, "restart_device", lambda device: inner(device_id=device))
    actual, held = [on_host(next(batches))], next(batches)
    with stopped(restart=torch.npu.restart_device):
        pass
    assert_equal([*actual, *map(on_host, [held, *batches])], expected)


@two_devices
@on_stand_in
def test_after_a_fault_only_a_restart_of_that_device_helps(folder):
    expected, loader = stock_and_loader(folder)
    batches = list(loader)
    gc.collect()
    before = torch.npu.memory_allocated()
    failing = simulator.inject("DecodeJpeg", "device", message="UCE ERROR")
    with failing, pytest.raises(RuntimeError, match=r"UCE ERROR.*file0\.jpg"):
        moved(batches[0])
    for attempt in lambda: None, lambda: torch.npu.restart_device(1):
        attempt()
        with pytest.raises(RuntimeError, match=r"needs a restart.*file0\.jpg") as refusal:
            moved(batches[1])
        assert "UCE" not in str(refusal.value) and not refusal.value.__context__
    taken = simulator.counters().streams["taken"]
    torch.npu.restart_device(0)
    del refusal
    gc.collect()
    assert torch.npu.memory_allocated() <= before
    assert_stocks(list(map(moved, batches)), expected)
    assert simulator.counters().streams["taken"] > taken


def test_the_simulated_stop_drops_work_and_fails_every_call_until_the_restart():
    kept, late = torch.ones(4).npu(), torch.ones(4).pin_memory().npu(non_blocking=True)
    with stopped():
        for call in lambda: kept + 1, kept.cpu, torch.npu.synchronize, lambda: kept + 1:
            with pytest.raises(RuntimeError, match="FORCE STOP"):
                call()
    assert kept.sum().item() == 4 and late.sum().item() != 4
    with stopped(rebuild_all_resources=True):
        pass
    with pytest.raises(RuntimeError, match="unsafe data"):
        kept.cpu()
    assert kept.copy_(torch.ones(4)).sum().item() == 4
