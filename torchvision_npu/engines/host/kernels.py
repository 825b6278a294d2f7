"""One row for each step with Pillow's arithmetic that the host engine runs. It declines any other."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, Callable, NamedTuple

from PIL import Image, ImageEnhance, ImageFilter, ImageOps
from torchvision.transforms import functional as F

from ...native import FILTERS, core
from ...records import steps
from ...records.geometry import axis_of_box
from ...records.source import Instruction
from ...records.steps import Size, Step, Steps
from . import blur

_PAD_MODES = ("constant", "edge", "reflect", "symmetric")
_LARGEST_BLOCK = 256  # as in the core, whose numbers these are too:
ALPHA_CONVERSIONS = {
    ("RGBA", "RGBa"): ("convert", 0),
    ("LA", "La"): ("convert", 0),
    ("RGBa", "RGBA"): ("convert", 1),
    ("La", "LA"): ("convert", 2),
    ("RGB", "RGBA"): ("convert", 3),
    ("LA", "RGBA"): ("convert", 4),
    ("LA", "RGB"): ("convert", 4),  # the spare byte keeps the alpha
    ("RGBA", "LA"): ("convert", 5),
    ("RGBA", "RGB"): (),  # the fourth byte merely becomes spare
}


class Limit(NamedTuple):
    reason: str
    holds: Callable[[Any, Size], object]  # from the step, and the size before it


class Kernel(NamedTuple):
    with_pillow: Callable[[Image.Image, Any], Image.Image]  # stock's way, for the self-check
    examples: Steps  # what the self-check tries, on a 48x40 picture
    instruction: Callable[[Any], Instruction] = lambda step: ()  # none if the compiler folds it as geometry
    limits: tuple[Limit, ...] = ()
    modes: Callable[[Any], tuple[str, ...]] = lambda step: ("RGB",)  # of the pictures for an example
    # What Pillow leaves in an RGB pixel's spare byte, unless the instruction does the same.
    spare: Callable[[Any], int | None] = lambda step: None


@lru_cache(maxsize=512)
def _pillow_tables(function: Callable[..., Image.Image], *arguments: float) -> Instruction:
    return "point", function(Image.frombytes("L", (256, 1), bytes(range(256))), *arguments).tobytes() * 3


def _warp(step: steps.Warp) -> Instruction:
    how, matrix = (len(step.matrix) == 8, FILTERS[step.interpolation]), (*step.matrix, 0, 0)[:8]
    return "warp", step.width, step.height, *how, *step.fill, step.fill_alpha, *matrix


def _warp_with_pillow(image: Image.Image, step: steps.Warp) -> Image.Image:
    method = Image.Transform.AFFINE if len(step.matrix) == 6 else Image.Transform.PERSPECTIVE
    return image.transform((step.width, step.height), method, step.matrix, FILTERS[step.interpolation])


def _resize_with_pillow(image: Image.Image, step: steps.Resize | steps.ResizeBox) -> Image.Image:
    return image.resize(
        (step.width, step.height), FILTERS[step.interpolation], box=getattr(step, "box", None)
    )


def _with_palette(image: Image.Image, step: steps.ApplyPalette) -> Image.Image:
    image = image.copy()
    image.putpalette(step.colors, "RGBA")
    return image.convert("RGBA")


def _gray_too(step: Step) -> tuple[str, ...]:
    """Pillow has other code for one-byte images."""
    return "RGB", "L"


def _sides(step: steps.Pad) -> list[int]:
    return [step.left, step.top, step.right, step.bottom]


def _box_is_inside(step: steps.ResizeBox, size: Size) -> bool:
    axes = axis_of_box(step.box, 0), axis_of_box(step.box, 1)
    return all(0 <= origin < origin + extent <= side for (origin, extent), side in zip(axes, size[::-1]))


def _transposing(method: Image.Transpose, step: Step) -> Kernel:
    return Kernel(lambda image, step: image.transpose(method), (step,))


def _enhancing(enhancer: Any, kind: type[Any], **others: Any) -> Kernel:
    return Kernel(
        lambda image, step: enhancer(image).enhance(step.factor),
        (kind(0.6), kind(1.3)),
        lambda step: (step.operation, step.factor),
        **others,
    )


_FITS = Limit("the result is too long", lambda step, size: max(step.size_after(size)) <= core.LONGEST_SIDE)
_SIZE_FITS = Limit(_FITS.reason, lambda step, size: step.height <= core.LONGEST_SIDE >= step.width)
_NOT_TALL = Limit(
    "Pillow's releases disagree on very tall images", lambda step, size: size[0] <= 100 * size[1]
)
_SIZES = (35, 29), (17, 45), (53, 61)
_MATRIX = (0.9, 0.21, -3.3, -0.17, 1.1, 2.7, 0.002, -0.001)

KERNELS: dict[type[Step], Kernel] = {
    steps.Crop: Kernel(
        lambda image, step: image.crop((step.left, step.top, step.left + step.width, step.top + step.height)),
        (steps.Crop(9, 8, 3, 2),),
    ),
    steps.HorizontalFlip: _transposing(Image.Transpose.FLIP_LEFT_RIGHT, steps.HorizontalFlip()),
    steps.VerticalFlip: _transposing(Image.Transpose.FLIP_TOP_BOTTOM, steps.VerticalFlip()),
    steps.Transpose: _transposing(Image.Transpose.TRANSPOSE, steps.Transpose()),
    steps.Resize: Kernel(
        _resize_with_pillow,
        tuple(steps.Resize(*size, name) for name in FILTERS for size in _SIZES),
        limits=(_SIZE_FITS, _NOT_TALL),
        modes=lambda step: ("RGB", "L", "RGBa", "La") if step.interpolation == "bicubic" else ("RGB", "L"),
        spare=lambda step: 0,
    ),
    steps.ResizeBox: Kernel(
        _resize_with_pillow,
        tuple(steps.ResizeBox(17, 45, name, (2.3, 4.1, 41.7, 38)) for name in ("nearest", "bicubic")),
        limits=(_SIZE_FITS, _NOT_TALL, Limit("the box is empty or leaves the image", _box_is_inside)),
        modes=_gray_too,
        spare=lambda step: 0,
    ),
    steps.Reduce: Kernel(
        lambda image, step: image.reduce((step.across, step.down)),
        tuple(map(steps.Reduce, (1, 1, 2, 3, 2, 3, 4, 5, 7), (2, 3, 1, 1, 2, 3, 4, 5, 9))),
        lambda step: ("reduce", step.across, step.down),
        limits=(Limit("a very large factor", lambda step, size: step.across * step.down <= _LARGEST_BLOCK),),
        modes=lambda step: ("RGB", "L", "RGBa") if step.across == step.down else ("RGB", "L"),
    ),
    steps.ConvertAlpha: Kernel(
        lambda image, step: image.convert(step.after),
        tuple(steps.ConvertAlpha(*modes) for modes in ALPHA_CONVERSIONS),
        lambda step: ALPHA_CONVERSIONS[step.before, step.after],
        modes=lambda step: (step.before,),
        spare=lambda step: 255 if (step.before, step.after) == ("RGBA", "RGB") else None,
    ),
    steps.Band: Kernel(
        lambda image, step: image.getchannel(step.byte),
        (steps.Band(0), steps.Band(3)),
        lambda step: ("getchannel", step.byte),
        modes=lambda step: ("RGBA",),
    ),
    steps.ApplyPalette: Kernel(
        _with_palette,
        (steps.ApplyPalette(bytes(value * value % 251 for value in range(1024))),),
        lambda step: ("apply_palette", step.colors),
        modes=lambda step: ("L",),
    ),
    steps.AlphaComposite: Kernel(
        lambda image, step: Image.alpha_composite(Image.new("RGBA", image.size, step.color), image),
        tuple(steps.AlphaComposite((250, 3, 99, alpha)) for alpha in (255, 77, 0)),
        lambda step: ("alpha_composite", *step.color),
        modes=lambda step: ("RGBA",),
    ),
    steps.Pad: Kernel(
        lambda image, step: F.pad(image, _sides(step), step.fill, step.mode),
        (steps.Pad(1, 2, 3, 4, "constant", (5, 6, 7)),),
        lambda step: ("pad", *_sides(step), _PAD_MODES.index(step.mode), *step.fill, step.fill_alpha),
        limits=(_FITS, Limit("the reflection is larger than the image", steps.Pad.reflection_fits)),
        spare=lambda step: None if step.mode == "constant" else 255,
    ),
    steps.Warp: Kernel(
        _warp_with_pillow,
        tuple(
            steps.Warp(30, 30, matrix, name, (0, 0, 0))
            for name in ("nearest", "bilinear", "bicubic")
            for matrix in (_MATRIX[:6], _MATRIX)
        ),
        _warp,
        modes=_gray_too,
        limits=(_FITS,),
        spare=lambda step: None if step.keeps_values else step.fill_alpha,
    ),
    steps.Brightness: _enhancing(ImageEnhance.Brightness, steps.Brightness),
    steps.Contrast: _enhancing(ImageEnhance.Contrast, steps.Contrast),
    steps.Saturation: _enhancing(ImageEnhance.Color, steps.Saturation),
    steps.Sharpness: _enhancing(ImageEnhance.Sharpness, steps.Sharpness, modes=_gray_too),
    steps.Hue: Kernel(
        lambda image, step: F.adjust_hue(image, step.factor),
        (steps.Hue(0.1),),
        lambda step: ("adjust_hue", int(step.factor * 255) % 256),
        spare=lambda step: 0,
    ),
    steps.Grayscale: Kernel(
        lambda image, step: image.convert("L").convert("RGB" if step.channels == 3 else "L"),
        (steps.Grayscale(3), steps.Grayscale(1)),
        lambda step: ("adjust_saturation", 0) if step.channels == 3 else ("channels", 1),
    ),
    steps.GrayToRgb: Kernel(
        lambda image, step: image.convert("RGB"), (steps.GrayToRgb(),), lambda _: ("channels", 3)
    ),
    steps.Posterize: Kernel(
        lambda image, step: ImageOps.posterize(image, step.bits),
        (steps.Posterize(3),),
        lambda step: _pillow_tables(ImageOps.posterize, step.bits),
    ),
    steps.Solarize: Kernel(
        lambda image, step: ImageOps.solarize(image, step.threshold),
        (steps.Solarize(99),),
        lambda step: _pillow_tables(ImageOps.solarize, step.threshold),
    ),
    steps.Invert: Kernel(
        lambda image, step: ImageOps.invert(image),
        (steps.Invert(),),
        lambda step: _pillow_tables(ImageOps.invert),
    ),
    steps.LookUp: Kernel(
        lambda image, step: image.point(list(step.tables)),
        (steps.LookUp(bytes(value * value % 251 for value in range(768))),),
        lambda step: ("point", step.tables),
    ),
    steps.Autocontrast: Kernel(
        lambda image, step: ImageOps.autocontrast(image),
        (steps.Autocontrast(),),
        lambda step: ("autocontrast",),
    ),
    steps.Equalize: Kernel(
        lambda image, step: ImageOps.equalize(image), (steps.Equalize(),), lambda step: ("equalize",)
    ),
    steps.GaussianBlur: Kernel(
        blur.with_torchvision,
        (),  # `blur.prepared` checks it, so that only scripts which blur run a convolution
        lambda step: ("gaussian_blur", step.weights, *step.kernel_size),
        limits=(
            Limit(
                "the kernel is larger than the image",
                lambda step, size: step.kernel_size[0] // 2 < size[1] and step.kernel_size[1] // 2 < size[0],
            ),
        ),
        spare=lambda step: 255,
    ),
    steps.BoxBlur: Kernel(
        lambda image, step: image.filter(ImageFilter.GaussianBlur(step.radius[0])),
        tuple(steps.BoxBlur((radius, radius)) for radius in (0.3, 1.7, 5.1)),
        lambda step: ("box_blur", *step.radius),
        modes=_gray_too,
        limits=(
            Limit(
                "a negative or enormous radius",
                lambda step, size: all(0 <= radius <= core.LARGEST_SIGMA for radius in step.radius),
            ),
        ),
    ),
}
