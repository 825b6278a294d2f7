"""Engines run steps. One that cannot take a call raises `Declined`, and the call goes to the next in line."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable, NamedTuple, Protocol

from ..records import Declined as Declined

if TYPE_CHECKING:
    from collections.abc import Sequence
    from contextlib import AbstractContextManager

    import torch

    from ..records.steps import Size, Steps
    from ..sources.jpeg_header import Jpeg


CANNOT_CHECK = "without the C core, no file can be checked for damage"
DAMAGE_AND_CURE = "damaged data, which TORCHVISION_NPU_ENGINE=auto keeps off the device"


class Unusable(RuntimeError):
    """An engine cannot work in this process. The message gives the cause and the cure."""


class Refused(RuntimeError):
    """A device's library has rejected a call before queueing it, so the device is unharmed."""


class Compressed(NamedTuple):
    """Where one JPEG file lies in a batch's payload."""

    offset: int
    length: int
    size: Size

    def within(self, payload: torch.Tensor) -> torch.Tensor:
        return payload[self.offset : self.offset + self.length]


class Launch(NamedTuple):
    """One call of an engine's operator, already checked against its limits."""

    operations: tuple[str, ...]  # the steps that it stands for
    operator: str
    arguments: tuple[Any, ...]
    shape: tuple[int, int, int]  # of one result
    dtype: torch.dtype


class Planner(Protocol):
    def __call__(self, steps: Steps, channels: int, size: Size, dtype: torch.dtype) -> list[Launch]:
        """The launches that run the steps on one image, with torch's arithmetic. Or declines."""


class Queue(Protocol):
    """Queues one batch's work on one stream, from one thread. Images are [1, C, H, W]."""

    def decode(self, files: Sequence[Compressed]) -> list[torch.Tensor]: ...

    def run(self, image: torch.Tensor, launch: Launch) -> torch.Tensor: ...


class DeviceEngine(Protocol):
    """An engine with memory of its own. Creating one calls no driver. It notes its work in the profile."""

    name: str
    device_type: str
    decodes_exactly: bool  # as Pillow does, by its maker's word
    streams: int  # the most that a batch's files are spread over
    # Has `Stream`, `stream`, `current_stream`, `device`, `current_device`, `synchronize` and
    # `is_initialized`, as torch.cuda does.
    runtime: Any
    # These two pickle without the engine, so that a worker can call them.
    require_decodable: Callable[[Jpeg], None]
    plan: Planner
    operators: frozenset[str]  # that `plan` may use

    def open(self, index: int | None) -> None:
        """Finds out what that device, or the current one, can do. Raises `Unusable`."""

    def is_open_to_this_process(self) -> bool:
        """False in a forked child."""

    def decode(self, jpeg: Jpeg, channels: int = 3) -> torch.Tensor:
        """Returns uint8 [1, channels, H, W] on the current device, or declines."""

    def queue(self, on_host: torch.Tensor, on_device: torch.Tensor) -> AbstractContextManager[Queue]:
        """For the current stream, and a payload that is in both memories."""

    def run(self, tensor: torch.Tensor, steps: Steps) -> torch.Tensor:
        """Runs steps with torch's arithmetic on [..., C, H, W], or declines before changing anything."""
