"""`torch.npu`."""

from . import amp
from ._devices import (
    _is_in_bad_fork,
    _lazy_init,
    current_device,
    device,
    device_count,
    get_amp_supported_dtype,
    get_device_name,
    init,
    is_available,
    is_initialized,
    set_device,
    synchronize,
)
from ._memory import empty_cache, max_memory_allocated, memory_allocated, reset_peak_memory_stats
from ._options import config, conv, is_jit_compile_false, matmul, set_compile_mode
from ._random import get_rng_state, manual_seed, manual_seed_all, set_rng_state
from ._recovery import restart_device, stop_device
from ._streams import Event, ExternalStream, Stream, current_stream, default_stream, set_stream, stream

__all__ = [
    "Event",
    "ExternalStream",
    "Stream",
    "_is_in_bad_fork",
    "_lazy_init",
    "amp",
    "config",
    "conv",
    "current_device",
    "current_stream",
    "default_stream",
    "device",
    "device_count",
    "empty_cache",
    "get_amp_supported_dtype",
    "get_device_name",
    "get_rng_state",
    "init",
    "is_available",
    "is_initialized",
    "is_jit_compile_false",
    "manual_seed",
    "manual_seed_all",
    "matmul",
    "max_memory_allocated",
    "memory_allocated",
    "reset_peak_memory_stats",
    "restart_device",
    "set_compile_mode",
    "set_device",
    "set_rng_state",
    "set_stream",
    "stop_device",
    "stream",
    "synchronize",
]
