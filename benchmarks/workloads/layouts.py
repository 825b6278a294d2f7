"""Writes photographs into a folder, laid out as each kind of dataset is. Annotations are made up."""

from __future__ import annotations

import io
import itertools
import json
import random
import tarfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageOps

CLASSES = 4
# The suffix, the mode, and Pillow's options.
FORMATS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "jpeg": (".jpg", "RGB", {"quality": 90}),
    "progressive": (".jpg", "RGB", {"quality": 90, "progressive": True}),
    "png": (".png", "RGB", {}),
    "rgba": (".png", "RGBA", {}),
    "webp": (".webp", "RGB", {"quality": 90}),
}
TILE = 500, 375  # a ninth of a mosaic
SHARDS = 2  # one for each worker


def choose_photographs(folder: Path, count: int) -> list[Path]:
    """Exactly `count` JPEGs, spread over a large folder or going round a small one."""
    found = sorted(path.resolve() for path in folder.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    if not found:
        raise FileNotFoundError(f"{folder} holds no JPEG files")
    return [found[index * len(found) // count] for index in range(count)]


def labelled_files(root: Path) -> list[tuple[str, int]]:
    return [(str(path), int(path.parent.name)) for path in sorted(root.glob("*/*"))]


def _places(photos: Sequence[Path], root: Path, suffix: str = ".jpg") -> Iterator[tuple[Path, Path]]:
    for index, photo in enumerate(photos):
        folder = root / str(index % CLASSES)
        folder.mkdir(exist_ok=True)
        yield photo, folder / f"{index:06}{suffix}"


def image_folder(photos: Sequence[Path], root: Path) -> None:
    for photo, place in _places(photos, root):
        place.symlink_to(photo)


def _converted(photos: Sequence[Path], root: Path, mode: str, size: int | None, suffix: str) -> None:
    written: dict[Path, Path] = {}
    for photo, place in _places(photos, root, suffix):
        if written.setdefault(photo, place) != place:
            place.symlink_to(written[photo])
            continue
        image = Image.open(photo).convert(mode)
        (image.resize((size, size)) if size else image).save(place, quality=90, compress_level=1)


def gray_jpegs(photos: Sequence[Path], root: Path) -> None:
    _converted(photos, root, "L", None, ".jpg")


def tiny_jpegs(photos: Sequence[Path], root: Path) -> None:
    _converted(photos, root, "RGB", 32, ".jpg")


def rgba_pngs(photos: Sequence[Path], root: Path) -> None:
    _converted(photos, root, "RGBA", 96, ".png")


def mosaics(kind: str, photos: Sequence[Path], root: Path, different: int = 4) -> None:
    """Pictures of nine photographs each. An enlarged photograph would decode too easily."""
    (suffix, mode, options), written = FORMATS[kind], []
    tiles = itertools.cycle(photos)
    for index, (_, place) in enumerate(_places(photos, root, suffix)):
        if index >= different:
            place.symlink_to(written[index % different])
            continue
        mosaic = Image.new("RGB", (3 * TILE[0], 3 * TILE[1]))
        for corner in itertools.product(*(range(0, 3 * side, side) for side in TILE)):
            mosaic.paste(ImageOps.fit(Image.open(next(tiles)).convert("RGB"), TILE), corner)
        if mode == "RGBA":  # opaque in the middle, and fading out
            mosaic.putalpha(
                Image.radial_gradient("L").resize(mosaic.size).point(lambda level: 510 - 2 * level)
            )
        mosaic.save(place, **options)
        written.append(place)


def shards(photos: Sequence[Path], root: Path) -> None:
    for shard in range(SHARDS):
        with tarfile.open(root / f"{shard}.tar", "w") as archive:
            for index in range(shard, len(photos), SHARDS):
                for suffix, data in ("jpg", photos[index].read_bytes()), ("cls", b"%d" % (index % CLASSES)):
                    member = tarfile.TarInfo(f"{index:06}.{suffix}")
                    member.size = len(data)
                    archive.addfile(member, io.BytesIO(data))


def _boxes(size: tuple[int, int], count: int, seed: int) -> Iterator[tuple[int, int, int, int]]:
    """Left, top, width and height."""
    rng = random.Random(seed)
    for _ in range(count):
        width, height = (rng.randint(side // 8 + 1, side // 2 + 1) for side in size)
        yield rng.randint(0, size[0] - width), rng.randint(0, size[1] - height), width, height


def _size(photo: Path) -> tuple[int, int]:
    with Image.open(photo) as image:
        return image.size


def coco(photos: Sequence[Path], root: Path) -> None:
    """Five captions and seven boxes for each image, which are about COCO's averages."""
    images, captions, instances = [], [], []
    for index, photo in enumerate(photos):
        (root / f"{index}.jpg").symlink_to(photo)
        size = _size(photo)
        images.append({"id": index, "file_name": f"{index}.jpg", "width": size[0], "height": size[1]})
        captions += [{"image_id": index, "caption": f"Caption {n} of photograph {index}"} for n in range(5)]
        instances += [
            {"image_id": index, "bbox": box, "category_id": 1 + number % CLASSES}
            for number, box in enumerate(_boxes(size, 7, index))
        ]
    for name, entries in ("captions", captions), ("instances", instances):
        numbered = [{"id": number, **entry} for number, entry in enumerate(entries)]
        (root / f"{name}.json").write_text(json.dumps({"images": images, "annotations": numbered}))


def voc(photos: Sequence[Path], root: Path) -> None:
    """Masks are palette PNGs, with a border of 255 round each object."""
    base = root / "VOCdevkit" / "VOC2012"
    for name in "JPEGImages", "SegmentationClass", "ImageSets/Segmentation":
        (base / name).mkdir(parents=True)
    for index, photo in enumerate(photos):
        (base / "JPEGImages" / f"{index}.jpg").symlink_to(photo)
        mask = Image.new("P", _size(photo))
        mask.putpalette(random.Random(0).randbytes(768))
        for label, (left, top, width, height) in enumerate(_boxes(mask.size, 3, index), 1):
            ImageDraw.Draw(mask).ellipse((left, top, left + width, top + height), label, 255, 4)
        mask.save(base / "SegmentationClass" / f"{index}.png")
    (base / "ImageSets/Segmentation/train.txt").write_text("\n".join(map(str, range(len(photos)))))
