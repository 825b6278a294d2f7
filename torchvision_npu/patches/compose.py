"""v1's `Compose` as one call. Stock's classes pass a bare record along, with no image or tensor between them.

Each class's own code still runs and makes its own draws. Only its `F` and its `torch` are ours. A class that
is hooked, edited or unknown, and a call with unusual arguments, gets a real image and runs as it does alone.
"""

from __future__ import annotations

import math
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, Callable, NamedTuple

import torch
from PIL import Image
from torch.nn import Module
from torchvision.transforms import InterpolationMode, transforms
from torchvision.transforms import functional as F

from .. import originals, settings
from ..deferred import fetch
from ..deferred.image import SLOT, begin_use, deferred_pixels, derived, is_large
from ..deferred.pixels import DeferredPixels
from ..deferred.sample import from_image
from ..deferred.translation import FILTER_NAMES, UNUSUAL
from ..modes import is_compiling
from ..records import Declined, steps
from ..records.steps import Size, Steps
from . import arguments, draws, functionals, images  # noqa: F401  (`functionals` fills TRANSLATORS)
from .mechanics import Patch, is_from_script, require_attributes, standing_in
from .pillow_helpers import is_unwrapped

_CLASSES = """CenterCrop ColorJitter Normalize PILToTensor RandomCrop RandomHorizontalFlip RandomResizedCrop
    RandomVerticalFlip Resize ToTensor""".split()  # noqa: SIM905
_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
_GLOBAL_HOOKS = [f"_global{name}" for name in _HOOKS]
_OVERRIDES = "forward", "get_params", "_call_impl"
_NO_HOOKS: Any = ({},) * len(_HOOKS)
_TO_FLOATS = (steps.ToTensor(torch.float32),)

_own_hooks, _global_hooks = attrgetter(*_HOOKS), attrgetter(*_GLOBAL_HOOKS)


class _Bare:
    """An RGB image's record on its way through a `Compose`. After `to_tensor` it has tensor steps."""

    __slots__ = ("image", "keeps_info", "pixels", "tensor_steps")

    def __init__(self, image: Image.Image, pixels: DeferredPixels) -> None:
        self.image, self.pixels, self.keeps_info = image, pixels, True
        self.tensor_steps: Steps | None = None


def _bare(value: Any) -> _Bare | None:
    """Gives None for a large ordinary image, since the functionals copy only what they need of one."""
    if type(value) is _Bare:
        return value if value.tensor_steps is None else None
    if type(value) is not Image.Image or value.mode != "RGB" or value.palette or "transparency" in value.info:
        return None
    pixels = value.__dict__.get(SLOT)
    if type(pixels) is not DeferredPixels or pixels.computed is not None:
        if is_large(value.size):
            return None
        pixels, batch = deferred_pixels(value), fetch.current()
        batch.records_small_images = not batch.is_idle
    return _Bare(value, pixels)


def _real(value: Any) -> Any:
    if type(value) is not _Bare:
        return value
    if value.tensor_steps is not None:
        return from_image(value.pixels, value.tensor_steps)
    image = derived(value.image, value.pixels)
    image.info = image.info if value.keeps_info else {}
    return image


