"""What all the tests share. Classes that spawned workers must import live here too."""

import io
import os
import random
import subprocess
import sys
import tempfile
import textwrap
import unittest
import warnings
from collections.abc import Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
import torchvision
from PIL import Image

import torchvision_npu
from torchvision_npu import native, settings

ROOT = Path(__file__).resolve().parents[1]
DATA = ROOT / "Data"
DOG = DATA / "dog" / "dog.0001.jpg"
# Optional: a folder with `photos/` (an ImageFolder of baseline JPEGs) and `odd-files/`.
SHARED = (
    Path(os.environ["TORCHVISION_NPU_TEST_SHARED"]) if os.environ.get("TORCHVISION_NPU_TEST_SHARED") else None
)
FOLDERS = [DATA, *([SHARED / "photos"] if SHARED else [])]

# Reasons for a fall-back that several files expect.
BLUR_NOT_ONEDNN = "torch does not give this convolution to oneDNN, and its order of summing is unknown"
BLUR_OTHER_ORDER = "torch sums this convolution in another order"
DIFFERS = "the installed Pillow computes it differently"
INFO_BEFORE_LOADING = "Pillow copies the file's info before loading adds to it"
JPEG_MODE = "a JPEG that is not 8-bit gray or three-channel"
LEAVES_IMAGE = "the box is empty or leaves the image"
OWN_CLASS = "the image is of the user's own class"
PNG_MODE = "a PNG of one bit a pixel, or of 16-bit gray"
SMALL_NOT_RGB = "the image is small, and not RGB"


def seed(value):
    torch.manual_seed(value)
    random.seed(value)
    np.random.seed(value)


@contextmanager
def stock():
    """torchvision with no patch at all."""
    backend = torchvision.get_image_backend()
    torchvision_npu.unpatch()
    try:
        yield
    finally:
        torchvision_npu.patch()
        torchvision.set_image_backend(backend)


def assert_same(actual, expected, within=0):
    """Types, layouts and values, through any nesting."""
    assert type(actual) is type(expected), (type(actual), type(expected))
    if isinstance(expected, Image.Image):
        assert (actual.size, actual.mode, actual.info) == (expected.size, expected.mode, expected.info)
        assert_same(np.asarray(actual), np.asarray(expected), within)
    elif isinstance(expected, np.ndarray):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        assert np.abs(actual.astype(float) - expected).max(initial=0) <= within
    elif isinstance(expected, torch.Tensor):
        assert actual.is_contiguous() == expected.is_contiguous()
        plain = [tensor.as_subclass(torch.Tensor) for tensor in (actual, expected)]
        torch.testing.assert_close(*plain, rtol=0, atol=within)
    elif isinstance(expected, Mapping):
        assert_same(list(actual.items()), list(expected.items()), within)
    elif isinstance(expected, (list, tuple)):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected):
            assert_same(*pair, within)
    else:
        assert actual == expected, (actual, expected)


def _as_set(reasons):
    return {reasons} if isinstance(reasons, str) else set(reasons)


def assert_declined(profile, declines):
    """Checks that work was left to stock code for exactly these reasons, in the profile's own words.

    `declines` is a reason, a collection of reasons, or a dict that gives either for each declined operation.
    """
    if isinstance(declines, bool):
        raise TypeError("name the reason for the fall-back")
    rows = [row for row in profile.rows if row.engine == "stock"]
    if isinstance(declines, dict):
        actual = {(row.operation, row.reason) for row in rows}
        expected = {(name, reason) for name, reasons in declines.items() for reason in _as_set(reasons)}
    else:
        actual, expected = {row.reason for row in rows}, _as_set(declines)
    assert actual == expected, f"unexpected: {actual - expected}, missing: {expected - actual}\n{profile}"


def compare(job, ran_on_host=(), within=0, declines=()):
    """Runs `job` stock and under 'npu' from one seed. Checks results, random state and route.

    Nothing may be left to stock code, but for the reasons in `declines`: see `assert_declined`.
    """
    with stock():
        seed(7)
        expected, expected_state = job(), torch.get_rng_state()
    torchvision.set_image_backend("npu")
    seed(7)
    with torchvision_npu.profile() as profile:
        actual = job()
        assert torch.equal(torch.get_rng_state(), expected_state)
        assert_same(actual, expected, within)
    for operation in ran_on_host:
        assert profile.calls(operation, "host"), f"{operation} did not run on the host engine:\n{profile}"
    assert_declined(profile, declines)
    return profile


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def encode(image, format="JPEG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def encode_drawing(draw, size, seed, mode, format, options):
    """A file in that mode, made by Pillow whatever the backend. Any alpha is a second drawing."""
    with settings.using("PIL"):
        image = draw(*size, seed).convert(mode)
        if mode.endswith("A"):
            image.putalpha(draw(*size, seed + 1).convert("L"))
        return encode(image, format, **options)


def pillow(data):
    """Pillow's own decoding of a path or of bytes, whatever the backend."""
    with settings.using("PIL"):
        return Image.open(io.BytesIO(data) if isinstance(data, (bytes, bytearray)) else data).convert("RGB")


def load(data):
    """What a dataset's transform would get under the current backend."""
    return torchvision_npu.open_image(data) if torchvision.get_image_backend() == "npu" else pillow(data)


def picture_from(instructions):
    """Runs the core's own instructions. None if their read fails."""
    (outcome,), _ = native.core.run(((*instructions, ("picture",)),))
    return outcome[0] if isinstance(outcome, list) else None


def array_arguments(array):
    """How the core's instructions take a NumPy array, [C, H, W]."""
    return array.ctypes.data, array.itemsize, *array.shape, *array.strides


def python(*arguments, check=True, cwd=None, **environment):
    """Runs a fresh interpreter. A single argument with a line break in it is a script."""
    with tempfile.TemporaryDirectory() as folder:
        if "\n" in str(arguments[0]):
            script = Path(folder, "script.py")
            script.write_text(textwrap.dedent(arguments[0]))
            arguments = (script, *arguments[1:])
        result = subprocess.run(
            [sys.executable, *map(str, arguments)],
            env={**os.environ, **environment},
            cwd=cwd or folder,
            capture_output=True,
            text=True,
            timeout=240,
        )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


class ParityCase(unittest.TestCase):
    def setUp(self):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torchvision.set_image_backend("npu")
        self.addCleanup(torchvision.set_image_backend, "PIL")
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)

    def write(self, name, data):
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(data)
        return str(path)


class BackendProbe(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return torchvision.get_image_backend()
