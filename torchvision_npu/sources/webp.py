"""A WebP file with one picture."""

from __future__ import annotations

import io

from PIL import Image

from ..native import core
from ..records import Declined
from .file import FAULTY, FileSource, missing

ANIMATED = "an animation"


class WebpSource(FileSource):
    format, method = "WebP", "webp"

    def __init__(self, data: bytes, mode: str, size: tuple[int, int]) -> None:
        super().__init__(data, mode, size)
        self.end, self.why_pillow = len(data), "" if core.LIBWEBP else missing("libwebp")

    def with_core(self) -> core.Picture | None:
        return core.decode_webp(self.data, *self.size[::-1])

    def with_pillow(self) -> Image.Image:
        from PIL.WebPImagePlugin import WebPImageFile  # importing it registers the format

        try:
            image = WebPImageFile(io.BytesIO(self.data))
            image.load()
        except (OSError, EOFError, SyntaxError):
            raise Declined(FAULTY) from None
        timing = image.info.get("timestamp"), image.info.get("duration")
        if (image.mode, image.size[::-1], timing) != (self.mode, self.size, (0, 0)):
            raise Declined(ANIMATED)
        return image
