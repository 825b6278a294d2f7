"""Engines run steps. One that cannot take a call raises `Declined`, and the call goes to the next in line."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    import torch

    from ..steps import Steps
    from .jpeg import Jpeg


class Declined(Exception):
    """The only signal that causes a fall-back. Its message is the reason that `profile()` shows.

    A reason names no file and no size, so that a long run's profile stays a few rows.
    """


class Unusable(RuntimeError):
    """An engine cannot work in this process. The message gives the cause and the cure."""


class DeviceEngine(Protocol):
    """An engine with memory of its own. Creating one opens no device. It notes its own work in the profile."""

    name: str
    device_type: str

    def decode(self, jpeg: Jpeg) -> torch.Tensor:
        """Returns uint8 [1, 3, H, W] on the current device, or declines."""

    def run(self, tensor: torch.Tensor, steps: Steps) -> torch.Tensor:
        """Runs steps with their tensor meaning on [..., C, H, W], or declines before changing anything."""
