"""Renames one internal of torch, torchvision or Pillow in a forked child, and only then imports the package.

Run as a script, it reads a scope and a name from each line, and answers with a line of JSON.
"""

import gc
import io
import json
import os
import signal
import sys
import tempfile
import traceback
import warnings
from collections import defaultdict
from pathlib import Path
from types import CodeType, FunctionType

import numpy as np
import torch
import torchvision
from PIL import Image, ImageEnhance, ImageFilter, ImageOps
from torchvision import transforms as v1
from torchvision.transforms import v2

CACHE_ONLY = ("_PngImageFile__idat", "_WebPImageFile__loaded", "_decoder", "_exclusive_fp", "_open")
NOISE = np.random.default_rng(0).integers(0, 256, (60, 70, 3), dtype=np.uint8)


def _encoded(format, **options):
    file = io.BytesIO()
    Image.fromarray(NOISE).save(file, format, **options)
    return file.getvalue()


JPEG = _encoded("JPEG", quality=100, subsampling=0)
CACHED_FILES = _encoded("PNG"), _encoded("WEBP"), _encoded("JPEG", progressive=True)


class Samples(torch.utils.data.Dataset):
    def __init__(self, t, *to_tensor):
        steps = t.RandomResizedCrop(24, antialias=True), t.RandomHorizontalFlip(), t.RandAugment()
        self.transform = t.Compose([*steps, *to_tensor, t.Normalize([0.4] * 3, [0.2] * 3)])

    def __len__(self):
        return 6

    def __getitem__(self, index):
        sample = self.transform(Image.open(io.BytesIO(JPEG)).convert("RGB"))
        return sample if index else sample.mul_(2)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return map(Samples(v1, v1.ToTensor()).__getitem__, range(3))


def _loaders():
    from_v2 = Samples(v2, v2.ToImage(), v2.ToDtype(torch.float32, scale=True))
    for dataset, workers in (Samples(v1, v1.ToTensor()), 0), (from_v2, 1), (Stream(), 0):
        for batch in torch.utils.data.DataLoader(dataset, 2, num_workers=workers):
            yield batch.cpu().clone()


def _functionals():
    for t in v1, v2:
        warps = t.RandomRotation(9, expand=True), t.RandomAffine(9), t.RandomPerspective(p=1)
        rest = t.Resize(20, antialias=True), t.ColorJitter(0.3, 0.3, 0.3, 0.1), t.Pad(2), t.CenterCrop(9)
        for transform in (*warps, *rest, t.GaussianBlur(5)):
            yield np.asarray(transform(Image.open(io.BytesIO(JPEG))))
            yield transform(torch.from_numpy(NOISE).permute(2, 0, 1))


def _pillow():
    with Image.open(io.BytesIO(JPEG)) as image:
        image = ImageOps.expand(image.rotate(9).resize((30, 20)).filter(ImageFilter.GaussianBlur(1)), 2)
    for enhancer in ImageEnhance.Contrast, ImageEnhance.Sharpness:
        image = enhancer(ImageOps.mirror(image)).enhance(1.2)
    yield np.asarray(image)
    yield np.asarray(image.getchannel(1))
    large = Image.fromarray(np.tile(NOISE, (3, 2, 1)))
    for mode in "RGB", "L", "P":
        yield np.asarray(large.convert(mode).resize((99, 99)).convert("RGB"))


def _cache():
    for data in 2 * CACHED_FILES:
        yield np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))


def _codecs():
    image = torchvision.io.decode_image(torch.frombuffer(bytearray(JPEG), dtype=torch.uint8))
    yield torchvision.io.decode_jpeg(torchvision.io.encode_jpeg(image, 100))


WORK = {work.__name__[1:]: work for work in (_loaders, _functionals, _pillow, _cache, _codecs)}


def results(part):
    torch.manual_seed(0)
    arrays = [(type(result), np.asarray(result)) for result in WORK[part]()]
    return [(cls, array.shape, array.dtype, array.tobytes()) for cls, array in arrays]


def _names_in(code):
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str) and constant.isidentifier():
            yield constant
    for name in code.co_names:
        yield from name.split(".")


class _Gone:
    """Hides what a class inherits from a C type."""

    def __get__(self, instance, owner=None):
        raise AttributeError("it has moved")


