"""A worker that has handled large tensors keeps its freed memory, unless the user has chosen otherwise."""

import platform

import pytest
from support import python

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's heap is changed")

SCRIPT = """
    import ctypes, sys, torch, torchvision, torchvision_npu

    def is_mapped_afresh():
        '''glibc marks such a chunk in the word before it, and by default maps any of this size.'''
        malloc = ctypes.CDLL(None).malloc
        malloc.restype = ctypes.c_void_p
        return bool(ctypes.c_size_t.from_address(malloc(1 << 30) - 8).value & 2)

    def collate(numbers):
        return torch.ones(int(sys.argv[1])), is_mapped_afresh()

    torchvision.set_image_backend("npu")
    *_, (_, in_worker) = torch.utils.data.DataLoader(range(8), num_workers=1, collate_fn=collate)
    print(in_worker, is_mapped_afresh())
"""


@pytest.mark.parametrize(
    ("length", "environment", "expected"),
    [
        (1 << 20, {}, "False True"),
        (1 << 10, {}, "True True"),
        (1 << 20, {"MALLOC_ARENA_MAX": "2"}, "True True"),
        (1 << 20, {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}, "True True"),
    ],
)
def test_only_such_a_workers_allocator_is_changed(length, environment, expected):
    assert python(SCRIPT, length, **environment).stdout.strip() == expected


def test_one_outlier_does_not_set_the_heaps_size():
    script = """
        import torch, torchvision, torchvision_npu

        def collate(numbers):
            torch.ones(100 << 20 if numbers == [8] else 1 << 20)
            return torch.ones(1 << 20), int(open("/proc/self/statm").read().split()[1]) >> 8

        torchvision.set_image_backend("npu")
        batches = torch.utils.data.DataLoader(range(12), num_workers=1, collate_fn=collate)
        sizes = [size for _, size in batches]
        print(sizes[8] - sizes[7], sizes[11] - sizes[7])
    """
    during, after = map(int, python(script).stdout.split())
    assert during > 300 and after < 64
