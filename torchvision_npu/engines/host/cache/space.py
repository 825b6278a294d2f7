"""How much the cache may take without harming the run that it serves."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

SHARED_MEMORY = "/dev/shm"  # where workers put their batches; one that finds it full dies
FOR_BATCHES = 2 << 30
_PROC = Path("/proc")
# By file system: the files for a cgroup's limit and its use, and the part of the use that can be dropped.
_CGROUP_FILES = {
    "cgroup2": ("memory.max", "memory.current", "inactive_file"),
    "cgroup": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def _number(path: Path, label: str = "", default: float = math.inf) -> float:
    found = re.search(rf"^{label}\s*(\d+)", _text(path), re.MULTILINE)
    return int(found[1]) if found else default


def _mounts() -> list[tuple[str, str, str, str]]:
    """Each one's device, root, mount point and type."""
    return re.findall(r"^\d+ \d+ (\S+) (\S+) (\S+) .* - (\S+)", _text(_PROC / "self/mountinfo"), re.MULTILINE)


def _cgroup_rooms() -> Iterator[float]:
    """What is left under the memory limit of this process's cgroup, and of each one above it."""
    groups = dict(re.findall(r"^\d+:(memory|):(.*)", _text(_PROC / "self/cgroup"), re.MULTILINE))
    for _, root, mount_point, kind in _mounts():
        if kind in _CGROUP_FILES:
            limit, used, droppable = _CGROUP_FILES[kind]
            group = Path(groups.get("memory" if kind == "cgroup" else "", root))
            inner = group.relative_to(root) if group.is_relative_to(root) else Path()
            for folder in (mount_point / each for each in (inner, *inner.parents)):
                in_use = _number(folder / used, default=0) - _number(folder / "memory.stat", droppable, 0)
                yield _number(folder / limit) - in_use


def _is_in_memory(folder: int) -> bool:
    device = os.fstat(folder).st_dev
    name = f"{os.major(device)}:{os.minor(device)}"
    return any(mount[0] == name and mount[3] in ("tmpfs", "ramfs") for mount in _mounts())


def _carries_batches(folder: int) -> bool:
    try:
        return os.stat(SHARED_MEMORY).st_dev == os.fstat(folder).st_dev
    except OSError:
        return False


def default_bound(folder: int) -> int:
    """Half of what is free: in the file system, and if that is memory, in the machine and the container."""
    system = os.fstatvfs(folder)
    room = free = system.f_bavail * system.f_frsize
    if _is_in_memory(folder):
        room = int(min(free, 1024 * _number(_PROC / "meminfo", "MemAvailable:"), *_cgroup_rooms()))
    return max(0, min(room // 2, free - FOR_BATCHES if _carries_batches(folder) else free))


def has_room(folder: int, size: int) -> bool:
    """Whatever the bound is, workers keep their share of shared memory."""
    system = os.fstatvfs(folder)
    kept = min(FOR_BATCHES, system.f_blocks * system.f_frsize // 2) if _carries_batches(folder) else 0
    return system.f_bavail * system.f_frsize - size >= kept
