"""Loaders of large tensors, and where those lie. A spawned worker can import this."""

import dataclasses
import os
import re
from collections import UserDict
from contextlib import suppress

import torch
from torch.utils.data import DataLoader

LENGTH = 200_000  # floats in a large tensor


def mapping_of(tensor):
    """What the kernel says of the memory that holds it."""
    with open("/proc/self/smaps") as file:
        for found in re.finditer(r"^(\w+)-(\w+) .*?^VmFlags:.*?$", file.read(), re.M | re.S):
            if int(found[1], 16) <= tensor.data_ptr() < int(found[2], 16):
                return found[0]
    return ""


def block_of(tensor):
    """The inode of the pool's file that holds it, or None."""
    mapping = mapping_of(tensor)
    return mapping.split()[4] if "memfd:torchvision_npu" in mapping else None


def open_blocks(process="self"):
    count = 0
    for name in os.listdir(f"/proc/{process}/fd"):
        with suppress(FileNotFoundError):  # it has just been closed
            count += "memfd:torchvision_npu" in os.readlink(f"/proc/{process}/fd/{name}")
    return count


def filled(numbers, length=LENGTH):
    return torch.full((length,), float(numbers[0]))


def stacked(numbers):
    return torch.stack([filled(numbers), filled(numbers)])


def loader(collate_fn, batches=24, **options):
    return DataLoader(range(batches), collate_fn=collate_fn, **{"num_workers": 1, "timeout": 60, **options})


@dataclasses.dataclass
class Holder:
    images: list


def held(numbers):
    return UserDict(pixels=Holder([filled(numbers), filled(numbers, LENGTH + 7)]))
