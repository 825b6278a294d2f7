"""The default bound, on machines described by their /proc and cgroup files."""

import os
from types import SimpleNamespace

import pytest
from cache.files import entries, make, read

from torchvision_npu import machine as machine_module
from torchvision_npu.cache import folder, space

GIB = 1 << 30


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def describe(
        kind="tmpfs", free=100, memory=200, is_shm=False, groups="", mount="", files=None, block=4096
    ):
        device = tmp_path.stat().st_dev
        name = f"{os.major(device)}:{os.minor(device)}"
        texts = {
            "proc/meminfo": f"MemTotal: 1 kB\nMemAvailable:   {memory << 20} kB\n",
            "proc/self/cgroup": groups,
            "proc/self/mountinfo": f"1 0 {name} / /x rw shared:1 - {kind} none rw\n"
            + mount.format(tmp_path / "groups"),
            **{f"groups/{name}": text for name, text in (files or {}).items()},
        }
        for name, text in texts.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(text))
        blocks = SimpleNamespace(
            f_frsize=block, f_bavail=int(free * GIB) // block, f_blocks=100 * GIB // block
        )
        monkeypatch.setattr(os, "fstatvfs", lambda _: blocks)
        monkeypatch.setattr(machine_module, "PROC", tmp_path / "proc")
        monkeypatch.setattr(space, "SHARED_MEMORY", str(tmp_path if is_shm else tmp_path / "absent"))
        with folder.Folder(str(tmp_path)) as opened:
            return space.default_bound(opened) / GIB

    return describe


V2 = {
    "groups": "0::/job/task\n",
    "mount": "2 1 0:99 / {} rw - cgroup2 cgroup2 rw\n",
    "files": {
        "job/task/memory.max": "max",
        "job/memory.max": 16 * GIB,
        "job/memory.current": 10 * GIB,
        "job/memory.stat": f"anon 1\ninactive_file {3 * GIB}\nactive_file {GIB}\n",
    },
}
V1_IN_A_CONTAINER = {
    "groups": "5:cpu:/\n4:memory:/docker/abc\n",
    "mount": "2 1 0:99 /docker/abc {} rw - cgroup cgroup rw,memory\n",
    "files": {"memory.limit_in_bytes": 8 * GIB, "memory.usage_in_bytes": 2 * GIB},
}


@pytest.mark.parametrize(
    ("description", "bound"),
    [
        ({"kind": "ext4", "memory": 1, **V2}, 50),
        ({}, 50),
        ({"memory": 20}, 10),
        (V2, 5),
        (V1_IN_A_CONTAINER, 3),
        ({"is_shm": True}, 50),
        ({"is_shm": True, "free": 3}, 1),
        ({"is_shm": True, "free": 1 / 16}, 0),
    ],
)
def test_the_default_bound(machine, description, bound):
    assert machine(**description) == bound


def test_the_default_is_fixed_on_first_use_and_a_lack_of_room_is_said(cache, machine, monkeypatch):
    monkeypatch.delenv("TORCHVISION_NPU_CACHE_GB")
    machine(is_shm=True, free=1 / 16)
    with pytest.warns(UserWarning, match="no room to spare") as caught:
        read(make("png"))
        machine()
        assert read(make("png")) == (0, 1)
    assert len(caught) == 1 and not entries(cache)


@pytest.mark.parametrize(("block", "kept"), [(4096, 12), (1 << 16, 3), (1 << 20, 3)])
def test_an_entry_is_charged_in_the_file_systems_blocks(cache, machine, monkeypatch, block, kept):
    monkeypatch.setenv("TORCHVISION_NPU_CACHE_GB", str(3 * 65536 / 1e9))
    machine(block=block)
    read(*(make("png", seed=number) for number in range(14)))
    assert len(entries(cache)) == kept


def test_a_video_has_the_same_limit(machine, tmp_path):
    pytest.importorskip("av")
    from video import clips

    from torchvision_npu import read_frames

    path = clips.write(tmp_path / "large.mp4", "mpeg4", count=1, size=(1024, 1024))
    machine(**V2)
    with pytest.raises(MemoryError, match="only 10,240 MiB"):
        read_frames(path, [0] * 500_000)


def test_workers_keep_their_share_whatever_the_bound(cache, machine):
    machine(is_shm=True, free=2)
    with pytest.warns(UserWarning, match="No space"):
        read(make("png"))
    assert not entries(cache)
