"""How a cluster's agent recovers from a fault without ending the process."""

from npu_simulator._runtime import runtime

from .. import _C
from ._devices import index_of, init


def stop_device(device_id) -> int:
    """Queued work is dropped, and every call raises "FORCE STOP" until the restart."""
    init()
    runtime.sim_force_stop(index_of(device_id))
    return 0


def restart_device(device_id, rebuild_all_resources=False) -> None:
    init()
    if rebuild_all_resources:
        runtime.sim_mark_all_unsafe(index_of(device_id))
    _C._npu_restart_device(index_of(device_id))
