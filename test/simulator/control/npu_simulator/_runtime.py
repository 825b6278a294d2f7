"""The simulator's runtime library. Loading it needs no torch and does not initialise the device."""

import atexit
import os
import sys
from ctypes import CDLL, POINTER, c_bool, c_char_p, c_int, c_int32, c_int64, c_uint64, c_void_p
from pathlib import Path
from typing import Optional

if "NPU_SIMULATOR_BUILD" not in os.environ:
    raise ImportError("the simulated device exists only under test/simulate")

LIBRARIES = Path(os.environ["NPU_SIMULATOR_BUILD"], "lib64")
VIOLATION_EXIT_STATUS = 70

_PROTOTYPES: dict[str, tuple] = {
    "sim_cancel_injection": (None, c_int),
    "sim_chip_name": (c_char_p,),
    "sim_count": (None, c_char_p, c_char_p),
    "sim_counts": (c_char_p,),
    "sim_current_device": (c_int,),
    "sim_current_stream": (c_int, c_int),
    "sim_device_count": (c_int,),
    "sim_external_stream": (c_int, c_int, c_void_p),
    "sim_finish": (None,),
    "sim_force_stop": (None, c_int),
    "sim_forget_failures": (None,),
    "sim_format": (c_int, c_void_p),
    "sim_in_bad_fork": (c_bool,),
    "sim_initialized": (c_bool,),
    "sim_inject": (c_int, c_char_p, c_int, c_int, c_int32, c_char_p),
    "sim_is_on": (c_bool, c_char_p),
    "sim_live_bytes": (c_int64, c_int),
    "sim_mark_all_unsafe": (None, c_int),
    "sim_note_torch_operation": (None, c_int, c_char_p),
    "sim_peak_bytes": (c_int64, c_int),
    "sim_read_raw_stream": (c_char_p, c_int, c_int, POINTER(c_uint64)),
    "sim_reset": (None,),
    "sim_reset_peak": (None, c_int),
    "sim_restart_device": (None, c_int),
    "sim_set_device": (c_char_p, c_int),
    "sim_set_format": (None, c_void_p, c_int),
    "sim_set_stream": (c_char_p, c_int, c_int),
    "sim_set_switch": (None, c_char_p, c_bool),
    "sim_synchronize_device": (c_char_p, c_int),
    "sim_take_violations": (c_char_p,),
    "sim_use_device": (c_char_p,),
    "sim_visible_devices": (c_char_p,),
}

runtime = CDLL(str(LIBRARIES / "libnpu_runtime.so"))
for _name, (_result, *_parameters) in _PROTOTYPES.items():
    getattr(runtime, _name).restype = _result
    getattr(runtime, _name).argtypes = _parameters


def check(error: Optional[bytes]) -> None:
    if error is not None:
        raise RuntimeError(error.decode())


def visible_devices() -> Optional[str]:
    """ASCEND_RT_VISIBLE_DEVICES as the runtime's first call read it ("" if unset), or None before that."""
    value = runtime.sim_visible_devices()
    return None if value is None else value.decode()


def violations() -> list[str]:
    """Finishes all queued work, then returns the recorded violations and forgets them."""
    runtime.sim_finish()
    return runtime.sim_take_violations().decode().splitlines()


def replace_devices() -> None:
    """Ends a fault or a task queue error, behind torch_npu's back."""
    runtime.sim_finish()
    runtime.sim_forget_failures()


@atexit.register
def _fail_on_uncollected_violations() -> None:
    found = violations()
    if found:
        print("simulated device:", *found, sep="\n  ", file=sys.stderr, flush=True)
        sys.stdout.flush()
        # An exit handler has no other way to change the status.
        os._exit(VIOLATION_EXIT_STATUS)
