"""Without workers, a batch's threads are bounded by their memory and by the container's CPU quota."""

import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

from torchvision_npu import machine
from torchvision_npu.native import core


@pytest.fixture
def threads_for(npu, tmp_path, monkeypatch):
    def load(side):
        (tmp_path / "images/class").mkdir(parents=True)
        Image.new("RGB", (side, side)).save(tmp_path / "images/class/0.jpg")
        dataset = ImageFolder(tmp_path / "images", T.Compose([T.Resize(8), T.ToTensor()]))
        list(DataLoader(dataset, 16, sampler=[0] * 16))
        return max(counts)

    counts, run = [], core.run
    monkeypatch.setattr(core, "run", lambda jobs, threads=1: counts.append(threads) or run(jobs, threads))
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(192)))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 192)
    monkeypatch.setattr(machine, "PROC", tmp_path)
    return load


@pytest.mark.parametrize(("side", "threads"), [(64, 16), (3500, 5)])
def test_large_pictures_get_fewer_threads(threads_for, side, threads):
    assert threads_for(side) == threads


@pytest.mark.parametrize(
    ("kind", "files", "threads"),
    [
        ("cgroup2", {"cpu.max": "250000 100000"}, 3),
        ("cgroup2", {"cpu.max": "max 100000"}, 16),
        ("cgroup", {"cpu.cfs_quota_us": "400000", "cpu.cfs_period_us": "100000"}, 4),
        ("cgroup", {"cpu.cfs_quota_us": "-1", "cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_a_containers_quota(threads_for, tmp_path, kind, files, threads):
    (tmp_path / "self").mkdir()
    (tmp_path / "self/mountinfo").write_text(f"1 0 0:1 / {tmp_path} rw - {kind} cgroup rw\n")
    (tmp_path / "self/cgroup").write_text("0::/\n" if kind == "cgroup2" else "3:cpu,cpuacct:/\n")
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert threads_for(64) == threads
