"""How much memory the machine and the container have left."""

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
def _cgroups(proc: Path) -> list[tuple[Path, str]]:
    """The folder and the type of this process's memory cgroup, and of each one above it."""
    groups, found = dict(_find(r"^\d+:(memory|):(.*)", proc / "self/cgroup")), []
    for _, root, mount_point, kind in mounts():
        if kind in _CGROUP_FILES:
            group = Path(groups.get("memory" if kind == "cgroup" else "", root))
            inner = group.relative_to(root) if group.is_relative_to(root) else Path()
            found += [(mount_point / each, kind) for each in (inner, *inner.parents)]
    return [(folder, kind) for folder, kind in found if os.path.exists(folder / _CGROUP_FILES[kind][0])]


def available() -> float:
    """In bytes. Linux grants more than this, and then kills the process that fills it."""
    room = 1024 * _number(PROC / "meminfo", "MemAvailable:", math.inf)
    for folder, kind in _cgroups(PROC):
        limit, used, droppable = _CGROUP_FILES[kind]
        if (most := _number(folder / limit, default=math.inf)) < 1 << 62:
            room = min(room, most - _number(folder / used) + _number(folder / "memory.stat", droppable))
    return max(0, room)
