"""How much the cache may take without harming the run that it serves."""

from __future__ import annotations

import os

from .. import machine
from .folder import Folder

SHARED_MEMORY = "/dev/shm"  # where workers put their batches; one that finds it full dies
FOR_BATCHES = 2 << 30


def _carries_batches(folder: Folder) -> bool:
    try:
        return os.stat(SHARED_MEMORY).st_dev == folder.status.st_dev
    except OSError:
        return False


def default_bound(folder: Folder) -> int:
    """Half of what is free: in the file system, and if that is memory, in the machine and the container."""
    room = free = folder.system.f_bavail * folder.system.f_frsize
    device = f"{os.major(folder.status.st_dev)}:{os.minor(folder.status.st_dev)}"
    if any(mount[0] == device and mount[3] in ("tmpfs", "ramfs") for mount in machine.mounts()):
        room = int(min(free, machine.free_memory()))
    return max(0, min(room // 2, free - FOR_BATCHES if _carries_batches(folder) else free))


def spare(folder: Folder) -> int:
    """Whatever the bound is, workers keep their share of shared memory."""
    system = folder.system
    kept = min(FOR_BATCHES, system.f_blocks * system.f_frsize // 2) if _carries_batches(folder) else 0
    return system.f_bavail * system.f_frsize - kept
