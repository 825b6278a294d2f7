"""The C core's kernels, called directly, against the installed Pillow."""

import io
import random

import numpy as np
import pytest
from PIL import Image, ImageFilter
from support import array_arguments, picture_from

from torchvision_npu.native import core

PILLOW_ORDERS_PASSES = int(Image.__version__.partition(".")[0]) >= 13


@pytest.fixture(autouse=True, params=["vectors", "plain"])
def instruction_set(request):
    core.use_vectors(request.param == "vectors")
    yield
    core.use_vectors(True)


@pytest.fixture
def rng():
    return random.Random(0)


def ran(picture, *instructions):
    return picture_from([("pixels", picture), *instructions])


def as_image(picture):
    return Image.frombytes("RGB" if picture.channels == 3 else "L", picture.size, picture.rgb_bytes())


def random_pair(rng, longest=70, depth=None):
    """A picture, which is a flipped view with noise in its spare bytes, and the same as an image."""
    width, height = rng.randint(1, longest), rng.randint(1, longest)
    depth = depth or rng.choice((1, 4))
    data = rng.randbytes(depth * (width + 3) * height)
    if rng.random() < 0.3:
        data = data.translate(bytes(128) + b"\xff" * 128)
    picture = ran(core.Picture(data, width + 3, height, depth), ("crop", 1, 0, width, height))
    picture = ran(picture, ("hflip",), ("vflip",))  # the second leaves a view
    mode, layout = ("L", "L") if depth == 1 else ("RGB", "RGBX")
    return picture, Image.frombytes(mode, picture.size, picture.tobytes(), "raw", layout)


def assert_same(picture, image, case=None):
    actual = as_image(picture)
    assert (actual.size, actual.tobytes()) == (image.size, image.tobytes()), case


def encode(image, **options):
    file = io.BytesIO()
    image.save(file, "JPEG", **options)
    return file.getvalue()


def test_transpose(rng):
    for _ in range(200):
        picture, image = random_pair(rng)
        assert_same(ran(picture, ("transpose",)), image.transpose(Image.Transpose.TRANSPOSE))


def test_histogram(rng):
    for _ in range(20):
        picture, image = random_pair(rng)
        assert picture.histogram() == image.histogram()


def test_box_blur(rng):
    def radius():
        usual = rng.uniform(0.1, 2), rng.uniform(0, 12), rng.randint(0, 5)
        return rng.choice((*usual, *usual, rng.uniform(120, 140), 1e-5, -1.5, 2**0.5, core.LARGEST_SIGMA))

    takes_two_radii = Image.__version__.split(".")[:2] != ["10", "0"]
    for _ in range(1500):
        picture, image = random_pair(rng, 40)
        radii = (radius(), radius()) if takes_two_radii else (radius(),) * 2
        expected = image.filter(ImageFilter.GaussianBlur(radii if takes_two_radii else radii[0]))
        assert_same(ran(picture, ("box_blur", *radii)), expected, radii)


@pytest.mark.parametrize("radius", [float("nan"), float("inf"), -2e6])
def test_box_blur_refuses_a_radius_past_its_limit(rng, radius):
    with pytest.raises(ValueError, match="does not fit"):
        ran(random_pair(rng)[0], ("box_blur", 1, radius))


def test_resample_with_a_box(rng):
    for _ in range(3000):
        picture, image = random_pair(rng, 50)
        filter, axes, edges = rng.randrange(6), [], []
        for side in image.size:
            start = rng.choice((0, rng.randrange(side), rng.uniform(0, side - 0.1)))
            stop = rng.choice((side, rng.randint(int(start) + 1, side), rng.uniform(start + 0.01, side)))
            out = rng.choice((rng.randint(1, 60), side, max(1, round(stop - start))))
            extent = np.float32(stop) - np.float32(start)
            axes.append((side, float(np.float32(start)), float(extent), out, 0, out))
            edges.append((start, stop))
        (x, y), ((left, right), (top, bottom)) = axes, edges
        vertical_first = PILLOW_ORDERS_PASSES and y[0] - y[3] > max(0, 2 * (x[0] - x[3]))
        actual = ran(picture, ("resize", 0, *x, 0, *y, filter, vertical_first, False, False))
        assert_same(actual, image.resize((x[3], y[3]), filter, (left, top, right, bottom)), (filter, axes))


def test_with_channels(rng):
    for _ in range(100):
        picture, image = random_pair(rng)
        assert_same(ran(picture, ("channels", 1)), image.convert("L"))
        assert_same(ran(picture, ("channels", 3)), image.convert("RGB"))


def test_load_reads_any_strides(rng):
    for _ in range(200):
        expected = np.atleast_3d(np.array(random_pair(rng)[1]))
        order, flipped = rng.sample(range(3), 3), rng.sample(range(3), rng.choice((0, 0, 1, 2)))
        array = np.flip(
            np.flip(expected, flipped).transpose(order).copy().transpose(np.argsort(order)), flipped
        )
        loaded = picture_from([("array", *array_arguments(array.transpose(2, 0, 1)))])
        assert loaded.rgb_bytes() == expected.tobytes()


