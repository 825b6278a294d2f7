"""The core's hash and reader with and without vectors. Stored entries depend on the known values."""

import random
from hashlib import sha256, shake_256

import numpy as np
import pytest

from torchvision_npu.engines.host.native import core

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


def test_known_checksums():
    pixels = np.frombuffer(data_of(9 * 50 * 3), np.uint8)
    sums = core.sum_bands((50, 9, 3, KEY, 77), (pixels.ctypes.data, pixels.size))
    assert sums.hex() == "72584d173147768c61adc776daa7f693"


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
    bands = width, height, pixel_size, KEY, 77
    sums = core.sum_bands(bands, (pixels.ctypes.data, pixels.size))
    (tmp_path / "rows").write_bytes(b"abc" + pixels.tobytes())
    with open(tmp_path / "rows") as file:
        for _ in range(20):
            left, top = draw.randrange(width), draw.randrange(height)
            size = draw.randint(1, width - left), draw.randint(1, height - top)
            picture = core.read_bands(bands, file.fileno(), 3, sums, (left, top, *size))
            actual = picture.rgb_bytes() if pixel_size == 3 else picture.tobytes()
            assert actual == pixels[top:, left:][: size[1], : size[0]].tobytes()
        assert core.read_bands(bands, file.fileno(), 4, sums, (0, 0, width, height)) is None
        for region in (-1, 0, 1, 1), (0, 0, width + 1, 1), (0, height, 1, 1), (0, 0, 0, 1):
            with pytest.raises(ValueError):
                core.read_bands(bands, file.fileno(), 3, sums, region)
        with pytest.raises(ValueError):
            core.read_bands(bands, file.fileno(), 3, sums[1:], (0, 0, 1, 1))
