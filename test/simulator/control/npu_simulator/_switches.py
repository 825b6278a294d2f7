"""Context managers that change how the device behaves, for all threads of this process."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Union

from ._runtime import runtime

_PHASES: dict[Union[int, str], int] = {1: 1, 2: 2, "device": 3, "queue": 4}


@contextmanager
def _switched(name: str, on: bool) -> Iterator[None]:
    before = runtime.sim_is_on(name.encode())
    runtime.sim_set_switch(name.encode(), on)
    try:
        yield
    finally:
        runtime.sim_set_switch(name.encode(), before)


@contextmanager
def late(enabled: bool = True) -> Iterator[None]:
    """Switches late launches. Whatever is queued finishes on the way in and on the way out.

    While they are on, a torch operation runs its own stream's queue first, which tells neither the host nor
    another stream anything. Downloads and EncodeJpeg's length arrive only when the host waits for them, and
    `query()` on unfinished work is false once. While they are off, a launch that faults returns 306001.
    """
    runtime.sim_finish()
    with _switched("late", enabled):
        try:
            yield
        finally:
            runtime.sim_finish()


@contextmanager
def deny(*names: str) -> Iterator[None]:
    """Makes the CPU fallback raise for these namespaces ("torchvision") or operators ("aten::flip")."""
    with ExitStack() as stack:
        for name in names:
            stack.enter_context(_switched(f"deny {name}", True))
        yield


@contextmanager
def refuse_float64() -> Iterator[None]:
    """Makes a float64 tensor on the device an error."""
    with _switched("float64", False):
        yield


@contextmanager
def coarse_chroma(across: int, down: int) -> Iterator[None]:
    """Makes DecodeJpeg repeat the chroma of files with this sampling, where libjpeg interpolates it."""
    with _switched(f"coarse chroma {across}x{down}", True):
        yield


@contextmanager
def inject(
    operator: str,
    phase: Union[int, str] = 1,
    nth: int = 1,
    status: int = 506000,
    message: str = "injected failure",
) -> Iterator[None]:
    """Fails the operator's nth call from now, once. The operator "Init" is `acldvppInit`.

    `phase` is 1 (`GetWorkspaceSize`), 2 (the launch), "device" (a fault), or "queue" (an error in torch_npu's
    task queue, for a name such as "aten::flip").
    """
    if phase not in _PHASES or nth < 1:
        raise ValueError(
            f"phase must be 1, 2, 'device' or 'queue' and nth at least 1, not {phase!r} and {nth}"
        )
    ticket = runtime.sim_inject(operator.encode(), _PHASES[phase], nth, status, message.encode())
    try:
        yield
    finally:
        runtime.sim_cancel_injection(ticket)
