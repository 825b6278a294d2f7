from npu_simulator._runtime import runtime

from ._devices import index_of


def memory_allocated(device=None) -> int:
    return runtime.sim_live_bytes(index_of(device))


def max_memory_allocated(device=None) -> int:
    return runtime.sim_peak_bytes(index_of(device))


def reset_peak_memory_stats(device=None) -> None:
    runtime.sim_reset_peak(index_of(device))


def empty_cache() -> None:
    """Does nothing: freed memory is not cached."""
