"""Every patch. `patch`, `unpatch` and docs/patches.md all come from this table."""

from __future__ import annotations

from collections.abc import Iterator

import torch
import torchvision.transforms.v2
from PIL import Image
from torchvision import tv_tensors

from ..records import steps
from . import (
    arguments,
    arrays,
    augmentation,
    backend,
    dataloader,
    datasets,
    images,
    io,
    operators,
    tensors,
    video,
    warp_arguments,
)
from .arguments import Translator, adjustment, constant, of_size
from .mechanics import Patch, apply_all

_FOLDER = "torchvision.datasets.folder"
_V1 = "torchvision.transforms.functional"
_V1_PIL = "torchvision.transforms._functional_pil"
_V1_TENSOR = "torchvision.transforms._functional_tensor"
_V2 = "torchvision.transforms.v2.functional"
_DATA = "torch.utils.data"

_BRIGHTNESS = adjustment(steps.Brightness, "brightness_factor")
_CONTRAST = adjustment(steps.Contrast, "contrast_factor")
_SATURATION = adjustment(steps.Saturation, "saturation_factor")
_HUE = adjustment(steps.Hue, "hue_factor", -0.5, 0.5)
_SHARPNESS = adjustment(steps.Sharpness, "sharpness_factor")

# Functional, translator, and whether stock's result keeps the image's `info`.
_RECORDED_ON_IMAGES: tuple[tuple[str, Translator, bool], ...] = (
    ("adjust_brightness", _BRIGHTNESS, False),
    ("adjust_contrast", _CONTRAST, False),
    ("adjust_saturation", _SATURATION, True),
    ("adjust_hue", _HUE, False),
    ("adjust_sharpness", _SHARPNESS, True),
    ("posterize", arguments.posterize, True),
    ("solarize", arguments.solarize, True),
    ("invert", constant(steps.Invert()), True),
    ("autocontrast", constant(steps.Autocontrast()), True),
    ("equalize", constant(steps.Equalize()), True),
    ("pad", arguments.pad, False),
)

# On tensors these take the same arguments in v1 and v2, and on PIL images.
_ALIKE: dict[str, Translator] = {
    **{name: translator for name, translator, _ in _RECORDED_ON_IMAGES if name != "pad"},
    "gaussian_blur": arguments.gaussian_blur,
    "rgb_to_grayscale": arguments.grayscale,
}

# Operation, v1's kernel and translator, v2's functional and translator.
_ON_TENSORS: tuple[tuple[str, str | None, Translator | None, str, Translator], ...] = (
    ("crop", "crop", of_size(arguments.crop), "crop", of_size(arguments.crop)),
    ("crop", None, None, "center_crop", of_size(arguments.center_crop)),
    ("resize", "resize", of_size(arguments.resize_v1), "resize", of_size(arguments.resize_v2)),
    ("resize", None, None, "resized_crop", of_size(arguments.resized_crop_v2)),
    ("hflip", "hflip", constant(steps.HorizontalFlip()), "horizontal_flip", constant(steps.HorizontalFlip())),
    ("vflip", "vflip", constant(steps.VerticalFlip()), "vertical_flip", constant(steps.VerticalFlip())),
    ("to_dtype", "convert_image_dtype", arguments.convert_image_dtype, "to_dtype", arguments.to_dtype),
    ("normalize", "normalize", arguments.normalize, "normalize", arguments.normalize),
    ("erase", "erase", arguments.erase, "erase", arguments.erase),
    ("pad", "pad", arguments.pad_v1, "pad", arguments.pad_v2),
    ("warp", "affine", warp_arguments.affine_v1, "affine", warp_arguments.affine_v2),
    ("warp", "rotate", warp_arguments.rotate_v1, "rotate", warp_arguments.rotate_v2),
    ("warp", "perspective", warp_arguments.perspective_v1, "perspective", warp_arguments.perspective_v2),
    *((name, name, of_size(translator), name, of_size(translator)) for name, translator in _ALIKE.items()),
)


def _adding(value: object) -> images.Maker:
    return lambda _: value


def _backend_and_datasets() -> Iterator[Patch]:
    yield Patch("torchvision.set_image_backend", backend.setter, "Accepts the added backends")
    yield Patch(
        "torchvision.get_image_backend", backend.getter, "Inside a dataset, gives the dataset's backend"
    )
    yield Patch(f"{_FOLDER}.default_loader", datasets.DefaultLoader, "Gives a uint8 tensor `[1, 3, H, W]`")
    yield Patch(f"{_FOLDER}.pil_loader", datasets.pil_loader, "Gives a deferred image")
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
        "Turns one dataset on, and chooses its device",
        is_addition=True,
    )


