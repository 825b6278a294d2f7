"""One row for each of torchvision's functionals that becomes a step, and the patches that follow from it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torchvision.transforms.v2
from PIL import Image
from torchvision import tv_tensors

from ..engines.host import blur
from ..originals import is_original
from ..records import steps
from . import arguments, images, tensors, warp_arguments
from .arguments import RESIZE_NEEDS, Translator, adjustment, constant, of_size
from .mechanics import Patch, shortcut

_V1 = "torchvision.transforms.functional"
_V1_PIL = "torchvision.transforms._functional_pil"
_V1_TENSOR = "torchvision.transforms._functional_tensor"
_V2 = "torchvision.transforms.v2.functional"
_ON_IMAGES = "Records a step on a PIL image"


class Functional(NamedTuple):
    operation: str  # the name in profiles
    v1: tuple[str, Translator] | None  # the name of its tensor kernel, and what makes steps of its arguments
    v2: tuple[str, Translator]
    on_images: images.Maker | None = None
    image_paths: Sequence[str] = ()  # where that goes; a path in v2 means its kernel for PIL images
    needs: Sequence[str] = ()


def _alike(name: str, translator: Translator, keeps_info: bool, *image_paths: str) -> Functional:
    """Takes the same arguments in v1 and v2, on tensors and on images. Stock may drop an image's `info`."""
    on_tensors = name, of_size(translator)
    paths = image_paths or (f"{_V1_PIL}.{name}", f"{_V2}.{name}")
    return Functional(name, on_tensors, on_tensors, images.recording(name, translator, keeps_info), paths)


def _flip(name: str, v2_name: str, step: steps.Step) -> Functional:
    flip = constant(step)
    return Functional(name, (name, flip), (v2_name, flip), images.deferring(name), [f"{_V1_PIL}.{name}"])


def _warp(name: str, v1: Translator, v2: Translator) -> Functional:
    paths = [f"{_V1_PIL}.{name}"]  # v2 calls it too
    return Functional("warp", (name, v1), (name, v2), images.deferring("warp"), paths, warp_arguments.NEEDS)


_CROP = "crop", of_size(arguments.crop)

FUNCTIONALS = (
    Functional("crop", _CROP, _CROP, images.crop, [f"{_V1_PIL}.crop"]),
    Functional("crop", None, ("center_crop", of_size(arguments.center_crop))),
    Functional(
        "resize",
        ("resize", of_size(arguments.resize_v1)),
        ("resize", of_size(arguments.resize_v2)),
        images.resize,
        [f"{_V1_PIL}.resize", f"{_V2}.resize"],
        RESIZE_NEEDS,
    ),
    Functional(
        "resize",
        None,
        ("resized_crop", of_size(arguments.resized_crop_v2)),
        images.resized_crop,
        [f"{_V2}.resized_crop"],
        RESIZE_NEEDS,
    ),
    _flip("hflip", "horizontal_flip", steps.HorizontalFlip()),
    _flip("vflip", "vertical_flip", steps.VerticalFlip()),
    Functional(
        "to_dtype", ("convert_image_dtype", arguments.convert_image_dtype), ("to_dtype", arguments.to_dtype)
    ),
    Functional(
        "normalize",
        ("normalize", partial(arguments.normalize, "v1")),
        ("normalize", partial(arguments.normalize, "v2")),
    ),
    Functional("erase", ("erase", arguments.erase), ("erase", arguments.erase)),
    Functional(
        "pad",
        ("pad", arguments.pad_v1),
        ("pad", arguments.pad_v2),
        images.recording("pad", arguments.pad, False),
        [f"{_V1_PIL}.pad", f"{_V2}.pad"],
    ),
    _warp("affine", warp_arguments.affine_v1, warp_arguments.affine_v2),
    _warp("rotate", warp_arguments.rotate_v1, warp_arguments.rotate_v2),
    _warp("perspective", warp_arguments.perspective_v1, warp_arguments.perspective_v2),
    _alike(
        "adjust_brightness",
        adjustment(steps.Brightness, "brightness_factor"),
        False,
        f"{_V1_PIL}.adjust_brightness",  # v2 calls it too
    ),
    _alike("adjust_contrast", adjustment(steps.Contrast, "contrast_factor"), False),
    _alike("adjust_saturation", adjustment(steps.Saturation, "saturation_factor"), True),
    _alike("adjust_hue", adjustment(steps.Hue, "hue_factor", -0.5, 0.5), False),
    _alike("adjust_sharpness", adjustment(steps.Sharpness, "sharpness_factor"), True),
    _alike("posterize", arguments.posterize, True),
    _alike("solarize", arguments.solarize, True),
    _alike("invert", constant(steps.Invert()), True),
    _alike("autocontrast", constant(steps.Autocontrast()), True),
    _alike("equalize", constant(steps.Equalize()), True),
    Functional(
        "gaussian_blur",
        ("gaussian_blur", of_size(partial(arguments.gaussian_blur, "v1"))),
        ("gaussian_blur", of_size(partial(arguments.gaussian_blur, "v2"))),
    ),
    _alike("rgb_to_grayscale", arguments.grayscale, False, f"{_V1_PIL}.to_grayscale"),
)


