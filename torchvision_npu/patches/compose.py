"""v1's `Compose` as one call. Stock's classes pass a bare record along, with no image or tensor between them.

Each class's own code still runs and makes its own draws. Only its `F` and its `torch` are ours. A class that
is hooked, edited or unknown, and a call with unusual arguments, gets a real image and runs as it does alone.
"""

from __future__ import annotations

from functools import lru_cache
from operator import attrgetter, itemgetter
from types import FunctionType, SimpleNamespace
from typing import Any, Callable

import torch
from PIL import Image
from torchvision.transforms import InterpolationMode, transforms
from torchvision.transforms import functional as F

from .. import settings
from ..deferred import fetch
from ..deferred.image import SLOT, deferred_pixels, derived
from ..deferred.pixels import DeferredPixels
from ..deferred.sample import from_image
from ..deferred.translation import FILTER_NAMES, UNUSUAL
from ..records import Declined, steps
from ..records.steps import Size, Steps
from . import arguments, draws, functionals, images  # noqa: F401  (`functionals` fills `images.TRANSLATORS`)
from .mechanics import Patch, is_compiling, is_from_script, require_attributes, standing_in

_METHODS = "forward", "get_params", "__call__"
_CLASSES = """CenterCrop ColorJitter Normalize PILToTensor RandomCrop RandomHorizontalFlip RandomResizedCrop
    RandomVerticalFlip Resize ToTensor""".split()  # noqa: SIM905
_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
_GLOBAL_HOOKS = [f"_global{name}" for name in _HOOKS]
_OVERRIDES = frozenset(("forward", "get_params", "_compiled_call_impl", "_call_impl"))
_NO_HOOKS: Any = ({},) * len(_HOOKS)
_HOST_LIBRARIES = "PIL", "torch", "torch_npu", "torchvision", "torchvision_npu"
_TO_FLOATS = (steps.ToTensor(torch.float32),)

_own_hooks, _global_hooks = itemgetter(*_HOOKS), attrgetter(*_GLOBAL_HOOKS)


class _Bare:
    """An RGB image's record on its way through a `Compose`. After `to_tensor` it has tensor steps."""

    __slots__ = ("image", "keeps_info", "pixels", "tensor_steps")

    def __init__(self, image: Image.Image, pixels: DeferredPixels) -> None:
        self.image, self.pixels, self.keeps_info = image, pixels, True
        self.tensor_steps: Steps | None = None


def _bare(value: Any) -> _Bare | None:
    """A large ordinary image is left to the functionals, which copy only what they need of it."""
    if type(value) is _Bare:
        return value if value.tensor_steps is None else None
    if type(value) is not Image.Image or value.mode != "RGB" or value.palette or "transparency" in value.info:
        return None
    pixels = value.__dict__.get(SLOT)
    if type(pixels) is not DeferredPixels or pixels.computed is not None:
        if images.is_large(value.size):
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
            if bare := value if type(value) is _Bare and value.tensor_steps is None else _bare(value):
                if not (new := translate(bare.pixels.size[::-1], *args, **kwargs)):
                    return value
                bare.pixels = bare.pixels.then(new)
                bare.keeps_info &= keeps_info
                return bare
        except Declined:
            pass
        except TypeError as error:  # the arguments do not fit, which stock code will say better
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
    return (
        (3, *value.size[::-1])
        if type(value) is Image.Image and value.mode == "RGB"
        else F.get_dimensions(value)
    )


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
    if wanted.__class__ in (tuple, list) and type(mode) is InterpolationMode and max_size is None:
        if wanted and not wanted[1:] and type(wanted[0]) is int:
            wanted = F._compute_resized_output_size(before, list(wanted), None)
        height, width = wanted if wanted[1:] and not wanted[2:] else (0, 0)
        number = F.pil_modes_mapping[mode]
        is_usual = number in FILTER_NAMES and antialias is not False
        if is_usual and int is type(height) is type(width) and height > 0 < width:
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
# All that a bare record goes past. A script may have replaced any of it.
_ROOTS = SimpleNamespace(T=transforms, torch=torch, Image=Image.Image)
_SKIPPED = [
    *(f"T.F.{name}" for name in vars(_F)),
    *(f"T.F.F_pil.{name}" for name in ("crop", "resize", "hflip", "vflip", "get_dimensions", *_ON_PILLOW)),
    *(f"Image.{name}" for name in ("crop", "resize", "transpose")),
    *(f"torch.{name}" for name in draws.REPLACED),
    "T.F.F_t.normalize",
    "T.F._compute_resized_output_size",
    "torch.nn.Module._call_impl",
]