def _dataloader() -> Iterator[Patch]:
    purpose = "Lets a record run on until the batch is made"
    yield Patch(f"{_DATA}.dataloader._BaseDataLoaderIter.__init__", dataloader.installing_collator, purpose)
    yield Patch(f"{_DATA}.dataloader._BaseDataLoaderIter.__next__", dataloader.delivering, purpose)
    yield Patch(
        f"{_DATA}.dataloader._BaseDataLoaderIter._reset",
        dataloader.forgetting_ahead,
        "Persistent workers start an epoch without the batch that was built ahead",
    )
    yield dataloader.SYNCHRONIZE
    for fetcher in "_MapDatasetFetcher", "_IterableDatasetFetcher":
        yield Patch(f"{_DATA}._utils.fetch.{fetcher}.fetch", dataloader.deferring, purpose)


def _on_images() -> Iterator[Patch]:
    purpose = "Records a step on an RGB PIL image"
    yield Patch(f"{_V1_PIL}.crop", images.crop, purpose)
    # v2 calls these of v1's too.
    for name in "resize", "hflip", "vflip", "affine", "rotate", "perspective":
        operation = "warp" if name in ("affine", "rotate", "perspective") else name
        yield Patch(f"{_V1_PIL}.{name}", images.deferring(operation), purpose)
    yield Patch(
        f"{_V1_PIL}.to_grayscale", images.recording("rgb_to_grayscale", arguments.grayscale, False), purpose
    )
    yield Patch(f"{_V2}.resize", images.deferring("resize"), purpose, Image.Image)
    yield Patch(f"{_V2}.resized_crop", images.resized_crop, purpose, Image.Image)
    for name, translator, keeps_info in _RECORDED_ON_IMAGES:
        make = images.recording(name, translator, keeps_info)
        yield Patch(f"{_V1_PIL}.{name}", make, purpose)
        if name != "adjust_brightness":  # v2 calls v1's
            yield Patch(f"{_V2}.{name}", make, purpose, Image.Image)
    blur = images.recording("gaussian_blur", arguments.gaussian_blur, False)
    yield Patch(f"{_V1}.gaussian_blur", blur, purpose)
    yield Patch(f"{_V2}.gaussian_blur", blur, purpose, Image.Image)

    purpose = "Runs the record into a tensor, or in a DataLoader carries it on"
    yield Patch(f"{_V1}.to_tensor", images.to_tensor, purpose)
    yield Patch(f"{_V1}.pil_to_tensor", images.pil_to_tensor, purpose)
    yield Patch(f"{_V2}.pil_to_tensor", lambda _: torchvision.transforms.functional.pil_to_tensor, purpose)
    yield Patch(f"{_V2}.to_image", images.to_image, purpose)
    for path in "torch.to_dlpack", "torch.utils.dlpack.to_dlpack":
        yield Patch(path, images.to_dlpack, "Computes a deferred tensor first")
    yield Patch("torchvision.tv_tensors.wrap", images.wrap, "Wraps like an `Image` when given a deferred one")


def _for_v2_tensors(name: str, make: images.Maker, purpose: str) -> Iterator[Patch]:
    yield Patch(f"{_V2}.{name}", make, purpose, torch.Tensor)
    yield Patch(f"{_V2}.{name}", make, purpose, tv_tensors.Image)
    if name != "rgb_to_grayscale":  # it has no kernel for videos
        yield Patch(f"{_V2}.{name}", make, purpose, tv_tensors.Video)


def _on_tensors() -> Iterator[Patch]:
    purpose = "Records a step on a deferred tensor, or offers it to the engine of the tensor's device"
    for operation, v1_name, v1_translator, v2_name, v2_translator in _ON_TENSORS:
        if v1_translator:
            yield Patch(
                f"{_V1_TENSOR}.{v1_name}", tensors.dispatching(operation, v1_translator, "v1"), purpose
            )
        yield from _for_v2_tensors(v2_name, tensors.dispatching(operation, v2_translator, "v2"), purpose)
    purpose = "Offers each crop to the engine of the tensor's device"
    yield from _for_v2_tensors("five_crop", tensors.five_crop, purpose)
    yield from _for_v2_tensors("ten_crop", tensors.ten_crop, purpose)


PATCHES = [
    *_backend_and_datasets(),
    *_dataloader(),
    *_on_images(),
    *_on_tensors(),
    *augmentation.PATCHES,
    *io.PATCHES,
    *arrays.PATCHES,
    *operators.PATCHES,
    *video.PATCHES,
]


def patch() -> None:
    """Applies the patches, as importing the package does. Applying them twice changes nothing."""
    apply_all(PATCHES)


def unpatch() -> None:
    """Restores every original, and the 'PIL' backend."""
    for each in reversed(PATCHES):
        each.undo()
    backend.reset()
