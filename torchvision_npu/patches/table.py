"""Every patch. `patch`, `unpatch` and docs/patches.md all come from this table."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Callable

from .. import settings
from ..deferred import image
from . import (
    arrays,
    augmentation,
    backend,
    compose,
    dataloader,
    datasets,
    decoding,
    files,
    functionals,
    io,
    operators,
    pillow,
    processors,
    tensor_guards,
    video,
)
from .mechanics import Patch, PatchOrGroup, apply_all, shortcut, undo_all, warn_if_untested

_FOLDER = "torchvision.datasets.folder"


def _adding(value: object) -> Callable[[Any], Any]:
    return lambda _: value


def _backend_and_datasets() -> Iterator[Patch]:
    yield Patch("torchvision.set_image_backend", backend.setter, "Accepts the added backends")
    yield Patch(
        "torchvision.get_image_backend", backend.getter, "Inside a dataset, gives the dataset's backend"
    )
    yield shortcut(
        f"{_FOLDER}.default_loader",
        datasets.DefaultLoader,
        "On the main thread and outside a dataset, gives a uint8 tensor `[1, 3, H, W]`",
    )
    yield shortcut(f"{_FOLDER}.pil_loader", datasets.pil_loader, "Gives a deferred image")
    for name in "loader", "_loader":
        attribute = datasets.LoaderAttribute(name)
        purpose = "Datasets that use `default_loader` get a deferred image"
        yield Patch(f"torchvision.datasets.VisionDataset.{name}", _adding(attribute), purpose, None, True)
    purpose = "A folder dataset keeps the backend that it was built under"
    yield Patch(f"{_FOLDER}.DatasetFolder.__init__", datasets.remembering_backend, purpose)
    yield Patch(f"{_FOLDER}.DatasetFolder.__getitem__", datasets.under_own_backend, purpose)
    yield Patch(
        f"{_FOLDER}.DatasetFolder.set_accelerate_npu",
        lambda _: datasets.set_accelerate_npu,
        "Turns one dataset on, and starts its batches ahead on a device",
        is_addition=True,
    )
    for compute, purpose in (
        (datasets.accelerate_enable, "Whether the dataset has the `'npu'` backend"),
        (datasets.device, "Where to move its batches, such as `'npu:0'` or `'cpu'`"),
    ):
        path = f"{_FOLDER}.DatasetFolder.{compute.__name__}"
        yield Patch(path, _adding(datasets.DefaultAttribute(compute)), purpose, is_addition=True)


PATCHES: list[PatchOrGroup] = [
    *_backend_and_datasets(),
    *dataloader.PATCHES,
    *functionals.PATCHES,
    *augmentation.PATCHES,
    *io.PATCHES,
    *arrays.PATCHES,
    *operators.PATCHES,
    *video.PATCHES,
]
# These reach beyond torchvision or read its source, so they wait until something is to be deferred.
ON_FIRST_USE: list[PatchOrGroup] = [
    pillow.DEFERRAL,
    files.PATCHES,
    tensor_guards.GUARDS,
    compose.PATCH,
    *decoding.PATCHES,
    *processors.PATCHES,
]


def patch() -> None:
    """Applies the patches, as importing the package does. Applying them twice changes nothing."""
    apply_all(PATCHES)
    warn_if_untested()
    image.on_first_use[:] = [lambda: apply_all(ON_FIRST_USE)]
    if settings.backend() == "npu":
        image.begin_use()


def unpatch() -> None:
    """Restores every original, and the 'PIL' backend. Deferred images get their pixels."""
    image.on_first_use.clear()
    undo_all([*PATCHES, *ON_FIRST_USE])
    backend.reset()
