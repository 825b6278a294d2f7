"""How much memory the machine and the container have left, and how many cores the container may use."""

from __future__ import annotations

import math
import os
import re
from functools import cache
from pathlib import Path

PROC = Path("/proc")
# By file system: the files for a cgroup's limit and its use, and the parts of the use that can be dropped.
_CGROUP_FILES = {
    "cgroup2": ("memory.max", "memory.current", "(?:in)?active_file"),
    "cgroup": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_(?:in)?active_file"),
}
_QUOTA_FILES = {"cgroup2": "cpu.max", "cgroup": "cpu.cfs_quota_us"}


def _find(pattern: str, path: Path) -> list:
    try:
        return re.findall(pattern, os.fsdecode(path.read_bytes()), re.MULTILINE)
    except OSError:
        return []


def _number(path: Path, label: str = "", default: float = 0) -> float:
    found = _find(rf"^{label}\s*(\d+)", path)
    return sum(map(int, found)) if found else default


def mounts() -> list[tuple[str, str, str, str]]:
    """Each one's device, root, mount point and type."""
    return _find(r"^\d+ \d+ (\S+) (\S+) (\S+) .* - (\S+)", PROC / "self/mountinfo")


@cache
def _cgroups(proc: Path, controller: str) -> list[tuple[Path, str]]:
    """The folder and the type of this process's cgroup, and of each one above it, in every mount."""
    groups = {
        name: path
        for names, path in _find(r"^\d+:([^:]*):(.*)", proc / "self/cgroup")
        for name in names.split(",")
    }
    found = []
    for _, root, mount_point, kind in mounts():
        if kind in _CGROUP_FILES:
            group = Path(groups.get(controller if kind == "cgroup" else "", root))
            inner = group.relative_to(root) if group.is_relative_to(root) else Path()
            found += [(mount_point / each, kind) for each in (inner, *inner.parents)]
    limits = {"memory": {kind: files[0] for kind, files in _CGROUP_FILES.items()}, "cpu": _QUOTA_FILES}[
        controller
    ]
    return [(folder, kind) for folder, kind in found if os.path.exists(folder / limits[kind])]


@cache
def _cpu_quota(proc: Path) -> float:
    quota = math.inf
    for folder, kind in _cgroups(proc, "cpu"):
        allowed = _number(folder / _QUOTA_FILES[kind], default=math.inf)
        period = _number(folder / "cpu.max", r"\S+ ") or _number(folder / "cpu.cfs_period_us", default=1)
        quota = min(quota, allowed / period)
    return quota if quota == math.inf else max(1, math.ceil(quota))


def cpu_quota() -> float:
    """In whole cores, or infinite."""
    return _cpu_quota(PROC)


def free_memory() -> float:
    """In bytes. Linux grants more than this, and then kills the process that fills it."""
    room = 1024 * _number(PROC / "meminfo", "MemAvailable:", math.inf)
    for folder, kind in _cgroups(PROC, "memory"):
        limit, used, droppable = _CGROUP_FILES[kind]
        if (most := _number(folder / limit, default=math.inf)) < 1 << 62:
            room = min(room, most - _number(folder / used) + _number(folder / "memory.stat", droppable))
    return max(0, room)