def _is_unreplaced(function: Any) -> bool:
    """torch_npu's `transfer_to_npu` wraps torch's factories, and leaves their CPU results alone."""
    module = function.__globals__.get("__name__") if type(function) is FunctionType else None
    if type(function) is type(torch.exp):
        return True
    is_hosts = str(module).partition(".")[0] in _HOST_LIBRARIES
    return is_hosts and (not hasattr(function, "__wrapped__") or _is_unreplaced(function.__wrapped__))


@lru_cache(maxsize=8)
def _are_unreplaced(*functions: Any) -> bool:
    return all(map(_is_unreplaced, functions))


def _twin(cls: type) -> type | None:
    """A class with the same code, whose instance can share a transform's attributes."""
    methods: dict[str, Any] = {}
    for name in filter(vars(cls).__contains__, _METHODS):
        method = vars(cls)[name]
        if not (twin := draws.with_scalar_torch(getattr(method, "__func__", method), F=_F)):
            return None
        methods["__call__" if name == "forward" else name] = (
            staticmethod(twin) if name == "get_params" else twin
        )
    return type(cls.__name__, (), {**methods, "__getattr__": torch.nn.Module.__getattr__})


def _fused(original: Any) -> Any:
    if not draws.is_known(original):
        return original
    require_attributes(torch.nn.Module(), *_HOOKS)
    classes = [getattr(transforms, name) for name in _CLASSES]
    twins: Any = {cls: twin for cls in classes if (twin := _twin(cls))}
    own = [f"T.{cls.__name__}.{name}" for cls in twins for name in _METHODS if hasattr(cls, name)]
    watched, skipped = attrgetter("T.F", "T.torch", "T.math", *own), attrgetter(*_SKIPPED)
    expected = watched(_ROOTS)

    def may_fuse() -> bool:
        return (
            settings.backend() == "npu"
            and watched(_ROOTS) == expected
            and _are_unreplaced(*skipped(_ROOTS))
            and _global_hooks(torch.nn.modules.module) == _NO_HOOKS
            and draws.torch_is_plain()
        )

    def __call__(self: Any, img: Any) -> Any:
        if is_compiling() or not may_fuse():
            return original(self, img)
        is_fusing: bool | None = True
        for transform in self.transforms:
            twin: Any = type(transform) in twins and twins[type(transform)]
            if twin and is_fusing is None:
                is_fusing = may_fuse()  # the script's own code has run since
            state = transform.__dict__ if twin and is_fusing else None
            if (
                state is None
                or _OVERRIDES & {*state}
                or ("_forward_hooks" in state and _own_hooks(state) != _NO_HOOKS)
            ):
                img, is_fusing = transform(_real(img)), None
            else:
                stand_in = twin()
                stand_in.__dict__ = state
                img = stand_in(img)
        return _real(img)

    return standing_in(original, __call__)


PATCH = Patch(
    "torchvision.transforms.Compose.__call__",
    _fused,
    "Records stock's transforms on an RGB image in one call, with the same draws",
    needs=(
        *draws.NEEDS,
        *arguments.RESIZE_NEEDS,
        *(f"torch.nn.modules.module.{name}" for name in _GLOBAL_HOOKS),
        "torch.nn.Module._call_impl",
        "torch.nn.Module._compiled_call_impl",
    ),
)
