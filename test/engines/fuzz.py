"""Feeds the C core damaged files and wild arguments: python fuzz.py CORE.so ROUNDS [SEED]

Meant for a core built with sanitizers. Whatever the core decodes must equal Pillow's pixels, and
whatever it calls whole must open in Pillow. It imports no torch, so that it starts quickly.
"""

import contextlib
import ctypes
import importlib.util
import io
import random
import struct
import sys
import tempfile
import zlib

from PIL import Image

spec = importlib.util.spec_from_file_location("_core", sys.argv[1])
core = importlib.util.module_from_spec(spec)
rng = random.Random(int(sys.argv[3]) if len(sys.argv) > 3 else 0)
LARGEST_AREA = 1 << 16


def noise(mode, width, height):
    coarse = max(1, width // rng.choice((1, 6))), max(1, height // rng.choice((1, 6)))
    return Image.frombytes(mode, coarse, rng.randbytes(coarse[0] * coarse[1] * len(mode))).resize(
        (width, height)
    )


def damaged_jpeg():
    file = io.BytesIO()
    options = {
        "quality": rng.choice((10, 75, 100)),
        "subsampling": rng.randrange(3),
        "optimize": rng.random() < 0.5,
        "progressive": rng.random() < 0.5,
    }
    image = noise(rng.choice(("RGB", "RGB", "L")), rng.randint(1, 70), rng.randint(1, 70))
    image.save(file, "JPEG", restart_marker_blocks=rng.choice((0, 0, 1, 5)), **options)
    return damaged(file.getvalue())


def damaged(data):
    data = bytearray(data)
    for _ in range(rng.choice((0, 0, 1, 1, 2, 8))):
        at = rng.randrange(2, max(3, min(len(data), rng.choice((700, len(data))))))
        data[at : at + rng.choice((0, 1, 1, 1, 9))] = rng.choice(
            (rng.randbytes(1), b"\xff", b"\0", b"\xff\xd3", b"")
        )
    return bytes(data)


def ran(*program):
    """The last picture, or None if a read or a write failed."""
    outcome = core.run(((*program, ("picture",)),), 2)[0][0]
    return outcome[-1] if outcome and isinstance(outcome, list) else None


def buffer_of(size):
    """ctypes keeps a small buffer inside its object, where an overrun would go unseen."""
    buffer = (ctypes.c_char * max(size, 17))()
    alive.append(buffer)
    return ctypes.addressof(buffer), size


alive = []


def array_of(item_size, channels, height, width, order=None):
    """In memory that ends with its values. Its axes lie in any order, run either way, and may have gaps."""
    shape, strides, size = (channels, height, width), [0, 0, 0], item_size
    for axis in order or rng.choice(((2, 1, 0), (0, 2, 1), rng.sample(range(3), 3))):
        is_plain = order or rng.random() < 0.7
        step = size * (1 if is_plain else rng.choice((-1, 2)))
        strides[axis], size = step, size + abs(step) * (shape[axis] - 1)
    start = sum(-stride * (side - 1) for stride, side in zip(strides, shape) if stride < 0)
    return buffer_of(size)[0] + start, item_size, *shape, *strides


def fuzz_decoder():
    data, size, expected = damaged_jpeg(), (40, 40), None
    with contextlib.suppress(Exception):
        image = Image.open(io.BytesIO(data))
        size = image.size
        if size[0] * size[1] > LARGEST_AREA:
            return 0
        expected = image.convert("RGB")
    width, height = rng.randint(1, size[0]), rng.randint(1, size[1])
    left, top = rng.randint(0, size[0] - width), rng.randint(0, size[1] - height)
    core.check_scan(data)
    small = left // 2, top // 2, rng.randint(-1, 9), rng.randint(-1, 9)
    channels, depth = rng.choice(((1, 1), (4, 4), (3, 4)))
    whole = "decode", data, depth, 1, True, 0, 0, *size
    shrunk = ("decode", data, depth, rng.choice((2, 3, 4, 8)), False, *small), ("picture",)
    with contextlib.suppress(ValueError):
        core.run(((whole, ("store", *array_of(1, channels, *size[::-1], (0, 2, 1)), -1)), shrunk, shrunk), 2)
    depth = 1 if expected and image.mode == "L" and rng.random() < 0.5 else 4
    picture = ran(("decode", data, depth, 1, False, left, top, width, height), ("channels", 3))
    if not (picture and core.check_jpeg(data)):
        return 0
    if expected is None:  # Pillow's header parser is fussier than libjpeg about application segments
        return 0
    actual = Image.frombytes("RGB", picture.size, picture.rgb_bytes())
    assert actual.tobytes() == expected.crop((left, top, left + width, top + height)).tobytes(), data.hex()
    return 1


def damaged_png():
    """Mostly beneath the chunks' checksums, which would stop it at the door."""

    def chunk(named):
        return struct.pack(">I", len(named) - 4) + named + struct.pack(">I", zlib.crc32(named))

    def perhaps_damaged(data):
        return damaged(data) if rng.random() < 0.25 else data

    width, height = rng.randint(1, 70), rng.randint(1, 30)
    color_type, channels = rng.choice(((0, 1), (2, 3), (3, 1), (4, 2), (6, 4)))
    rows = b"".join(
        bytes([rng.randrange(5)]) + noise("L", width * channels, 1).tobytes() for _ in range(height)
    )
    stream = perhaps_damaged(zlib.compress(perhaps_damaged(rows), rng.choice((0, 1, 6))))
    step, header = rng.choice((7, 300, 1 << 20)), struct.pack(">IIBB3x", width, height, 8, color_type)
    parts = [b"IDAT" + stream[at : at + step] for at in range(0, len(stream), step)]
    return perhaps_damaged(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, (b"IHDR" + header, *parts, b"IEND"))))


