"""Feeds the C core damaged files and wild arguments: python fuzz.py CORE.so ROUNDS [SEED]

Meant for a core built with sanitizers. Whatever the core decodes must equal Pillow's pixels, and
whatever it calls whole must open in Pillow. It imports no torch, so that it starts quickly.
"""

import contextlib
import ctypes
import importlib.util
import io
import random
import sys
import tempfile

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
    }
    image = noise(rng.choice(("RGB", "RGB", "L")), rng.randint(1, 70), rng.randint(1, 70))
    image.save(file, "JPEG", restart_marker_blocks=rng.choice((0, 0, 1, 5)), **options)
    data = bytearray(file.getvalue())
    for _ in range(rng.choice((0, 1, 1, 2, 8))):
        at = rng.randrange(2, min(len(data), rng.choice((700, len(data)))))
        data[at : at + rng.choice((0, 1, 1, 1, 9))] = rng.choice(
            (rng.randbytes(1), b"\xff", b"\0", b"\xff\xd3", b"")
        )
    return bytes(data)


def write_sample(data, box):
    x, y = ((side, 0, side, 9, rng.randint(0, 3), rng.randint(1, 6)) for side in box[2:])
    corner = [rng.choice((at, at, integer())) for at in box[:2]]
    item_size, flips = rng.choice((1, 2, 4, 8)), [rng.random() < 0.5 for _ in range(3)]
    size = 3 * x[5] * y[5] * item_size
    out = (ctypes.c_char * max(size, 17))()
    resampling = *corner, x, y, rng.randint(-1, 6), *flips[:2]
    tables, memory = rng.choice((None, bytes(768 * item_size))), (ctypes.addressof(out), size)
    core.write_samples(((data, rng.choice((1, 1, 2, 3)), resampling, flips[2], tables, memory),) * 2)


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
    with contextlib.suppress(core.JpegError):
        core.decode_jpeg(
            data,
            (left // 2, top // 2, rng.randint(-1, 9), rng.randint(-1, 9)),
            rng.choice((2, 4, 8)),
            rng.choice((1, 4)),
        )
    with contextlib.suppress(core.JpegError):
        core.check_scan(data)
    with contextlib.suppress(core.JpegError):
        pixel_size = rng.choice((1, 3, 4))
        out = ctypes.create_string_buffer(max(size[0] * size[1] * pixel_size, 64))
        core.decode_into(data, pixel_size, (ctypes.addressof(out), size[0] * size[1] * pixel_size))
    with contextlib.suppress(ValueError):
        write_sample(data, (left, top, width, height))
    try:
        core.check_jpeg(data)
        depth = 1 if expected and image.mode == "L" and rng.random() < 0.5 else 4
        picture = core.decode_jpeg(data, (left, top, width, height), 1, depth)
    except core.JpegError:
        return 0
    if expected is None:  # Pillow's header parser is fussier than libjpeg about application segments
        return 0
    actual = Image.frombytes("RGB", picture.size, picture.with_channels(3).rgb_bytes())
    assert actual.tobytes() == expected.crop((left, top, left + width, top + height)).tobytes(), data.hex()
    return 1


def integer():
    return rng.choice((rng.randint(-1, 40),) * 9 + (2**31 - 1, -(2**31), 2**20 + 1))


def real():
    return rng.choice((rng.uniform(-3, 3),) * 9 + (0.0, 1e30, -1e300, 32767.9, float("inf"), float("nan")))


def resample(picture):
    axes, kind = [], rng.randint(-1, 6)
    for size in picture.size:
        origin, out = rng.choice((0, 0, 0.75, real())), integer()
        first = rng.choice((0, integer()))
        axes.append(
            (size, origin, rng.choice((size - origin, size, real())), out, first, min(out - first, 50))
        )
    (left, width), (top, height) = (core.needed_span(axis, kind) for axis in axes)
    return picture.crop(left, top, width, height).resample(
        *axes, kind, rng.random() < 0.5, rng.random() < 0.5
    )


def store(picture):
    channels, area = picture.channels, picture.size[0] * picture.size[1]
    count, item_size = channels * area, rng.choice((1, 2, 3, 4, 8))
    buffers = [ctypes.create_string_buffer(max(size, 64)) for size in (count, count * item_size)]
    small, large = (
        (ctypes.addressof(buffer), size) for buffer, size in zip(buffers, (count, count * item_size))
    )
    picture.store_interleaved(small)
    pixels = ctypes.create_string_buffer(max(len(picture.tobytes()), 64))
    picture.store_pixels((ctypes.addressof(pixels), len(picture.tobytes())))
    if item_size == 4:
        core.scale_bytes(small, real(), rng.random() < 0.5, large)
    if channels == 3:
        picture.store_grays((ctypes.addressof(pixels), 4 * area), rng.random() < 0.5)
    tables = bytes(256 * channels * item_size)
    picture.store_planes(large, rng.choice((None, tables)))
    core.look_up(small, rng.choice((area, integer())), tables, large, channels)
    core.normalize(large, rng.choice((1, integer())), bytes(8 * rng.randint(0, 6)), large)
    return picture


def planes(count, channels):
    """The buffer ends with the last value, and is now and then too short."""
    width, height = rng.randint(1, 80), rng.randint(1, 50)
    stride = width * channels + rng.choice((0, 0, 5))
    spacing = stride * height + rng.choice((0, 7))
    size = (count - 1) * spacing + (height - 1) * stride + width * channels - (rng.random() < 0.05)
    buffer = (ctypes.c_char * max(size, 17))()
    return buffer, ((ctypes.addressof(buffer), size), (count, height, width, channels), (spacing, stride))


def resize_tensor(picture):
    kind = rng.randint(1, 3), rng.choice((1, 3, 3, 1, 2))
    (_source, before), (_out, after) = planes(*kind), planes(*kind)
    arithmetic = rng.random() < 0.5, rng.random() < 0.5, rng.choice((0, 4, 8, integer()))
    core.resize_tensor(before, rng.choice((0, 2, 2, 3, 3, integer())), arithmetic, after, rng.random() < 0.2)
    return picture


def load(picture):
    """From dense memory whose axes lie in any order, and run either way."""
    shape, strides, size = (*picture.size[::-1], rng.choice((1, 3))), [0, 0, 0], 1
    for axis in rng.choice(((2, 1, 0), (1, 0, 2), rng.sample(range(3), 3))):
        strides[axis], size = size * rng.choice((1, 1, 1, -1)), size * shape[axis]
    buffer = (ctypes.c_char * max(size, 17))()
    start = sum(-stride * (side - 1) for stride, side in zip(strides, shape) if stride < 0)
    return core.load(ctypes.addressof(buffer) + start, shape, strides)


def through_an_entry(picture):
    """The cache's hash and its reader, on a file that may be cut."""
    key, pixel_size = rng.randbytes(rng.choice((4096, 4096, 4096, 5))), rng.choice((1, 3, 4, 2))
    rows = rng.randbytes(min(picture.size[0] * picture.size[1] * pixel_size, LARGEST_AREA))
    core.digest_blocks(rows, key)
    bands, buffer = (*picture.size, pixel_size, key, 1), ctypes.create_string_buffer(rows, len(rows))
    sums = core.sum_bands(bands, (ctypes.addressof(buffer), len(rows)))
    left, top = (rng.randrange(side) for side in picture.size)
    region = rng.choice(
        ((left, top, picture.size[0] - left, picture.size[1] - top), (left, top, integer(), integer()))
    )
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(rows[: rng.choice((None, -1))])
        return core.read_bands(bands, file.fileno(), 0, sums, region) or picture


OPERATIONS = (
    through_an_entry,
    resize_tensor,
    load,
    lambda p: p.with_channels(rng.randint(0, 3)),
    resample,
    resample,
    store,
    lambda p: p.crop(integer(), integer(), integer(), integer()),
    lambda p: p.upside_down(),
    lambda p: p.mirror(),
    lambda p: p.transpose(),
    lambda p: p.box_blur(real(), real() * rng.choice((1, 100, p.histogram()[0]))),
    lambda p: p.map_values(
        rng.choice((p.stretch_tables(), p.equalize_tables(), core.blend_tables(7, real()), b"x"))
    ),
    lambda p: p.saturate(real() + p.mean_luma()),
    lambda p: p.mix_with_gray(real(), real(), real(), rng.random() < 0.5),
    lambda p: p.shift_hue(real() / 3),
    lambda p: p.turn_hue(integer()),
    lambda p: p.sharpen(real()),
    lambda p: p.blur(
        *(bytes((ctypes.c_float * n)(*[1 / (2 * n)] * n)) for n in (rng.randint(1, 9), rng.randint(1, 9)))
    ),
    lambda p: p.pad([integer() for _ in range(4)], rng.randint(-1, 4), (1, 2, 3)),
    lambda p: p.warp(
        integer(), integer(), [real() for _ in range(8)], rng.random() < 0.5, rng.randint(0, 3), (1, 2, 3)
    ),
)


def fuzz_kernels():
    width, height, done = rng.randint(1, 40), rng.randint(1, 40), 0
    depth = rng.choice((1, 4))
    picture = core.Picture(rng.randbytes(depth * width * height), width, height, depth)
    for operation in rng.choices(OPERATIONS, k=6):
        with contextlib.suppress(ValueError, OverflowError):
            picture = operation(picture)
            done += 1
    return done


decoded = ran = 0
for _ in range(int(sys.argv[2])):
    core.use_vectors(rng.random() < 0.7)
    decoded += fuzz_decoder()
    ran += fuzz_kernels()
print(decoded, ran)
