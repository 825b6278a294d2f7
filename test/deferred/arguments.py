"""Random arguments for Pillow's calls, chosen by the parameter's name. A few are of an odd kind, or wrong."""

import copy
import io

import numpy as np
from PIL import Image, ImageFilter, ImageTransform

_WRONG = (None, -1, 0, 1.5, True, "x", (), (3,), (2.5, 3.5), (0, 0), (-2, 3), (1, 2, 3, 4, 5), [4, 5])


class _UsersHandler(Image.ImagePointHandler, Image.ImageTransformHandler):
    """It shows what it was handed."""

    def point(self, image):
        return type(image), image.im

    def transform(self, size, image, **options):
        return self.point(image)


class _UsersFilter(ImageFilter.GaussianBlur):
    def filter(self, pixels):
        assert type(pixels) is type(Image.core.new("L", (1, 1)))
        return super().filter(pixels)


class _Deformer:
    def getmesh(self, image):
        return [((0, 0, *image.size), (1, 2, 0, 20, 25, 22, 21, 0))]


class Arguments:
    def __init__(self, random, name, image, images, later):
        self.random, self.choice, self.name = random, random.choice, name
        self.target, self.images, self.later = image, images, later
        self.width, self.height = max(image.width, 1), max(image.height, 1)
        self.written = []
        self._method = random.choices(range(7), (8, 1, 4, 1, 1, 1, 1))[0]

    def maker(self, parameter):
        """None for a parameter that is not known here."""
        return _FOR_ONE_CALL.get(f"{self.name}:{parameter}") or _BY_NAME.get(parameter)

    def for_call(self, parameters):
        args, kwargs = [], {}
        is_positional = True
        for parameter in parameters:
            if parameter.kind is parameter.VAR_POSITIONAL:
                args += self.maker(parameter.name)(self) if is_positional else ()
            elif parameter.kind is parameter.VAR_KEYWORD:
                kwargs.update(self.maker(parameter.name)(self))
            elif parameter.default is parameter.empty or self.random.random() < self._chance(parameter.name):
                value = self._perhaps_odd(parameter.name, self.maker(parameter.name)(self))
                is_positional &= parameter.kind is not parameter.KEYWORD_ONLY and self.random.random() < 0.85
                args.append(value) if is_positional else kwargs.update({parameter.name: value})
            else:
                is_positional = False
        if self.random.random() < 0.01:
            kwargs["misspelt"] = 1
        return args, kwargs

    def _chance(self, parameter):
        if (
            parameter in ("mask", "matrix", "reducing_gap")
            or f"{self.name}:{parameter}" == "image.point:mode"
        ):
            return 0.15
        if self.name == "image.convert":
            return 0.95 if parameter == "mode" else 0.1
        return 0.95 if parameter in ("data", "box", "border", "format") and "resize" not in self.name else 0.5

    def _perhaps_odd(self, parameter, value):
        chance = self.random.random()
        # Stock Pillow never returns from `getcolors(-1)`, and 10.0 crashes on a negative radius.
        if chance < 0.03 and parameter not in ("radius", "fp", "maxcolors"):
            return copy.copy(self.choice(_WRONG))
        if chance < 0.12 and type(value) in (tuple, list) and all(type(v) in (int, float) for v in value):
            return self.choice([list, tuple, np.array, lambda v: tuple(np.array(v)), _floats])(value)
        if chance < 0.12 and type(value) in (int, float):
            return self.choice([np.float64, float, np.array, np.int64 if type(value) is int else np.float32])(
                value
            )
        return value

    def image(self):
        alike = [image for image in self.images if image.size == self.target.size]
        return self.choice(alike if self.random.random() < 0.8 else self.images)

    def mask(self):
        if self.random.random() < 0.5:
            return self.image()
        return Image.linear_gradient("L").resize((self.width, self.height))

    def size(self):
        width, height = self.random.randint(1, 60), self.random.randint(1, 60)
        return self.choice([(width, height)] * 4 + [(self.width, height), (self.width, self.height)])

    def xy(self):
        return self.random.randint(-1, self.width), self.random.randint(-1, self.height)

    def box(self):
        margin = self.choice([0, 0, 0, 0, 4])
        left, right = sorted(self.random.randint(-margin, self.width + margin) for _ in "xx")
        top, bottom = sorted(self.random.randint(-margin, self.height + margin) for _ in "yy")
        box = left, top, right, bottom
        return self.choice([box, box, box, tuple(0.97 * side for side in box), (0, 0, *self.target.size)])

    def color(self):
        levels = tuple(self.random.randrange(256) for _ in range(4))
        own = levels[: len(self.target.getbands())]
        return self.choice([own, own, own, levels, levels[0], 0, "red", "#12345678", (300, -1, 5), 0x102030])

    def alpha(self):
        return self.choice([0, 1, 0.0, 1.0, -0.4, 7, *(self.random.uniform(0, 2) for _ in range(8))])

    def numbers(self, count, low, high):
        return tuple(self.random.uniform(low, high) for _ in range(count))

    def table(self):
        count = 256 * len(self.target.getbands())
        levels = list(self.random.randbytes(count))
        wide, fractions = [2 * level - 99 for level in levels], [level * 0.7 for level in levels]
        functions = [lambda v: 255 - v, lambda v: v * 1.3, lambda v: v > 99]
        return self.choice([levels, levels, bytes(levels), wide, fractions, *functions, _UsersHandler()])

    def transform_method(self):
        if self._method < 5:
            return self.choice([int, Image.Transform])(self._method)
        return ImageTransform.AffineTransform(self._affine()) if self._method == 5 else _UsersHandler()

    def _affine(self):
        a, b, d, e = self.numbers(4, -0.4, 0.4)
        x, y = self.choice([self.numbers(2, -9, 9), (3, -2), (0, 0), (0.5, 0.5)])
        return self.choice([(1 + a, b, x, d, 1 + e, y), (1, 0, x, 0, 1, y), (1 + a, 0, x, 0, -1 - e, 20)])

    def transform_data(self):
        perspective = *self._affine(), *self.numbers(2, -0.02, 0.02)
        quad = self.numbers(8, 0, 30)
        return [self._affine(), self.box(), perspective, quad, [((0, 0, 9, 9), quad)], None, None][
            self._method
        ]

    def array(self):
        """The script changes it later."""
        array = np.frombuffer(bytearray(self.random.randbytes(40 * 33 * 3)), np.uint8).reshape(40, 33, 3)
        self.later.append(lambda: array.fill(7))
        return self.choice(
            [array, array, array[::-1], array[..., ::-1], array[1:, 2:], array[..., 0], self.target]
        )

    def file(self):
        self.written.append(io.BytesIO())
        return self.written[-1]


