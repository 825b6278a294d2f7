"""The core's hash and reader against their definitions, with and without vectors."""

import random

import numpy as np
import pytest

from torchvision_npu.engines.host.native import core

KEY = random.Random(0).randbytes(4096)


@pytest.fixture(params=[True, False], autouse=True)
def _vectors(request):
    core.use_vectors(request.param)
    yield
    core.use_vectors(True)


def nh(data):
    words = np.frombuffer(data + bytes(-len(data) % 1024), "<u4").reshape(-1, 1, 2, 128)
    keyed = (words + np.frombuffer(KEY, "<u4").reshape(4, 2, 128)).astype(np.uint64)
    return (keyed[:, :, 0] * keyed[:, :, 1]).sum(axis=2, dtype=np.uint64)


@pytest.mark.parametrize("size", [0, 1, 1023, 1024, 1025, 70001])
def test_the_digest_is_nh(size):
    data = random.Random(size).randbytes(size)
    assert core.digest_blocks(data, KEY) == nh(data).tobytes()


@pytest.mark.parametrize("shape", [(1, 1, 1), (9, 5, 3), (203, 301, 3), (17, 5000, 4), (300, 700, 1)])
def test_any_region_reads_back(tmp_path, shape):
    height, width, pixel_size = shape
    draw = random.Random(1)
    pixels = np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)
    bands = width, height, pixel_size, KEY, 77
    sums = core.sum_bands(bands, (pixels.ctypes.data, pixels.size))
    total = 77
    for word in nh(pixels[:8].tobytes())[:, :2].flat:
        total = (total ^ int(word)) * 0x9E3779B97F4A7C15 % 2**64
        total ^= total >> 32
    assert sums[:8] == total.to_bytes(8, "little")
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