def _recording(name: str, translate: Callable[..., Steps], keeps_info: bool = True) -> Callable[..., Any]:
    def functional(value: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            if bare := _bare(value):
                if not (new := translate(bare.pixels.size[::-1], *args, **kwargs)):
                    return value
                bare.pixels = bare.pixels.then(new)
                bare.keeps_info &= keeps_info
                return bare
        except Declined:
            pass
        except TypeError as error:  # the arguments do not fit, and stock code will raise its own error
            if is_from_script(error):
                raise
        return getattr(F, name)(_real(value), *args, **kwargs)

    return functional


def _converting(name: str, tensor_steps: Steps) -> Callable[[Any], Any]:
    def functional(value: Any) -> Any:
        try:
            bare = _bare(value)
        except Declined:
            bare = None
        if bare is None:
            return getattr(F, name)(_real(value))
        bare.tensor_steps = tensor_steps
        return bare

    return functional


def _normalize(value: Any, mean: Any, std: Any, inplace: Any = False) -> Any:
    if type(value) is _Bare and value.tensor_steps:
        try:
            value.tensor_steps += arguments.normalize_channels("v1", 3, mean, std, False)
            return value
        except Declined:
            pass
    return F.normalize(_real(value), mean, std, inplace)


def _get_dimensions(value: Any) -> Any:
    if type(value) is _Bare:
        return 3, *value.pixels.size[::-1]
    if type(value) is Image.Image and value.mode == "RGB":
        return 3, *value.size[::-1]
    return F.get_dimensions(value)


def _crop(size: Size, top: Any, left: Any, height: Any, width: Any) -> Steps:
    most = Image.MAX_IMAGE_PIXELS  # Pillow warns of a larger crop
    if (
        int is type(top) is type(left) is type(height) is type(width)
        and 0 <= top < top + height <= size[0]
        and 0 <= left < left + width <= size[1]
        and (most is None or height * width <= most)
    ):
        return (steps.Crop(height, width, top, left),)
    raise Declined(UNUSUAL)


def _center_crop(size: Size, output_size: Any) -> Steps:
    box: Any = arguments.center_crop(size, output_size)[0]
    return _crop(size, box.top, box.left, box.height, box.width)


def _resize(before: Size, size: Any, mode: Any, max_size: Any = None, antialias: Any = True) -> Steps:
    wanted: Any = (size,) if type(size) is int else size
    if type(wanted) in (tuple, list) and type(mode) is InterpolationMode and max_size is None:
        if len(wanted) == 1 and type(wanted[0]) is int:
            wanted = F._compute_resized_output_size(before, list(wanted), None)
        height, width = wanted if len(wanted) == 2 else (0, 0)
        number = F.pil_modes_mapping[mode]
        is_usual = number in FILTER_NAMES and antialias is not False
        if is_usual and int is type(height) is type(width) and height > 0 and width > 0:
            return (steps.Resize(height, width, FILTER_NAMES[number]),) if (height, width) != before else ()
    raise Declined(UNUSUAL)


def _resized_crop(
    before: Size, i: Any, j: Any, h: Any, w: Any, size: Any, mode: Any, antialias: Any
) -> Steps:
    return _crop(before, i, j, h, w) + _resize((h, w), size, mode, None, antialias)


_ON_PILLOW = "pad", "adjust_brightness", "adjust_contrast", "adjust_saturation", "adjust_hue"
_F = SimpleNamespace(
    **{name: _recording(name, *images.TRANSLATORS[name]) for name in _ON_PILLOW},
    crop=_recording("crop", _crop),
    center_crop=_recording("center_crop", _center_crop),
    resize=_recording("resize", _resize),
    resized_crop=_recording("resized_crop", _resized_crop),
    hflip=_recording("hflip", arguments.constant(steps.HorizontalFlip())),
    vflip=_recording("vflip", arguments.constant(steps.VerticalFlip())),
    to_tensor=_converting("to_tensor", _TO_FLOATS),
    pil_to_tensor=_converting("pil_to_tensor", ()),
    normalize=_normalize,
    get_dimensions=_get_dimensions,
)
_PILLOW_KERNELS = "crop", "resize", "hflip", "vflip", "get_dimensions", *_ON_PILLOW
# A fused call skips these functions, so it is made only while the script has replaced none of them.
_skipped_are_originals = originals.watching(
    transforms,
    {
        **{f"F.{name}": F.__name__ for name in (*vars(_F), "_compute_resized_output_size")},
        **{f"F.F_pil.{name}": "torchvision.transforms._functional_pil" for name in _PILLOW_KERNELS},
        "F.F_t.normalize": "torchvision.transforms._functional_tensor",
        **{f"F.Image.Image.{name}": Image.__name__ for name in ("crop", "resize", "transpose")},
        **{f"torch.{name}": "torch" for name in draws.REPLACED},
        "torch.nn.Module._wrapped_call_impl": Module.__module__,
        "torch.nn.Module._call_impl": Module.__module__,
    },
)


def _may_fuse() -> bool:
    return (
        _skipped_are_originals()
        and is_unwrapped()
        and transforms.math is math
        and _global_hooks(torch.nn.modules.module) == _NO_HOOKS
        and draws.torch_is_plain()
    )


def _only_calls_forward(module: Any) -> bool:
    return (
        type(module).__call__ is Module._wrapped_call_impl
        and type(module)._call_impl is Module._call_impl
        and module._compiled_call_impl is None
        and _own_hooks(module) == _NO_HOOKS
    )


def _with_get_params(forward: Any, get_params: Any) -> Callable[[Any, Any], Any]:
    """Calls `forward` on a view of the transform, which has that `get_params` and reads the rest through."""
    attributes = {name: property(attrgetter(f"transform.{name}")) for name in forward.__code__.co_names}
    view = type("View", (SimpleNamespace,), {**attributes, "get_params": staticmethod(get_params)})
    return lambda transform, value: forward(view(transform=transform), value)


class _Shortcut(NamedTuple):
    """One stock class's own code, with our `F` and our `torch`."""

    methods: dict[str, Any]  # the class's own, from which it was copied
    run: Callable[[Any, Any], Any]  # takes the script's transform and the image

    def fits(self, transform: Any) -> bool:
        """Whether calling the transform would run that code, and nothing else."""
        return (
            self.methods.items() <= vars(type(transform)).items()
            and vars(transform).keys().isdisjoint(_OVERRIDES)
            and (not isinstance(transform, Module) or _only_calls_forward(transform))
        )


def _shortcut(class_name: str) -> _Shortcut | None:
    """Gives None unless we know the class's code."""
    cls = getattr(transforms, class_name, None)
    if not isinstance(cls, type):
        return None
    names = ["forward" if issubclass(cls, Module) else "__call__"]
    if hasattr(cls, "get_params"):
        names.append("get_params")
    methods = {name: vars(cls).get(name) for name in names}
    copies = []
    for name, method in methods.items():
        function: Any = getattr(method, "__func__", None) if name == "get_params" else method
        if not draws.is_known(function, f"{class_name}.{name}"):
            return None
        copies.append(draws.with_scalar_torch(function, F=_F, math=math))
    return _Shortcut(methods, _with_get_params(*copies) if "get_params" in methods else copies[0])


def _fused(original: Any) -> Any:
    if not draws.is_known(original, "Compose.__call__"):
        return original
    require_attributes(Module(), *_HOOKS)
    shortcuts = {getattr(transforms, name): shortcut for name in _CLASSES if (shortcut := _shortcut(name))}

    def __call__(self: Any, img: Any) -> Any:
        if is_compiling() or settings.backend() != "npu" or not _may_fuse():
            return original(self, img)
        is_checked = True  # until other code runs, since that may replace a function
        for transform in self.transforms:
            shortcut = shortcuts.get(type(transform))
            if shortcut and shortcut.fits(transform) and (is_checked or _may_fuse()):
                img, is_checked = shortcut.run(transform, img), True
            else:
                img, is_checked = transform(_real(img)), False
        return _real(img)

    return standing_in(original, __call__)


def describe() -> str:
    """Tells `doctor` whether a `Compose` is one call."""
    begin_use()
    cause = "because this package does not know the installed torchvision's code. Results are unaffected"
    unknown = [name for name in _CLASSES if not _shortcut(name)]
    if not hasattr(transforms.Compose.__call__, "__wrapped__"):
        return f"off, {cause}"
    if not _may_fuse():
        return "off, because functions that it would skip are replaced or unknown. Results are unaffected"
    return f"off for {', '.join(unknown)}, {cause}" if unknown else "on"


PATCH = Patch(
    "torchvision.transforms.Compose.__call__",
    _fused,
    "Records stock's transforms on an RGB image in one call, with the same draws",
    needs=(
        *draws.NEEDS,
        *originals.NEEDS,
        *arguments.RESIZE_NEEDS,
        *(f"torch.nn.modules.module.{name}" for name in _GLOBAL_HOOKS),
        "torch.nn.Module._call_impl",
        "torch.nn.Module._compiled_call_impl",
        "torch.nn.Module._wrapped_call_impl",
    ),
)