def _floats(values):
    return tuple(map(float, values))


def _one_of(*values):
    return lambda draw: draw.choice(values)


def _between(low, high):
    return lambda draw: draw.random.randint(low, high)


def _target(draw):
    return draw.target


def _nothing(draw):
    return {}


def _resample(draw):
    return draw.choice([0, 2, 3] if draw.random.random() < 0.6 else list(Image.Resampling))


_FLAG, _LEVEL = _one_of(False, True), _between(0, 255)
_BY_NAME = {
    **dict.fromkeys(["image", "image1", "im1", "obj"], _target),
    **dict.fromkeys(["im", "im2", "image2"], Arguments.image),
    **dict.fromkeys(["color", "fillcolor", "fill", "value", "black", "white", "mid"], Arguments.color),
    **dict.fromkeys(["xy", "dest", "source", "center", "translate"], Arguments.xy),
    **dict.fromkeys(["expand", "in_place", "preserve_tone", "alpha_only", "strip_namespaces"], _FLAG),
    **dict.fromkeys(["threshold", "ignore", "percent", "blackpoint", "midpoint", "whitepoint"], _LEVEL),
    **dict.fromkeys(["band", "channel", "frame", "rank", "kmeans", "distance", "offset"], _between(0, 2)),
    **dict.fromkeys(["colors", "maxcolors", "read_bytes"], _between(2, 256)),
    **dict.fromkeys(["resample", "method"], _resample),
    **dict.fromkeys(["name", "title"], _one_of("picture")),
    **dict.fromkeys(["args", "kwargs"], _nothing),
    "size": Arguments.size,
    "box": Arguments.box,
    "mask": Arguments.mask,
    "alpha": Arguments.alpha,
    "lut": Arguments.table,
    "fp": Arguments.file,
    "angle": lambda draw: draw.choice([0, 90, 180, -90, 450, *draw.numbers(6, -180, 180)]),
    "bits": _between(0, 8),
    "bleed": _one_of(0.0, 0.1, 0.6),
    "border": _one_of(0, 3, 5, (1, 4), (1, 0, 2, 3), -2),
    "centering": lambda draw: draw.numbers(2, -0.1, 1.1),
    "channels": _one_of(3),
    "cutoff": _one_of(0, 2, 10.5, (1, 20)),
    "data": lambda draw: draw.random.randbytes(draw.width * draw.height),
    "decoder_name": _one_of("raw"),
    "deformer": _one_of(_Deformer()),
    "dest_map": _one_of([1, 0, 2]),
    "dither": _one_of(*Image.Dither),
    "encoder_name": _one_of("raw", "hex"),
    "extrema": _one_of((10, 200)),
    "factor": _one_of(1, 2, 0.5, 1.3, (2, 3)),
    "filter": _one_of(ImageFilter.SMOOTH, ImageFilter.GaussianBlur, ImageFilter.BLUR, _UsersFilter(1)),
    "format": _one_of("JPEG", "JPEG", "PNG", "BMP", "GIF", "PPM"),
    "kernel": lambda draw: draw.choice([draw.numbers(9, 0, 2), ImageFilter.SMOOTH.filterargs[3]]),
    "matrix": lambda draw: draw.numbers(12, 0, 0.6),
    "mode": _one_of(*["RGB", "L"] * 6, "RGBA", "P", "1", "F", "I", "LA", "HSV", "YCbCr", "CMYK", None),
    "palette": _one_of(*Image.Palette),
    "params": _one_of({}, {"quality": "keep"}, {"quality": 60}),
    "radius": lambda draw: draw.choice([0, 1, 2, 70, (1, 2.5), (0, 2), *draw.numbers(5, 0.05, 3)]),
    "rawmode": _one_of("RGB"),
    "reducing_gap": _one_of(None, 1.0, 2.0),
    "scale": _one_of(1, 13, 0.5),
    "source_palette": _one_of(None),
    "table": lambda draw: draw.numbers(3 * 8, 0, 1),
    "target_mode": _one_of(None, "RGB"),
}
_FOR_ONE_CALL = {
    "image.transpose:method": _one_of(*Image.Transpose, 2),
    "image.transform:method": Arguments.transform_method,
    "image.transform:data": Arguments.transform_data,
    "image.transform:fill": _one_of(0, 1),
    "image.point:mode": _one_of(None, "L", "F", "1"),  # with "RGB", Pillow reads past its table
    "image.quantize:method": _one_of(0, 1, 2),
    "image.quantize:palette": _one_of(None),
    "image.paste:im": lambda draw: draw.choice([draw.image(), draw.image(), draw.color()]),
    "image.paste:box": lambda draw: draw.choice([draw.xy(), (0, 0), draw.box()]),
    "image.putalpha:alpha": lambda draw: draw.choice([9, draw.mask()]),
    "image.putpalette:data": lambda draw: draw.random.randbytes(768),
    "image.frombytes:data": lambda draw: draw.random.randbytes(4 * draw.width * draw.height),
    "Image.fromarray:obj": Arguments.array,
    "Image.fromarray:mode": _one_of(None, "RGB"),
    "Image.eval:args": lambda draw: [lambda level: level // 2],
    "Image.merge:bands": lambda draw: [draw.image() for _ in range(draw.choice([1, 3]))],
    "Image.fromarrow:mode": lambda draw: draw.target.mode,
    "Image.fromarrow:size": lambda draw: draw.target.size,
    "ImageFilter.Color3DLUT:size": _one_of(2),
    **{
        f"ImageFilter.{name}Filter:size": _one_of(1, 3, 5)
        for name in ("Max", "Median", "Min", "Mode", "Rank")
    },
    "ImageFilter.Kernel:size": _one_of((3, 3)),
}