def damaged_webp():
    file, image = io.BytesIO(), noise("RGB", rng.randint(1, 50), rng.randint(1, 50))
    if coin():
        image.putalpha(noise("L", *image.size))
    image.save(file, "WEBP", lossless=coin(), quality=rng.choice((5, 80)), method=rng.choice((0, 2)))
    return damaged(file.getvalue())


def in_place(data):
    """A PNG's pixels, from the memory that held the file."""
    size = core.png_room(data, len(data)) if len(data) > 32 else 0
    if 0 < size < 1 << 24:
        room = buffer_of(size)
        ctypes.memmove(room[0] + size - len(data), data, len(data))
        if core.decode_png_in_place(room, len(data)):
            return ctypes.string_at(*room)
    return None


def fuzz_other_decoder():
    is_png = bool(core.LIBDEFLATE) and (coin() or not core.LIBWEBP)
    data, size, image = damaged_png() if is_png else damaged_webp(), (40, 40), None
    with contextlib.suppress(Exception):
        image = Image.open(io.BytesIO(data))
        size = image.size
    if not 0 < size[0] * size[1] <= LARGEST_AREA:
        return 0
    core.find_png_stream(data)
    ran(("decode", data, rng.choice((1, 4)), 1, False, *(rng.randint(-1, 30) for _ in range(4))))
    whole, moved = core.decode_png(data) if is_png else core.decode_webp(data, *size), in_place(data)
    if not (whole and image):
        return 0
    assert not is_png or moved.startswith(whole.tobytes())
    with contextlib.suppress(OSError, SyntaxError, ValueError) if is_png else contextlib.nullcontext():
        image.load()  # the chunks after the pixels remain Pillow's to read
    pixels = whole.rgb_bytes() if image.mode == "RGB" else whole.tobytes()
    assert pixels == (image.convert("RGBA") if image.mode == "LA" else image).tobytes(), data.hex()
    (left, right), (top, bottom) = (sorted(rng.sample(range(side + 1), 2)) for side in size)
    region, depth = (left, top, right - left, bottom - top), 1 if whole.channels == 1 else 4
    part = ran(("decode", data, depth, 1, False, *region))
    assert part.tobytes() == ran(("pixels", whole), ("crop", *region)).tobytes(), data.hex()
    return 1


def integer():
    return rng.choice((rng.randint(-1, 40),) * 9 + (2**31 - 1, -(2**31), 2**20 + 1))


def real():
    return rng.choice((rng.uniform(-3, 3),) * 9 + (0.0, 1e30, -1e300, 32767.9, float("inf"), float("nan")))


def coin():
    return rng.random() < 0.5


def resize(picture):
    axes = []
    for size in picture.size:
        origin, out = rng.choice((0, 0, 0.75, real())), integer()
        first, extent = rng.choice((0, integer())), rng.choice((size - origin, size, real()))
        axes += rng.choice((0, 0, 0, integer())), size, origin, extent, out, first, min(out - first, 50)
    return [("resize", *axes, rng.randint(-1, 6), coin(), coin(), coin())]


def any_store(channels, height, width):
    """Now and then it does not fit."""
    channels, width = rng.choice((channels,) * 5 + (1, 2, 4, 5)), width + (rng.random() < 0.05)
    item_size = rng.choice((1, 2, 3, 4, 8))
    name, item_size, *arguments = rng.choice(
        (
            ("store", rng.choice((1, 1, 1, 4)), rng.choice((-1, integer()))),
            ("look_up", item_size, bytes(256 * channels * item_size - (rng.random() < 0.05))),
            ("scale_bytes", 4, real(), coin()),
            ("normalize", 4, bytes(8 * rng.choice((channels, channels, 2)))),
            ("store_grays", 4, coin()),
        )
    )
    return name, *array_of(item_size, channels, height, width), *arguments


def store(picture):
    return [
        rng.choice((("hflip",), ("equalize",), ("vflip",))),
        any_store(picture.channels, *picture.size[::-1]),
    ]


def from_tensor(picture):
    channels, height, width = rng.choice((1, 3, 3, 2, 6)), rng.randint(1, 50), rng.randint(1, 80)
    program = [("repeat", rng.randint(-1, 3), 0, 0)] * rng.choice((0, 0, 1, 2))
    program.append(("array", *array_of(rng.choice((1, 1, 1, 4)), channels, height, width)))
    if coin():
        height, width = rng.randint(1, 50), rng.randint(1, 80)
        arithmetic = coin(), coin(), rng.choice((0, 4, 8, integer()))
        program.append(
            ("resize_tensor", width, height, rng.choice((0, 1, 2, 2, 3, 3, integer())), *arithmetic)
        )
    return program + [any_store(channels, height, width)] * (rng.random() < 0.8)