def random_view(rng, shape, dtype):
    """Of zeros, with its axes in any order, and gaps or none. Also gives all of its memory."""
    order, steps = rng.sample(range(3), 3), [rng.choice((1, 1, 1, 2, -1)) for _ in shape]
    margin = rng.choice((0, 0, 3))
    whole = np.zeros([shape[axis] * abs(steps[axis]) + margin for axis in order], dtype)
    view = whole.transpose(np.argsort(order))[:: steps[0], :: steps[1], :: steps[2]]
    return view[: shape[0], : shape[1], : shape[2]], whole


def test_stores_reach_any_destination_and_nothing_beside_it(rng):
    for _ in range(1500):
        picture, _ = random_pair(rng, rng.choice((9, 40, 600)) if rng.random() < 0.03 else 30)
        bytes_kept = (
            rng.choice(([0, 1, 2], [0, 1, 2], [0, 3], [0, 1, 2, 3])) if picture.channels == 3 else [0]
        )
        width, height = picture.size
        expected = np.frombuffer(picture.tobytes(), np.uint8).reshape(height, width, -1).transpose(2, 0, 1)
        expected, waiting = expected[bytes_kept], []
        if rng.random() < 0.3:
            waiting = [("point", bytes(range(255, -1, -1)) * 3)]
            expected = np.stack([~it if byte < 3 else 0 * it for it, byte in zip(expected, bytes_kept)])
        name, last, dtype = "store", -1, rng.choice((None, None, np.uint8, np.uint16, np.uint32, np.uint64))
        if dtype:
            last = rng.randbytes(len(expected) * 256 * dtype().itemsize)
            tables = np.frombuffer(last, dtype).reshape(-1, 256)
            name, expected = "look_up", np.stack([table[it] for table, it in zip(tables, expected)])
        out, whole = random_view(rng, expected.shape, expected.dtype)
        assert core.run(((("pixels", picture), *waiting, (name, *array_arguments(out), last)),))[0] == [[]]
        assert np.array_equal(out, expected) and np.count_nonzero(whole) == np.count_nonzero(expected)


def test_repeat_walks_any_leading_axes(rng):
    values = np.frombuffer(rng.randbytes(4 * 3 * 3 * 5 * 7), np.uint8).reshape(4, 3, 3, 5, 7)[::2, ::-1]
    out = np.zeros(values.shape, np.float32)
    repeats = [
        ("repeat", len(values[(0,) * axis]), values.strides[axis], out.strides[axis]) for axis in (0, 1)
    ]
    scaling = "scale_bytes", *array_arguments(out[0, 0]), 255, True
    core.run(((*repeats, ("array", *array_arguments(values[0, 0])), scaling),))
    assert np.array_equal(out, values / np.float32(255))


@pytest.mark.parametrize(("mode", "pixel_size"), [("L", 1), ("RGB", 3), ("RGB", 4)])
def test_decode_into(rng, mode, pixel_size):
    for _ in range(60):
        image = random_pair(rng)[1].convert(rng.choice((mode, "L")))
        data = encode(image, subsampling=rng.randrange(3) if image.mode == "RGB" else 0)
        out = np.empty((image.height, image.width, pixel_size), np.uint8).transpose(2, 0, 1)
        read = "decode", data, 1 if mode == "L" else 4, 1, True, 0, 0, *image.size
        assert core.run(((read, ("store", *array_arguments(out), -1)),))[0] == [[]]
        expected = Image.open(io.BytesIO(data)).convert("RGBA" if pixel_size == 4 else mode)
        assert out.transpose(1, 2, 0).tobytes() == expected.tobytes()
        with pytest.raises(ValueError, match="does not fit"):
            core.run(((read, ("store", *array_arguments(out[:, 1:]), -1)),))


def test_check_scan_accepts_whole_files(rng):
    for _ in range(200):
        image = random_pair(rng)[1].convert(rng.choice(("RGB", "L")))
        options = {"quality": rng.choice((5, 75, 100)), "restart_marker_blocks": rng.choice((0, 1, 5))}
        data = encode(image, subsampling=rng.randrange(3) if image.mode == "RGB" else 0, **options)
        assert core.check_scan(data + b"trailer")


def test_check_scan_refuses_missing_and_surplus_data(rng):
    data = encode(Image.frombytes("RGB", (64, 64), rng.randbytes(3 * 64 * 64)))
    for damaged in data[:-2], data[:-4] + data[-2:], data[:-2] + b"\0" + data[-2:], data[:-1] + b"\xd0":
        assert not core.check_scan(damaged)


def test_check_scan_refuses_a_run_past_the_end_of_a_block():
    data = encode(Image.new("L", (8, 8), 128))
    header, sixteen_zeros = data[:-3], "11111111001"  # codes of the standard tables

    def file(bits):
        bits += "1" * (-len(bits) % 8)
        return header + int(bits, 2).to_bytes(len(bits) // 8, "big").replace(b"\xff", b"\xff\0") + data[-2:]

    assert core.check_scan(file("00" + 3 * sixteen_zeros + "1010"))
    assert not core.check_scan(file("00" + 4 * sixteen_zeros))
