"""Imports four users of libjpeg and libwebp in every order, and prints what each then decodes.

Its argument is a folder of 83x71 pictures. Each order has a process of its own.
"""

from __future__ import annotations

import importlib.util
import itertools
import os
import sys
import traceback
import zlib
from pathlib import Path
from typing import Any

import torch
import torch._dynamo  # most of the time that torchvision takes to import

USERS = "core", "PIL", "torchvision", "cv2"
SIZE = 83, 71


def load(user: str) -> Any:
    if user == "PIL":
        importlib.import_module("PIL._webp")
        return importlib.import_module("PIL.Image")
    if user != "core":
        return importlib.import_module(user)
    # By its file, because our package would import Pillow and torchvision first.
    package = importlib.util.find_spec("torchvision_npu")
    assert package and package.origin
    spec = importlib.util.spec_from_file_location("_core", Path(package.origin).with_name("_core.abi3.so"))
    assert spec
    return importlib.util.module_from_spec(spec)


def decoded(user: str, module: Any, path: Path) -> bytes:
    data = path.read_bytes()
    if user == "PIL":
        return module.open(path).tobytes()
    if user == "cv2":
        return module.imread(str(path))[..., ::-1].tobytes()
    if user == "torchvision":
        return module.io.decode_image(module.io.read_file(str(path))).permute(1, 2, 0).numpy().tobytes()
    if path.suffix == ".jpeg":
        return module.run(((("decode", data, 4, 1, True, 0, 0, *SIZE), ("picture",)),))[0][0][0].rgb_bytes()
    return (module.decode_png(data) if path.suffix == ".png" else module.decode_webp(data, *SIZE)).rgb_bytes()


def main() -> None:
    assert not set(USERS) & set(sys.modules)
    torch.set_num_threads(1)
    for order in itertools.permutations(USERS):
        if os.fork():
            assert os.wait()[1] == 0, order
            continue
        try:
            for user, module in [(user, load(user)) for user in order]:
                for path in Path(sys.argv[1]).iterdir():
                    print(path.name, zlib.crc32(decoded(user, module, path)), flush=True)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)


if __name__ == "__main__":
    main()
