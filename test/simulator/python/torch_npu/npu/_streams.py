import time
from contextlib import contextmanager
from ctypes import c_uint64

import torch
from npu_simulator._runtime import check, runtime

from . import _devices

_DEVICE_TYPE = int(torch._C._autograd.DeviceType.PrivateUse1)


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **identity):
        if identity:
            return super().__new__(cls, **identity)
        return super().__new__(cls, torch.device("npu", _devices.index_of(device)), priority=priority)

    @property
    def npu_stream(self) -> int:
        raw = c_uint64()
        check(runtime.sim_read_raw_stream(self.device_index, self.stream_id, raw))
        return raw.value

    def record_event(self, event=None):
        event = Event() if event is None else event
        event.record(self)
        return event


class ExternalStream(Stream):
    """Takes any stream's `npu_stream`. `record_stream` refuses it, also as `current_stream()` returns it."""

    def __new__(cls, stream_ptr, device=None):
        index = _devices.index_of(device)
        stream_id = runtime.sim_external_stream(index, stream_ptr)
        if stream_id < 0:
            raise RuntimeError(f"{stream_ptr:#x} is not a stream of npu:{index}")
        return super().__new__(cls, stream_id=stream_id, device_index=index, device_type=_DEVICE_TYPE)


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False):
        return super().__new__(cls, "npu", enable_timing=enable_timing, blocking=blocking)

    def record(self, stream=None):
        super().record(current_stream() if stream is None else stream)
        self._recorded_at = time.perf_counter()

    def wait(self, stream=None):
        super().wait(current_stream() if stream is None else stream)

    def elapsed_time(self, end_event) -> float:
        # torch.Event's own method refuses a subclass as its argument.
        return (end_event._recorded_at - self._recorded_at) * 1000


def _existing_stream(index: int, stream_id: int) -> Stream:
    _devices.init()
    return Stream(stream_id=stream_id, device_index=index, device_type=_DEVICE_TYPE)


def current_stream(device=None) -> Stream:
    index = _devices.index_of(device)
    return _existing_stream(index, runtime.sim_current_stream(index))


def default_stream(device=None) -> Stream:
    return _existing_stream(_devices.index_of(device), 0)


def set_stream(stream) -> None:
    if stream is not None:
        _devices.set_device(stream.device_index)
        check(runtime.sim_set_stream(stream.device_index, stream.stream_id))


@contextmanager
def stream(stream):
    """Makes a stream and its device current inside a `with` block. None changes nothing."""
    if stream is None:
        yield
        return
    with _devices.device(stream.device_index):
        previous = current_stream()
        torch.npu.set_stream(stream)  # looked up at each call, as torch_npu's is
        try:
            yield
        finally:
            torch.npu.set_stream(previous)
