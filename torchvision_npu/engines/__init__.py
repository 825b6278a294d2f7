"""Engines run steps. One that cannot take a call raises `Declined`, and the call goes to the next in line."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable, NamedTuple, Protocol

from ..records import Declined as Declined

if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

    import torch

    from ..records.jpeg import Jpeg
    from ..records.steps import Size, Steps


class Unusable(RuntimeError):
    """An engine cannot work in this process. The message gives the cause and the cure."""


class Compressed(NamedTuple):
    """The bytes of one JPEG file, in both memories. Each engine reads those that its decoder wants."""

    on_host: torch.Tensor
    on_device: torch.Tensor
    size: Size


class DeviceEngine(Protocol):
    """An engine with memory of its own. Creating one opens no device. It notes its work in the profile."""

    name: str
    device_type: str
    lanes: int  # how many streams a batch's files are spread over
    # Has `Stream`, `stream`, `current_stream`, `device` and `current_device`, as torch.cuda does.
    runtime: Any
    # A plain function, so that a worker can call it without the engine.
    require_decodable: Callable[[Jpeg], None]

    def is_open_to_this_process(self) -> bool:
        """False in a forked child."""

    def decode(self, jpeg: Jpeg, channels: int = 3) -> torch.Tensor:
        """Returns uint8 [1, channels, H, W] on the current device, or declines."""

    def decode_all(self, files: Sequence[Compressed]) -> Iterator[torch.Tensor]:
        """Queues decodable files on the current stream, and gives uint8 [3, H, W] for each."""

    def run(self, tensor: torch.Tensor, steps: Steps) -> torch.Tensor:
        """Runs steps with their tensor meaning on [..., C, H, W], or declines before changing anything."""
