"""Entries outlive this package's upgrades, and give their space back once their decoders are gone."""

import os
import shutil
import time

import pytest
from cache import released
from cache.files import as_new_process, entries, make, read, use
from torch.utils.data import DataLoader

pytestmark = pytest.mark.filterwarnings("error:torchvision_npu. the cache")
CHARGE = 16384  # for 83 x 61 RGB pixels
FILES = [make(kind, seed=number) for number, kind in enumerate(["baseline", "png"] * 4)]


@pytest.fixture
def run(cache, monkeypatch):
    """Reads files in a new process, with some Pillow, some days after the last. There is room for six."""
    clock, elapsed = time.time_ns, [0]
    monkeypatch.setattr(time, "time_ns", lambda: clock() + sum(elapsed))
    monkeypatch.setenv("TORCHVISION_NPU_CACHE_GB", str(6 * CHARGE / 1e9))

    def run(pillow, files=FILES, days=0):
        elapsed.append(days * 86400 * 10**9)
        monkeypatch.setattr("PIL.__version__", pillow)
        as_new_process()
        result = read(*files)
        assert use(cache) <= float(os.environ["TORCHVISION_NPU_CACHE_GB"]) * 1e9 + 1
        return result

    return run


@pytest.fixture
def old_files(cache, run, monkeypatch):
    """Those in a full folder of the first release."""
    released.pin_decoders(monkeypatch)
    files = released.unpack(cache)
    monkeypatch.setenv("TORCHVISION_NPU_CACHE_GB", str(use(cache) / 1e9))
    return files


def others(count):
    return [make("baseline", (21, 18), seed=100 + number) for number in range(count)]


def test_the_first_releases_entries_are_served(cache, run, old_files, monkeypatch):
    monkeypatch.setattr("torchvision_npu.__version__", "99.0")
    stored = {path: path.read_bytes() for path in entries(cache)}
    for _ in range(3):  # before any hit has shown that they are of these decoders
        assert run("11.3.0", others(3)) == (0, 3)
    assert run("11.3.0", old_files) == (12, 0)
    assert run("11.3.0", others(3) + old_files, days=100) == (12, 3)
    assert {path: path.read_bytes() for path in entries(cache)} == stored


@pytest.mark.parametrize("step", [1, -1])
def test_they_make_way_when_pillow_is_upgraded_too(cache, run, old_files, step):
    before = set(entries(cache))
    assert run("12.0.0", old_files[::step]) == (0, 12) and not before & set(entries(cache))
    assert run("12.0.0", old_files) == (10, 2)  # the first two duplicates proved nothing yet
    assert run("12.0.0", old_files) == (12, 0)


def test_they_go_after_that_upgrade_even_if_there_is_room(cache, run, old_files, monkeypatch):
    monkeypatch.setenv("TORCHVISION_NPU_CACHE_GB", "1")
    before = set(entries(cache))
    assert run("12.0.0", old_files) == (0, 12) and run("12.0.0", old_files, days=2) == (12, 0)
    assert not before & set(entries(cache))


def test_a_copy_with_other_tags_evicts_nothing(run, old_files):
    original = next(data for data in old_files if data.startswith(b"\xff\xd8"))
    copies = [original[:2] + b"\xff\xfe\0\3" + bytes([tag]) + original[2:] for tag in range(4)]
    assert run("11.3.0", copies + others(3)) == (0, 7) and run("11.3.0", old_files) == (12, 0)


def test_those_that_nobody_reads_make_way_in_time(run, old_files):
    assert run("11.3.0", old_files[:4]) == (4, 0) and run("11.3.0", others(12), days=13) == (0, 12)
    assert run("11.3.0", others(12), days=2) == (0, 12)
    assert run("11.3.0", old_files[:4] + others(12)) == (12, 4)


def test_a_full_cache_refills_after_each_upgrade(run):
    for pillow in "1", "2", "3":
        assert (run(pillow), run(pillow)) == ((0, 8), (6, 2))


def test_dead_entries_go_even_if_there_is_room(cache, run):
    run("1", FILES[:2]), run("2", FILES[:2])
    assert len(entries(cache)) == 4
    assert run("2", FILES[:2], days=15) == (2, 0) and len(entries(cache)) == 2


def test_two_environments_settle_on_halves_until_one_leaves(cache, run):
    for pillow in "1", "2", "1":
        run(pillow)
    settled = entries(cache)
    for pillow in "212112":
        assert run(pillow, days=3) == (3, 5) and entries(cache) == settled
    assert (run("1", days=15), run("1")) == ((3, 5), (6, 2))


def test_an_environment_that_needs_little_leaves_the_rest(run):
    for _ in range(2):
        run("1"), run("2", FILES[:1])
    assert (run("1"), run("2", FILES[:1])) == ((5, 3), (1, 0))


def test_a_copy_without_its_times_is_served_and_kept(cache, run):
    run("1")
    shutil.copytree(cache.rename(cache.with_name("first")), cache, copy_function=shutil.copy)
    for days in 0, 2, 20:
        assert run("1", FILES[::-1], days) == (6, 2)


def test_workers_evict_together_within_the_bound(cache, run, monkeypatch):
    run("1")
    before = set(entries(cache))
    monkeypatch.setattr("PIL.__version__", "2")
    as_new_process()
    for _ in range(2):
        assert len(list(DataLoader(FILES, None, collate_fn=read, num_workers=3))) == len(FILES)
    assert run("2") == (6, 2) and not before & set(entries(cache))