def scatter(picture):
    """Each buffer ends with its last value."""
    lengths = [rng.choice((1, 2, 3, 5, 14, 16, 50)) for _ in range(rng.randint(0, 3))]
    item_size, axes, steps = rng.choice((1, 2, 4, 8, 3)), [], [1, rng.choice((0, 1, 3)), 0]
    for length in lengths:
        axes.insert(0, (length, *steps[:2], int(length <= 3 and coin())))
        steps[:2] = steps[0] * length, rng.choice((0, 1, steps[1] * length))
    items, levels, rows = (1 + sum((axis[0] - 1) * axis[part] for axis in axes) for part in (1, 2, 3))
    table = buffer_of(256 * rows * item_size)[0] * coin()
    packed = b"".join(struct.pack("4q", *axis) for axis in axes) + bytes(rng.random() < 0.05)
    return [
        ("scatter", buffer_of(levels)[0], table, buffer_of(items * item_size)[0], item_size, packed),
        ("to_levels", buffer_of(4 * items)[0], buffer_of(items)[0], rng.choice((items, items, -1))),
    ]


def through_an_entry(picture):
    """The cache's hash, its writer and its reader, on a file that may be cut."""
    key, pixel_size = rng.randbytes(rng.choice((4096, 4096, 4096, 5))), rng.choice((1, 3, 4, 2))
    core.digest_blocks(picture.tobytes()[:LARGEST_AREA], key)
    entry = ENTRY_FILE.name.encode(), bytes(64), key, 1, *picture.size, pixel_size
    ran(("pixels", picture), ("write_entry", *entry, 10**9))
    ENTRY_FILE.truncate(max(0, ENTRY_FILE.seek(0, 2) - coin()))
    left, top = (rng.randrange(side) for side in picture.size)
    size = rng.choice(((picture.size[0] - left, picture.size[1] - top), (integer(), integer())))
    return [("read_entry", *entry, left, top, *size)]


def gaussian_blur(picture):
    """Weights that add up to 1, unless one is spoilt. Equal ones leave many values at a half."""
    sides = [rng.choice((1, 3, 5, 2 * side - 1, 2 * side + 1, 4)) for side in picture.size]
    count, power = sides[0] * sides[1], rng.choice((0, 1, 30))
    weights = [rng.random() ** power for _ in range(count)]
    total = sum(weights)
    kernel = (ctypes.c_float * count)(*[weight / total for weight in weights])
    if rng.random() < 0.2:
        kernel[rng.randrange(count)] = real()
    return [("gaussian_blur", bytes(kernel), *rng.choice((sides, sides, sides, (integer(), integer()))))]


ARGUMENTS = {
    "i": integer,
    "f": real,
    "m": lambda: rng.randint(-1, 4),
    "p": lambda: rng.choice((rng.randbytes(1024), b"x")),
    "t": lambda: rng.choice((rng.randbytes(768), b"x")),
}
ENTRY_FILE = tempfile.NamedTemporaryFile(buffering=0)  # noqa: SIM115
SIGNATURES = """channels:m crop:iiii vflip: hflip: transpose: box_blur:ff point:t autocontrast: equalize:
    set_spare:i adjust_brightness:f adjust_contrast:f adjust_saturation:f adjust_hue:i adjust_sharpness:f
    mix_with_gray:fffm shift_hue:f pad:iiiimiiii warp:iimmiiiiffffffff
    mark: recall: picture: reduce:iimm reduce:mmmm convert:m convert:i alpha_composite:iiii
    getchannel:m apply_palette:p""".split()  # noqa: SIM905


def any_instructions(picture):
    chosen = [each.split(":") for each in rng.choices(SIGNATURES, k=rng.choice((1, 1, 3)))]
    return [(name, *(ARGUMENTS[kind]() for kind in kinds)) for name, kinds in chosen]


def fuzz_kernels():
    width, height, done = rng.randint(1, 40), rng.randint(1, 40), 0
    depth = rng.choice((1, 4))
    picture = core.Picture(rng.randbytes(depth * width * height), width, height, depth)
    special = through_an_entry, from_tensor, from_tensor, from_tensor, resize, resize, store, gaussian_blur
    special += (scatter,)
    for make in rng.choices((*special, *[any_instructions] * 15), k=6):
        with contextlib.suppress(ValueError, OverflowError):
            picture = ran(("pixels", picture), *make(picture)) or picture
            done += sum(picture.histogram()) > 0
    alive.clear()
    return done


decoded = others = kernels = 0
for _ in range(int(sys.argv[2])):
    core.use_vectors(rng.random() < 0.7)
    decoded += fuzz_decoder()
    others += fuzz_other_decoder()
    kernels += fuzz_kernels()
print(decoded, others, kernels)
