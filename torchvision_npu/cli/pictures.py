"""Draws photograph-like pictures, for the demo without a folder and for `Data/`."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

# Width, height and JPEG chroma sampling.
_FORMATS = (
    (500, 375, "4:2:0"),
    (375, 500, "4:4:4"),
    (640, 427, "4:2:0"),
    (333, 251, "4:2:2"),
    (500, 333, "4:4:4"),
    (301, 399, "4:2:0"),
)


def _texture(random: np.random.Generator, size: tuple[int, int]) -> np.ndarray:
    """Noise that grows with its scale, as the detail in photographs does."""
    layers = []
    for scale in 1, 2, 5, 13, 40:
        coarse = random.standard_normal((size[1] // scale + 1, size[0] // scale + 1), np.float32)
        layers.append(np.asarray(Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)) * scale**0.3)
    return np.sum(layers, axis=0)[..., None]


def _animal(kind: str, random: np.random.Generator, size: tuple[int, int]) -> Image.Image:
    layer = Image.new("RGBA", size)
    pen = ImageDraw.Draw(layer)
    unit = min(size) * random.uniform(0.16, 0.22)
    x, y = size[0] * random.uniform(0.35, 0.6), size[1] * random.uniform(0.4, 0.5)
    fur = (np.array([200, 150, 100]) * random.uniform(0.5, 1.2) + random.uniform(-15, 15, 3)).clip(0, 255)

    def oval(dx: float, dy: float, width: float, height: float, color: np.ndarray) -> None:
        box = (
            x + (dx - width) * unit,
            y + (dy - height) * unit,
            x + (dx + width) * unit,
            y + (dy + height) * unit,
        )
        pen.ellipse(box, tuple(map(int, color)))

    oval(0.6, 1.6, 1.5, 1.1, fur * 0.9)
    oval(0, 0, 1, 0.9, fur)
    oval(0, 0.4, 0.42, 0.35 if kind == "dog" else 0.22, fur / 2 + 120)
    oval(0, 0.27, 0.14, 0.1, fur * 0.15)
    for side in -1, 1:
        oval(side * 0.4, -0.15, 0.12, 0.13, fur * 0.1)
        if kind == "dog":
            oval(side * 0.98, 0, 0.28, 0.7, fur * 0.55)
        else:
            ear = (side * 0.25, -0.8), (side * 0.9, -1.35), (side * 0.92, -0.3)
            pen.polygon([(x + dx * unit, y + dy * unit) for dx, dy in ear], tuple(map(int, fur * 0.8)))
    return layer.filter(ImageFilter.GaussianBlur(0.8))


def draw(kind: str, size: tuple[int, int], seed: int) -> Image.Image:
    random = np.random.default_rng(seed)
    depth = np.linspace(0, 1, size[1])[:, None, None] + 0.012 * _texture(random, size)
    sky = np.array([110, 160, 225]) + 110 * depth + random.uniform(-20, 20, 3)
    ground = np.array([95, 130, 60]) * (1.3 - 0.5 * depth) + random.uniform(-25, 25, 3)
    scene = np.where(depth < random.uniform(0.3, 0.55), sky, ground + 4 * _texture(random, size))
    animal = np.asarray(_animal(kind, random, size), np.float32)
    cover = animal[..., 3:] / 255
    scene = scene * (1 - cover) + (animal[..., :3] + 3 * _texture(random, size)) * cover
    return Image.fromarray((scene + random.normal(0, 2, scene.shape)).clip(0, 255).astype(np.uint8))


def write_folder(root: Path) -> None:
    """An ImageFolder with the classes `cat` and `dog`."""
    for label, kind in enumerate(("cat", "dog")):
        (root / kind).mkdir(parents=True, exist_ok=True)
        for number, (width, height, sampling) in enumerate(_FORMATS, 1):
            picture = draw(kind, (width, height), 100 * label + number)
            picture.save(root / kind / f"{kind}.{number:04}.jpg", quality=90, subsampling=sampling)
