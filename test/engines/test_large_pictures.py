"""Pillow holds under 2 GiB in one block. The limit is lowered here, so that the pictures can be small."""

import io

import pytest
from PIL import Image, ImageDraw
from support import compare, encode, noise

from torchvision_npu.deferred import files
from torchvision_npu.engines.host import pillow_memory


@pytest.mark.parametrize(
    ("format", "mode"), [("JPEG", "RGB"), ("JPEG", "L"), *(("PNG", it) for it in ("RGB", "RGBA", "LA", "P"))]
)
@pytest.mark.parametrize("is_held", [True, False])
def test_pixels_go_into_several_blocks(monkeypatch, format, mode, is_held):
    stock = getattr(Image.core, "new_block", None)

    def new_block(mode, size):
        if size[0] * size[1] > 20_000:
            raise MemoryError
        return stock(mode, size)

    monkeypatch.setattr(Image.core, "new_block", new_block, raising=False)
    monkeypatch.setattr(pillow_memory, "_LARGEST_BLOCK", 20_000)
    monkeypatch.setattr(pillow_memory, "_MOVED_AT_ONCE", 5000)
    monkeypatch.setattr(files, "_READ_AT_ONCE", 1000)
    monkeypatch.setattr(files, "_LARGEST_HELD", 1 << 30 if is_held else 0)
    data = encode(noise(301, 203).convert(mode), format)

    def job():
        image = Image.open(io.BytesIO(data))
        larger = image.resize((400, 333))
        ImageDraw.Draw(image).line((0, 0, 99, 99))
        return image, larger.getpixel((5, 5)), larger, image.resize((300, 200))

    compare(job, ["decode", "resize"])
