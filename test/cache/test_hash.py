"""The core's hash and reader with and without vectors. Stored entries depend on the known values."""

import random
from hashlib import sha256, shake_256

import numpy as np
import pytest
from support import array_arguments, picture_from

from torchvision_npu.native import core

KEY = shake_256(b"key").digest(4096)


@pytest.fixture(params=[True, False], autouse=True)
def _vectors(request):
    core.use_vectors(request.param)
    yield
    core.use_vectors(True)


def data_of(size):
    return shake_256(b"data").digest(size)


@pytest.mark.parametrize(
    ("size", "known"),
    [
        (1, "64ee873ffebb4cdd"),
        (1023, "b9b6b140fcc34782"),
        (1024, "714d88c5a7a313c2"),
        (1025, "f4c1ce515a338060"),
        (70001, "6a82df181c42c629"),
    ],
)
def test_known_digests(size, known):
    assert sha256(core.digest_blocks(data_of(size), KEY)).hexdigest()[:16] == known


def written(path, pixels):
    """The arguments of an entry of these pixels."""
    height, width, pixel_size = pixels.shape
    path.touch()
    entry = bytes(path), b"h" * 64, KEY, 77, width, height, pixel_size
    picture = (
        core.Picture(pixels.tobytes(), width, height, pixel_size)
        if pixel_size != 3
        else picture_from([("array", *array_arguments(pixels.transpose(2, 0, 1)))])
    )
    assert core.run(((("pixels", picture), ("write_entry", *entry, 0)),))[0] == [[]]
    return entry


def test_known_checksums(tmp_path):
    written(tmp_path / "entry", np.frombuffer(data_of(9 * 50 * 3), np.uint8).reshape(9, 50, 3))
    assert (tmp_path / "entry").read_bytes()[64:80].hex() == "72584d173147768c61adc776daa7f693"


def test_every_byte_of_the_file_and_of_the_key_counts():
    def each_changed(data):
        return (data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :] for at in range(len(data)))

    data = data_of(2500)
    digests = {core.digest_blocks(each, KEY) for each in (data, *each_changed(data))}
    digests |= {core.digest_blocks(data, key) for key in each_changed(KEY)}
    assert len(digests) == 1 + len(data) + len(KEY)


@pytest.mark.parametrize("shape", [(1, 1, 1), (9, 5, 3), (203, 301, 3), (17, 5000, 4), (300, 700, 1)])
def test_any_region_reads_back(tmp_path, shape):
    height, width, pixel_size = shape
    draw = random.Random(1)
    pixels = np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)
    entry = written(tmp_path / "entry", pixels)
    for _ in range(20):
        left, top = draw.randrange(width), draw.randrange(height)
        size = draw.randint(1, width - left), draw.randint(1, height - top)
        picture = picture_from([("read_entry", *entry, left, top, *size)])
        actual = picture.rgb_bytes() if pixel_size == 3 else picture.tobytes()
        assert actual == pixels[top:, left:][: size[1], : size[0]].tobytes()
    for other in (entry[0], bytes(64), *entry[2:]), (*entry[:3], 78, *entry[4:]):
        assert picture_from([("read_entry", *other, 0, 0, width, height)]) is None
    for region in (-1, 0, 1, 1), (0, 0, width + 1, 1), (0, height, 1, 1), (0, 0, 0, 1):
        with pytest.raises(ValueError):
            picture_from([("read_entry", *entry, *region)])