def _for_v2_tensors(name: str, make: images.Maker, purpose: str, needs: Sequence[str]) -> Iterator[Patch]:
    yield Patch(f"{_V2}.{name}", make, purpose, torch.Tensor, needs=needs)
    yield Patch(f"{_V2}.{name}", make, purpose, tv_tensors.Image, needs=needs)
    if name != "rgb_to_grayscale":  # it has no kernel for videos
        yield Patch(f"{_V2}.{name}", make, purpose, tv_tensors.Video, needs=needs)


def _patches_of(functional: Functional) -> Iterator[Patch]:
    operation, v1, v2, on_images, image_paths, own_needs = functional
    for path in image_paths:
        assert on_images
        input_type = Image.Image if path.startswith(_V2) else None
        yield shortcut(path, on_images, _ON_IMAGES, input_type)
    purpose = "Records a step on a deferred tensor, or offers it to the engine of the tensor's device"
    needs = (*tensors.NEEDS, *own_needs)
    if v1:
        yield shortcut(
            f"{_V1_TENSOR}.{v1[0]}", tensors.dispatching(operation, v1[1], "v1"), purpose, needs=needs
        )
    yield from _for_v2_tensors(v2[0], tensors.dispatching(operation, v2[1], "v2"), purpose, needs)


def _same_as_v1s(original: Any) -> Any:
    """v2 has v1's function, under the same name."""
    v1s = torchvision.transforms.functional.pil_to_tensor
    return v1s if all(is_original(each, "pil_to_tensor", _V1) for each in (original, v1s)) else original


def _blur_on_images(api: steps.Api, module: str, input_type: type | None) -> Patch:
    make = images.recording("gaussian_blur", partial(arguments.gaussian_blur, api), False)
    return shortcut(
        f"{module}.gaussian_blur", make, _ON_IMAGES, input_type, needs=(*blur.NEEDS, *tensors.NEEDS)
    )


def _others() -> Iterator[Patch]:
    yield _blur_on_images("v1", _V1, None)
    yield _blur_on_images("v2", _V2, Image.Image)
    purpose, needs = "Runs the record into a tensor, or in a DataLoader carries it on", tensors.NEEDS
    yield shortcut(f"{_V1}.to_tensor", images.to_tensor, purpose, needs=needs)
    yield shortcut(f"{_V1}.pil_to_tensor", images.pil_to_tensor, purpose, needs=needs)
    yield Patch(f"{_V2}.pil_to_tensor", _same_as_v1s, purpose)
    yield shortcut(f"{_V2}.to_image", images.to_image, purpose, needs=needs)
    for name, translator in ("resize", arguments.resize_mask), ("resized_crop", arguments.resized_crop_mask):
        make, purpose = tensors.resizing_masks(translator), "Resizes a uint8 CPU mask on the host engine"
        yield Patch(f"{_V2}.{name}", make, purpose, tv_tensors.Mask, needs=(*needs, *RESIZE_NEEDS))
    purpose = "Offers each crop to the engine of the tensor's device"
    yield from _for_v2_tensors("five_crop", tensors.five_crop, purpose, needs)
    yield from _for_v2_tensors("ten_crop", tensors.ten_crop, purpose, needs)


PATCHES = [*(patch for functional in FUNCTIONALS for patch in _patches_of(functional)), *_others()]
