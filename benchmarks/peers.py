"""The other libraries' pipelines. Each is optional; docs/benchmarks.md says how to install them."""

import functools
import importlib.util
import os
import tempfile

import numpy as np
import torch
from PIL import Image
from torchvision.transforms import functional as F

from torchvision_npu.cli import timing
from torchvision_npu.cli.recipes import MEAN, STD, TwoViews

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # it would ask the network for its newest release
ALBUMENTATIONS, DALI, FFCV = "Albumentations", "DALI CPU", "FFCV"


def _opencv_loader(path):
    import cv2

    return cv2.imread(path, cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION)


def _albumentations_epoch(folder, recipe, images, workers):
    import albumentations as A
    import cv2

    cv2.setNumThreads(0)
    crop_and_flip = [A.RandomResizedCrop((224, 224)), A.HorizontalFlip()]
    colour = [A.ColorJitter(0.8, 0.8, 0.8, 0.2, p=0.8), A.ToGray(p=0.2), A.GaussianBlur((23, 23), (0.1, 2))]
    steps = {
        "train": crop_and_flip,
        "eval": [A.SmallestMaxSize(256), A.CenterCrop(224, 224)],
        "clip": [A.SmallestMaxSize(224, interpolation=cv2.INTER_CUBIC), A.CenterCrop(224, 224)],
        "simclr": crop_and_flip + colour,
    }
    if recipe not in steps:  # it has no TrivialAugment
        return None
    composed = A.Compose([*steps[recipe], A.Normalize(MEAN, STD), A.ToTensorV2()])

    def transform(image):
        return composed(image=image)["image"]

    dataset = timing.image_folder(
        folder, TwoViews(transform) if recipe == "simclr" else transform, loader=_opencv_loader
    )
    loader = timing.repeating_loader(dataset, images, workers)
    return lambda: loader


def _dali_images(files, recipe):
    from nvidia.dali import fn, types

    jpegs, _ = fn.readers.file(files=files)
    if recipe == "train":
        ranges = {"random_area": [0.08, 1], "random_aspect_ratio": [3 / 4, 4 / 3]}
        return fn.resize(fn.decoders.image_random_crop(jpegs, **ranges), size=[224, 224])
    side, kind = (256, types.INTERP_LINEAR) if recipe == "eval" else (224, types.INTERP_CUBIC)
    decoded = fn.decoders.image(jpegs, adjust_orientation=False)
    return fn.resize(decoded, resize_shorter=side, interp_type=kind, antialias=True)


def _dali_epoch(folder, recipe, images, workers):
    from nvidia.dali import fn, pipeline_def

    if recipe not in ("train", "eval", "clip"):
        return None

    # Not asynchronous: it would go on working through the other pipelines' turns, and a thread would be free.
    @pipeline_def(
        batch_size=timing.BATCH_SIZE,
        num_threads=max(workers, 1),
        device_id=None,
        exec_async=False,
        exec_pipelined=False,
        exec_dynamic=False,
    )
    def define():
        pictures = _dali_images([path for path, _ in timing.image_folder(folder, None).samples], recipe)
        mean, std = ([255 * value for value in values] for values in (MEAN, STD))
        mirror = fn.random.coin_flip() if recipe == "train" else 0
        return fn.crop_mirror_normalize(pictures, crop=[224, 224], mean=mean, std=std, mirror=mirror)

    pipeline = define()
    pipeline.build()

    def epoch():
        for _ in range(images // timing.BATCH_SIZE):
            yield torch.from_numpy(pipeline.run()[0].as_array())

    return epoch


def _ffcv_epoch(folder, recipe, images, workers):
    """FFCV reads only its own format, so the files are first encoded again, at its default quality of 90."""
    from ffcv import fields, transforms
    from ffcv.fields import decoders
    from ffcv.loader import Loader
    from ffcv.writer import DatasetWriter

    if recipe == "train":
        crop = [decoders.RandomResizedCropRGBImageDecoder((224, 224)), transforms.RandomHorizontalFlip()]
    elif recipe == "eval":
        crop = [decoders.CenterCropRGBImageDecoder((224, 224), 224 / 256)]
    else:
        return None
    scratch = tempfile.TemporaryDirectory()
    path = os.path.join(scratch.name, "data.beton")
    writer = DatasetWriter(
        path, {"image": fields.RGBImageField("jpg"), "label": fields.IntField()}, 1 << 25, num_workers=1
    )
    writer.from_indexed_dataset(timing.repeating_loader(timing.image_folder(folder, None), images, 0).dataset)
    normalize = transforms.NormalizeImage(255 * np.array(MEAN), 255 * np.array(STD), np.float32)
    steps = [*crop, normalize, transforms.ToTensor(), transforms.ToTorchImage()]
    loader = Loader(path, timing.BATCH_SIZE, max(workers, 1), pipelines={"image": steps})
    return lambda scratch=scratch: loader


def epochs(folder, recipe, images, workers):
    makers = {
        ALBUMENTATIONS: ("albumentations", _albumentations_epoch),
        DALI: ("nvidia.dali", _dali_epoch),
        FFCV: ("ffcv", _ffcv_epoch),
    }
    made = {
        name: make(folder, recipe, images, workers) for name, (module, make) in makers.items() if _has(module)
    }
    return {name: epoch for name, epoch in made.items() if epoch}


def _has(module):
    return importlib.util.find_spec(module.partition(".")[0]) and importlib.util.find_spec(module)


@functools.cache
def _dali_resize():
    from nvidia.dali import fn, pipeline_def, types

    @pipeline_def(batch_size=1, num_threads=1, device_id=None, prefetch_queue_depth=1)
    def define():
        decoded = fn.decoders.image(fn.external_source(name="file"), adjust_orientation=False)
        return fn.resize(decoded, size=[224, 224], interp_type=types.INTERP_LINEAR, antialias=True)

    return define()


def resizers():
    """For each pipeline, a function from a path to the whole image at 224x224: a crop all can match."""
    import torchvision
    from torchvision.transforms import v2

    import torchvision_npu

    def by_v2(path):
        decoded = torchvision.io.decode_image(
            torchvision.io.read_file(path), torchvision.io.ImageReadMode.RGB
        )
        return v2.functional.resize(decoded, [224, 224]).permute(1, 2, 0).numpy()

    found = {
        timing.STOCK: lambda path: np.asarray(
            Image.open(path).convert("RGB").resize((224, 224), Image.BILINEAR)
        ),
        timing.OURS: lambda path: np.asarray(F.resize(torchvision_npu.open_image(path), [224, 224])),
        timing.V2: by_v2,
    }
    if _has("albumentations"):
        import albumentations as A

        found[ALBUMENTATIONS] = lambda path: A.Resize(224, 224)(image=_opencv_loader(path))["image"]
    if _has("nvidia.dali"):
        found[DALI] = lambda path: _dali_resize().run(file=[np.fromfile(path, np.uint8)])[0].as_array()[0]
    return found