class Libraries:
    """Where each name is defined and used. The parent makes this, which spares each child the search."""

    def __init__(self):
        self.users, self.owners = defaultdict(list), defaultdict(list)
        for module_name, module in list(sys.modules.items()):
            if module_name.partition(".")[0] in ("torch", "torchvision", "PIL"):
                self._add_owner(module_name, module)
        for value in gc.get_objects():
            if type(value) is FunctionType:
                for name in set(_names_in(value.__code__)):
                    self.users[name].append((str(value.__globals__.get("__name__")), value))
            elif issubclass(type(value), type):
                self._add_owner(str(vars(value).get("__module__")), value)
        self._add_owner("torch._ops", torch.ops.image.decode_jpeg)
        self._add_owner("torch._ops", torch.ops.image.decode_image)

    def _add_owner(self, module_name, owner):
        for name in vars(owner):
            self.owners[name].append((module_name, owner))

    def rename(self, scope, old):
        """Wherever the modules under `scope` define or use it. Returns whether they do."""
        new = f"{old}_moved"

        def within(places):
            return [value for module, value in places if f"{module}.".startswith(f"{scope}.")]

        def renamed(dotted):
            return ".".join(new if part == old else part for part in dotted.split("."))

        def rewritten(code):
            constants = (
                rewritten(c) if isinstance(c, CodeType) else new if isinstance(c, str) and c == old else c
                for c in code.co_consts
            )
            return code.replace(co_names=tuple(map(renamed, code.co_names)), co_consts=tuple(constants))

        functions, owners = within(self.users[old]), within(self.owners[old])
        for function in functions:
            function.__code__ = rewritten(function.__code__)
        for owner in owners:
            if old in vars(owner) and not _is_from_c(owner):
                setattr(owner, new, vars(owner)[old])
                delattr(owner, old)
        for _, owner in self.owners[old]:
            if old in vars(owner) and not _is_from_c(owner):  # a namesake, which the scope's code may use too
                setattr(owner, new, vars(owner)[old])
        for cls in (torch.Tensor, torch.UntypedStorage) if scope == "torch" else ():
            if base := next((base for base in cls.__mro__ if old in vars(base)), None):
                owners.append(cls)
                setattr(cls, new, vars(base)[old])
                setattr(cls, old, _Gone())
        for name in within((name, name) for name in sys.modules if renamed(name) != name):
            sys.modules[renamed(name)] = sys.modules.pop(name)
            for value in vars(sys.modules[renamed(name)]).values():
                if isinstance(value, type) and value.__module__ == name:  # for pickle
                    value.__module__ = renamed(name)
        return bool(functions or owners)


def _is_from_c(owner):
    return isinstance(owner, type) and owner.__module__ == "torch._C"


def _remove_codecs(names):
    for name in names:
        for module in torchvision.io, torchvision.io.image:
            delattr(module, name)


def _remove_operators(namespace, names):
    find = type(namespace).__getattr__

    def find_the_rest(self, name):
        if self is namespace and name in names:
            raise AttributeError(name)
        return find(self, name)

    for name in names:
        getattr(namespace, name)
        delattr(namespace, name)
    type(namespace).__getattr__ = find_the_rest


def _after_moving(libraries, expected, scope, name):
    parts = [part for part in WORK if part != "codecs" or scope not in ("torchvision.io", "torch.ops.image")]
    if scope == "torchvision.io":
        _remove_codecs(name.split(","))
    elif scope.startswith("torch.ops."):
        _remove_operators(getattr(torch.ops, scope.rpartition(".")[2]), name.split(","))
    elif name and not libraries.rename(scope, name):
        return {"is_absent": True}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        import torchvision_npu

        torchvision_npu.set_image_backend("npu")
        with torchvision_npu.profile() as profile:
            differing = [part for part in parts if results(part) != expected[part]]
        groups = _applied_in_each_group()
        torchvision_npu.unpatch()
    messages = [str(warning.message) for warning in caught]
    return {
        "differing": differing,
        "warnings": [text for text in messages if "torchvision_npu" in text and "host engine" not in text],
        "groups": groups,
        "decoded": profile.calls("decode", "host"),
    }


def _applied_in_each_group():
    from torchvision_npu.patches import dataloader, mechanics, on_import, table

    return [
        [bool(patch._undo) for patch in row.patches if not isinstance(patch, dataloader._OnFirstUse)]
        for row in (*table.PATCHES, *table.ON_FIRST_USE)
        if isinstance(row, mechanics.Group) and not isinstance(row, on_import.OnImport)
    ]


def serve():
    sys.path.remove(str(Path(__file__).parent))
    torch.set_num_threads(1)
    Image.init()
    expected = {part: results(part) for part in WORK}
    libraries = Libraries()
    gc.freeze()
    assert "torchvision_npu" not in sys.modules
    for line in sys.stdin:
        if child := os.fork():
            if status := os.waitpid(child, 0)[1]:
                print(json.dumps({"error": f"the child ended with status {status}"}), flush=True)
            continue
        signal.alarm(60)
        scope, name = json.loads(line)
        try:
            with tempfile.TemporaryDirectory() as folder:
                if name in CACHE_ONLY:
                    os.environ["TORCHVISION_NPU_CACHE"] = folder
                answer = _after_moving(libraries, expected, scope, name)
        except BaseException:
            answer = {"error": traceback.format_exc()}
        print(json.dumps(answer), flush=True)
        os._exit(0)


if __name__ == "__main__":
    serve()
