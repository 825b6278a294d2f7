"""Real libraries, unedited, get stock's batches from the host engine."""

import sys
from functools import partial

import pytest
import torch
from loader.libraries import IMAGES, lay_out
from support import DATA, ROOT, compare, python

from benchmarks.workloads import WORKLOADS, layouts

RECIPE = "decode crop resize hflip to_tensor normalize"
ONE_PASS = "decode resize preprocess"
# The operations that must run on the host engine, and all those that are left to stock code.
ROUTES = {
    **dict.fromkeys(("image-folder", "open", "open-stack", "open-mixup"), (RECIPE, "")),
    **dict.fromkeys(("coco-captions", "hf-datasets", "webdataset", "stateful"), (RECIPE, "")),
    "timm-train": ("decode crop resize hflip adjust_contrast", ""),
    "timm-randaugment": ("decode crop resize hflip warp", ""),
    "timm-eval": ("decode resize crop", ""),
    "dino": (f"{RECIPE} adjust_hue rgb_to_grayscale box_blur", ""),
    "gray": (RECIPE, ""),
    "decode-image": ("decode crop resize normalize", ""),
    "torchcodec": ("decode crop resize normalize", ""),
    **dict.fromkeys(("clip-torchvision", "qwen2vl", "qwen2vl-large", "siglip"), (ONE_PASS, "")),
    **dict.fromkeys(("internvl-tiles", "qwen3vl-video", "detr-in-collate"), (ONE_PASS, "")),
    "qwen2vl-pil": ("decode resize", ""),
    **{f"diffusion-{kind}": (RECIPE, "") for kind in layouts.FORMATS},
    "clip-720p": ("decode resize normalize", ""),
    "thumbnail": ("decode resize", ""),
    "rgba-on-white": ("decode resize alpha_composite", ""),
    "rgba-budget": ("decode resize", ""),
    "tiles": ("decode resize crop to_tensor normalize", ""),
    "video-normalize": ("normalize", ""),
    "video-resize": ("", ""),
    "voc": ("decode resize crop hflip to_dtype normalize", ""),
    "detection-hflip-pil": ("decode hflip", ""),
    "detection-multiscale-pil": ("decode resize hflip", ""),
    "detection-lsj-pil": ("decode resize pad crop hflip", ""),
    "detection-ssd-pil": ("decode adjust_contrast crop hflip", ""),
    "detection-ssdlite-pil": ("decode crop hflip", ""),
    "detection-hflip-tensor": ("decode to_dtype", ""),
    "detection-multiscale-tensor": ("decode resize to_dtype", ""),
    "detection-lsj-tensor": ("decode resize to_dtype", ""),
    "detection-ssd-tensor": ("decode adjust_contrast", ""),
    "detection-ssdlite-tensor": ("decode", ""),
    "every-pixel-array": ("decode", ""),
    "every-pixel-draw": ("decode", ""),
    "sizes": ("", ""),
    "32x32-files": ("decode pad crop to_tensor normalize", ""),
    "32x32-arrays": ("decode pad crop to_tensor normalize", ""),
    "tiny-tensors": ("decode", ""),
    "declined-tensors": ("decode", ""),
    "small-rgba": ("decode crop resize hflip to_tensor", ""),
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", WORKLOADS)
def test_gives_stocks_batches_by_the_expected_route(name, workers, tmp_path, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # with more, large tensors are left to torch
    images = (
        2 if name in ("tiles", "clip-720p", "qwen3vl-video", "internvl-tiles") else IMAGES
    )  # each is up to 100 MB
    make_loader = lay_out(name, tmp_path, images)
    on_host, on_stock = map(str.split, ROUTES[name])
    if name == "video-normalize" and not workers:  # the script asks for two threads, which beat our one
        on_host, on_stock = on_stock, on_host
    declines = dict.fromkeys(on_stock, "torch's threads are faster on a tensor this large")
    profile = compare(lambda: list(make_loader(workers)), on_host, declines=declines)
    files = {"voc": 2 * images, "clip-720p": 1, "qwen3vl-video": 1}.get(
        name, images
    )  # with the masks; one for all frames
    decodes = profile.calls("decode", "host")
    if name == "tiles" and torch.__version__ < "2.3":  # each is finished at once, so a first may decode alone
        assert files <= decodes <= 2 * files, str(profile)
    else:
        assert decodes == files * ("decode" in on_host), str(profile)
    summary = str(profile).split("\n\n")[1].splitlines()
    assert all(operation in summary[0] for operation in on_host), summary
    assert summary[-1].startswith("To gain most: "), summary


def test_the_benchmark_prints_a_row():
    command = ROOT / "benchmarks" / "pipelines.py", DATA, "32x32-f*", "--rounds", "1"
    row = python(*command).stdout.splitlines()[-1].split(" | ")
    assert row[0] == "| 32x32-files" and "x (" in row[2] and "x (" in row[5]


def test_the_benchmark_has_a_target_for_each_workload(monkeypatch):
    monkeypatch.setitem(sys.modules, "workloads", sys.modules["benchmarks.workloads"])
    from benchmarks.pipelines import ROWS

    assert ROWS.keys() == WORKLOADS.keys()
