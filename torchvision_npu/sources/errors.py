"""Names the file in Pillow's errors, where Pillow was given only its bytes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image, UnidentifiedImageError


@contextmanager
def naming_errors(name: str) -> Iterator[None]:
    """They keep their types."""
    try:
        yield
    except UnidentifiedImageError:
        raise UnidentifiedImageError(f"cannot identify image file {name!r}") from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        if len(error.args) == 1:
            error.args = (f"{error.args[0]}: {name!r}",)
        raise
