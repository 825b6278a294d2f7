"""Random programs on Pillow's interface. A seed gives the same program whether or not Pillow is patched."""

import copy
import ctypes
import inspect
import io
import pickle
import random
from functools import partial

import numpy as np
import torchvision
from deferred.arguments import Arguments
from deferred.observing import is_deferred, outcome, pixels, seen
from PIL import Image, ImageChops, ImageDraw, ImageEnhance, ImageFilter, ImageOps, ImageStat, JpegImagePlugin
from sources.files import OPENERS, deferred_files, other_files
from torchvision.transforms import functional as F

import torchvision_npu

OWNERS = {
    "image": JpegImagePlugin.JpegImageFile,
    "Image": Image,
    "ImageOps": ImageOps,
    "ImageEnhance": ImageEnhance,
    "ImageFilter": ImageFilter,
}
# These may record steps, so programs draw them more often.
_OFTEN = {
    "image": """convert copy crop histogram load paste point reduce resize rotate thumbnail
        transform transpose""",
    "Image": "blend",
    "ImageOps": "autocontrast equalize exif_transpose expand fit grayscale invert pad posterize solarize",
    "ImageEnhance": "Brightness Color Contrast Sharpness",
    "ImageFilter": "GaussianBlur SMOOTH",
}
_SELDOM = {
    "image": """alpha_composite apply_transparency close draft effect_spread entropy filter frombytes
        get_child_images get_flattened_data get_format_mimetype getbands getbbox getchannel getcolors getdata
        getexif getextrema getim getpalette getpixel getprojection getxmp load_djpeg load_end load_prepare
        load_read putalpha putdata putpalette putpixel quantize remap_palette save seek show split tell
        tobitmap tobytes toqimage toqpixmap verify""",
    "Image": "alpha_composite composite eval fromarray fromarrow merge",
    "ImageOps": "colorize contain cover crop deform flip mirror scale",
    "ImageFilter": """BLUR BoxBlur CONTOUR Color3DLUT DETAIL EDGE_ENHANCE EDGE_ENHANCE_MORE EMBOSS FIND_EDGES
        GaussianBlur Kernel MaxFilter MedianFilter MinFilter ModeFilter RankFilter SHARPEN SMOOTH_MORE
        UnsharpMask""",
}


def _installed(names_by_owner):
    return [
        f"{owner}.{name}"
        for owner, names in names_by_owner.items()
        for name in names.split()
        if hasattr(OWNERS[owner], name)
    ]


def _within(image):
    with image as entered:
        return entered.convert("RGB")


def _edit_info(image, draw):
    image.info.update(draw.choice([{"label": [1]}, {"transparency": (1, 2, 3)}, {"transparency": 4}]))


def _hold_access(image, draw):
    access, corner, color = image.load(), draw.xy(), draw.color()
    draw.later += [lambda: access[corner], lambda: access.__setitem__(corner, color)]


def _hold_drawing(image, draw):
    draw.later.append(partial(ImageDraw.Draw(image).line, draw.box(), "red"))


def _shared_copy(image, draw):
    """A second image on the same pixels, as libraries make to change an image's class."""
    image.load()
    return image._new(image.im)


def _with_alpha(image, draw):
    """Its edge is clear, and a resize blurs that, so it has many levels of alpha and stays deferred."""
    framed = ImageOps.expand(image.convert(draw.choice(["RGBA", "RGBA", "LA"])), 3)
    return framed.resize(draw.choice([(45, 37), (33, 48)]))


def _on_a_canvas(image, draw):
    image = _with_alpha(image, draw) if draw.choice([True, False]) else image
    size = draw.choice([image.size, image.size, (50, 50)])
    mode, color = draw.choice(["RGB", "RGBA", "RGBA", "LA", "L"]), draw.choice(["white", "#20408060", None])
    canvas, corner = Image.new(mode, size, color), draw.choice([(0, 0), (0, 0), (2, 1), (-1, 3)])
    masks = [lambda: None, lambda: image, lambda: image.split()[-1], lambda: image.getchannel(0)]
    calls = [
        lambda: Image.alpha_composite(canvas, image),
        lambda: canvas.alpha_composite(image, corner),
        *[lambda: canvas.paste(image, corner, draw.choice(masks)())] * 3,
    ]
    return draw.choice(calls)(), canvas


# What is done to images other than through a call of Pillow's that has a name.
USES = {
    "with": lambda image, draw: _within(image),
    "==": lambda image, draw: (image == draw.image(), image == image),
    "copy.copy": lambda image, draw: copy.copy(image),
    "copy.deepcopy": lambda image, draw: copy.deepcopy(image),
    "pickle": lambda image, draw: pickle.loads(pickle.dumps(image)),
    "np.array": lambda image, draw: np.array(image),
    "np.asarray": lambda image, draw: np.asarray(image),
    "im": lambda image, draw: (image.load(), image.im)[1],
    "_new": _shared_copy,
    "with_alpha": _with_alpha,
    "on_a_canvas": _on_a_canvas,
    "_repr_png_": lambda image, draw: image._repr_png_(),
    "has_transparency_data": lambda image, draw: getattr(image, "has_transparency_data", None),
    "info": _edit_info,
    "readonly": lambda image, draw: setattr(image, "readonly", 1),
    "pixel access": _hold_access,
    "ImageDraw": _hold_drawing,
    "ImageChops": lambda image, draw: ImageChops.difference(draw.image(), image),
    "ImageStat": lambda image, draw: ImageStat.Stat(image).mean,
    "F.hflip": lambda image, draw: F.hflip(image),
    "F.resize": lambda image, draw: F.resize(image, list(draw.size())),
    "F.crop": lambda image, draw: F.crop(image, 1, 2, 9, 8),
    "F.pad": lambda image, draw: F.pad(image, 2),
    "F.adjust_saturation": lambda image, draw: F.adjust_saturation(image, 1.3),
    "F.to_tensor": lambda image, draw: F.to_tensor(image),
}
_FAVOURITES = [*_installed(_OFTEN), *["with_alpha", "on_a_canvas"] * 3]
CALLS = sorted({*_installed(_OFTEN), *_installed(_SELDOM)})
ACTIONS = [*CALLS, *USES]
_LEAST_PIXELS = int(Image.__version__.startswith("10."))  # which crashes when it blurs an empty image
_MOST_PIXELS = 100 * 100
_libc = ctypes.CDLL(None)


