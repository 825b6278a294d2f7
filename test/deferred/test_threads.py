"""No thread loses another's edit, and a script's locks still protect."""

import functools
import io
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torchvision
from PIL import Image, ImageFile
from support import encode, noise, pillow, stock

import torchvision_npu
from torchvision_npu.deferred.image import pixels_of
from torchvision_npu.native import core

pytestmark = pytest.mark.usefixtures("npu")
DATA = encode(noise(200, 150))


def during(monkeypatch, name, edit):
    """Another thread does `edit`, from start to end, inside this thread's next call of that in the core."""
    function, edits = getattr(core, name), []

    def interrupted(*args):
        monkeypatch.setattr(core, name, function)
        with ThreadPoolExecutor(1) as pool:
            edits.append(pool.submit(edit).result())
        return function(*args)

    monkeypatch.setattr(core, name, interrupted)
    return edits


def seen(image):
    return image.size, image.mode, image.tobytes()


READS = {
    "im": lambda image: image.im,
    "a pixel": lambda image: image.load()[0, 0],
    "bytes": lambda image: image.tobytes(),
    "a histogram": lambda image: image.histogram(),
    "unpatch": lambda image: torchvision_npu.unpatch(),  # as a fork does
}
EDITS = {
    "thumbnail": lambda image: image.thumbnail((64, 64)),
    "putpixel": lambda image: image.putpixel((1, 1), (1, 2, 3)),
    "putalpha": lambda image: image.putalpha(99),
    "paste": lambda image: image.paste("red", (0, 0, 9, 9)),
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_edit_outlasts_a_read_that_began_before_it(monkeypatch, read, edit):
    with stock():
        edit(expected := pillow(DATA))
    image = Image.open(io.BytesIO(DATA)).convert("RGB")
    assert pixels_of(image)
    edits = during(monkeypatch, "run", lambda: edit(image))
    read(image)
    assert edits and seen(image) == seen(expected)


@pytest.mark.parametrize(("format", "check"), [("JPEG", "check_jpeg"), ("WEBP", "digest_blocks")])
def test_an_edit_outlasts_a_load_that_began_before_it(monkeypatch, format, check):
    data = encode(noise(200, 150), format)
    with stock():
        EDITS["paste"](expected := pillow(data))
    image = Image.open(io.BytesIO(data))
    edits = during(monkeypatch, check, lambda: EDITS["paste"](image))
    image.load()
    assert edits and seen(image) == seen(expected)


def test_a_palettes_alpha_outlasts_a_read_that_began_before_it(monkeypatch):
    data = encode(noise(200, 150).quantize(), "PNG")
    image = Image.open(io.BytesIO(data)).crop((0, 0, 190, 150))
    image.info["transparency"] = 3
    edits = during(monkeypatch, "run", lambda: image.convert("RGBA"))
    assert image.im.getpalettemode() == "RGBA" and edits


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
@pytest.mark.parametrize("is_first", [True, False], ids=["before our patches", "after them"])
def test_files_are_read_only_under_a_lock_around_pillows_load(format, is_first):
    """The images could be members of one archive, which has one position for them all."""
    lock, loading, unlocked = threading.RLock(), threading.local(), []

    class Watched(io.BytesIO):
        is_watched = False

        def read(self, *count):
            if self.is_watched and not getattr(loading, "depth", 0):
                unlocked.append(count)
            time.sleep(0.001)
            return super().read(*count)

    if is_first:
        torchvision_npu.unpatch()
    original = ImageFile.ImageFile.load

    @functools.wraps(original)
    def load(self):
        with lock:
            loading.depth = getattr(loading, "depth", 0) + 1
            try:
                return original(self)
            finally:
                loading.depth -= 1

    data = encode(noise(200, 150), format)
    ImageFile.ImageFile.load = load
    try:
        torchvision_npu.patch()
        torchvision.set_image_backend("npu")
        image = Image.open(file := Watched(data))
        file.is_watched = True
        with torchvision_npu.profile() as profile, ThreadPoolExecutor(3) as pool:
            results = set(pool.map(lambda _: image.resize((64, 64)).tobytes(), range(3)))
    finally:
        if is_first:
            torchvision_npu.unpatch()
        ImageFile.ImageFile.load = original
    assert not unlocked and profile.calls("decode", "host") and not profile.calls(engine="stock")
    assert results == {pillow(data).resize((64, 64)).tobytes()}


def test_a_png_does_not_look_loaded_until_its_last_chunks_are_read(npu):
    """Another thread would then pass the script's lock by, and copy an `info` that lacks them."""

    class Watched(io.BytesIO):
        def read(self, count=-1):
            seen.append(image is not None and pixels_of(image) is not None)
            return super().read(count)

    seen, image = [], None
    image = Image.open(Watched(encode(noise(300, 300), "PNG")))
    image.load()
    assert pixels_of(image) and seen and not any(seen)
