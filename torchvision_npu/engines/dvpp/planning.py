"""Turns steps into launches, or declines. It needs neither CANN nor a device, so workers do it."""

from __future__ import annotations

from collections.abc import Container

import torch

from ...records.steps import Size, Steps
from .. import Declined, Launch
from . import limits, table
from .limits import Call


def _fuses(crop: Launch, resize: Launch) -> bool:
    """CropAndResize is known to keep the bound only where it enlarges."""
    is_pair = crop.operator == "Crop" and resize.operator == "Resize"
    return is_pair and resize.shape[1] >= crop.shape[1] and resize.shape[2] >= crop.shape[2]


def _fused(crop: Launch, resize: Launch) -> Launch:
    arguments = (*crop.arguments, resize.shape[1:], *resize.arguments)
    return Launch(crop.operations + resize.operations, "CropAndResize", arguments, resize.shape, resize.dtype)


def require_operator(operators: Container[str], name: str) -> None:
    if name not in operators:
        raise Declined("this chip or this release of CANN lacks the operator")


def plan(
    operators: Container[str], steps: Steps, channels: int, size: Size, dtype: torch.dtype, images: int = 1
) -> list[Launch]:
    """The launches for each image, out of the `operators` that CANN has."""
    launches: list[Launch] = []
    for index, step in enumerate(steps):
        row = table.ROWS.get(type(step))
        if row is None:
            raise Declined("DVPP has no operator for this step")
        # Only a whole call can be left to torch, so its last step decides whether the batch is too large.
        call = Call(step, images if index == len(steps) - 1 else 1, channels, size, dtype)
        limits.require(limits.EVERY_CALL + row.limits, call)
        invocation = row.kernel(step, call)
        size, channels, dtype = call.size_after, step.channels_after(channels), step.dtype_after(dtype)
        launch = Launch((step.operation,), invocation[0], invocation[1:], (channels, *size), dtype)
        launches.append(
            _fused(launches.pop(), launch) if launches and _fuses(launches[-1], launch) else launch
        )
    for launch in launches:
        require_operator(operators, launch.operator)
    return launches
