"""The C core's kernels, called directly, against the installed Pillow."""

import io
import random

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter

from torchvision_npu.engines.host import pillow_memory
from torchvision_npu.native import core
from torchvision_npu.sources.pixels import picture_from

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


def store(picture, *instruction):
    return core.run(((("pixels", picture), instruction),))[0]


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


def memory(array):
    return array.ctypes.data, array.nbytes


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
        assert (
            picture_from([("array", array.ctypes.data, *array.shape, *array.strides)]).rgb_bytes()
            == expected.tobytes()
        )


def test_stores(rng):
    for _ in range(100):
        picture, image = random_pair(rng, depth=4)
        expected = np.array(image.convert("RGBA"))
        for name, wanted, *tables in (
            ("store_pixels", expected),
            ("store_interleaved", expected[..., :3]),
            ("store_planes", np.moveaxis(expected, 2, 0)[:3], None),
        ):
            out = np.zeros(wanted.size + 32, np.uint8)
            store(picture, name, *memory(out[:-32]), *tables)
            assert out.tobytes() == wanted.tobytes() + bytes(32)


@pytest.mark.parametrize(("mode", "pixel_size"), [("L", 1), ("RGB", 3), ("RGB", 4)])
def test_decode_into(rng, mode, pixel_size):
    for _ in range(60):
        image = random_pair(rng)[1].convert(rng.choice((mode, "L")))
        data = encode(image, subsampling=rng.randrange(3) if image.mode == "RGB" else 0)
        out = np.empty((image.height, image.width, pixel_size), np.uint8)
        read = "decode", data, 1 if mode == "L" else 4, 1, True, 0, 0, *image.size
        name = "store_interleaved" if pixel_size == 3 else "store_pixels"
        assert core.run(((read, (name, *memory(out))),))[0] == [[]]
        expected = Image.open(io.BytesIO(data)).convert("RGBA" if pixel_size == 4 else mode)
        assert out.tobytes() == expected.tobytes()
        with pytest.raises(ValueError, match="does not fit"):
            core.run(((read, (name, out.ctypes.data, out.nbytes - 1)),))


def test_an_allocated_image_is_an_ordinary_writable_one(rng):
    picture, expected = random_pair(rng, depth=4)
    pixels, rows = pillow_memory.allocate("RGB", picture.size)
    store(picture, "store_pixels", *rows)
    image = expected._new(pixels)
    assert not image.readonly and image.convert("RGBA") == expected.convert("RGBA")
    for each in image, expected:
        ImageDraw.Draw(each).line((0, 0, 9, 9), "red")
        each.load()[0, 0] = 1, 2, 3
    assert image.im is pixels and image == expected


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