def function_of(name, image=None):
    owner, _, attribute = name.partition(".")
    return getattr(image if owner == "image" and image is not None else OWNERS[owner], attribute)


def parameters_of(name):
    parameters = list(inspect.signature(function_of(name)).parameters.values())
    return parameters[name.startswith("image.") :]


class Program:
    """Its `trace` has all that it saw. Pixels are read only by chance and at the end, so that steps pile up.

    It does `action` to an image early on, so that a run of many programs misses nothing.
    """

    def __init__(self, seed, action, folder):
        self.random = random.Random(seed)
        self.folder = folder
        self.images, self.streams, self.later, self.trace = [], [], [], []
        self.done_to_deferred, self.gave_deferred = set(), set()
        _libc.srand(seed)  # for `effect_spread`
        self._open()
        steps = [self._any_action() for _ in range(self.random.randint(2, 9))]
        steps.insert(self.random.randrange(3), action)
        for step in steps:
            self._act(step)
        for call in self.later:
            self._note("a held call", call)
        for image in self.random.sample(self.images, len(self.images)):
            label = f"the pixels of image {self._number(image)}"
            self.trace.append((label, outcome(partial(pixels, image), lambda value: value)))
        for stream in self.streams:
            stream.close()

    def _any_action(self):
        return self.random.choice(self.random.choices([_FAVOURITES, ACTIONS], (3, 1))[0])

    def _open(self):
        kind = self.random.choice(list(deferred_files() if self.random.random() < 0.8 else other_files()))
        how = self.random.choice(list(OPENERS))
        file = OPENERS[how](self.folder / kind)
        if isinstance(file, io.IOBase):
            self.streams.append(file)
        if kind in deferred_files() and how == "str" and self.random.random() < 0.5:
            is_patched = torchvision.get_image_backend() == "npu"
            opener = torchvision_npu.open_image if is_patched else lambda path: _within(Image.open(path))
            self._note(f"open_image({kind})", lambda: opener(file))
        else:
            self._note(f"Image.open({kind}, by {how})", lambda: Image.open(file))
        if self.random.random() < 0.5:
            self._note("load", lambda: self.images[-1].load() is None)

    def _act(self, name):
        if self.random.random() < 0.1:
            self._open()
        if self.later and self.random.random() < 0.3:
            self._note("a held call", self.random.choice(self.later))
        image = self.images[-1] if self.random.random() < 0.7 else self.random.choice(self.images)
        draw = Arguments(self.random, name, image, self.images, self.later)
        label = f"{name} on image {self._number(image)}"
        if is_deferred(image):
            self.done_to_deferred.add(name)
        if name in USES:
            results = self._note(label, lambda: USES[name](image, draw))
        else:
            args, kwargs = draw.for_call(parameters_of(name))
            shown = [self._shown(value) for value in args], {k: self._shown(v) for k, v in kwargs.items()}
            results = self._note(f"{label}: {shown}", lambda: self._call(name, image, draw, args, kwargs))
        if any(map(is_deferred, results)):
            self.gave_deferred.add(name)

    def _call(self, name, image, draw, args, kwargs):
        result = function_of(name, image)(*args, **kwargs)
        if name.startswith("ImageFilter."):
            return image.filter(result)
        if name.startswith("ImageEnhance."):
            self.later.append(partial(result.enhance, draw.alpha()))
            return result.enhance(draw.alpha())
        if name == "image.load":
            return result is None  # a deferred image's pixel access has a class of its own
        return [file.getvalue() for file in draw.written] or result

    def _number(self, image):
        return next((number for number, known in enumerate(self.images) if known is image), None)

    def _shown(self, value):
        return f"image {self._number(value)}" if isinstance(value, Image.Image) else repr(value)[:60]

    def _note(self, label, call):
        results = []

        def describe(result):
            parts = result if isinstance(result, tuple) else [result]
            results.extend(part for part in parts if isinstance(part, Image.Image))
            return seen(result), [self._number(image) for image in results]

        happened = outcome(call, describe)
        for image in results:
            if self._number(image) is None and _LEAST_PIXELS <= image.width * image.height <= _MOST_PIXELS:
                label += f" -> image {len(self.images)}"
                self.images.append(image)
        self.trace.append((label, (happened, [seen(thing) for thing in (*self.images, *self.streams)])))
        return results
