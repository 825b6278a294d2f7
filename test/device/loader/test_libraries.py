"""Real libraries, unedited, with a device: where their files are decoded."""

import pytest
import torch
from device.loaders import moved
from loader.libraries import BATCH_SIZE, IMAGES, lay_out, require, resumed_epoch
from support import DATA, assert_same, seed, stock
from torch.utils._pytree import tree_flatten

from benchmarks.workloads import WORKLOADS
from benchmarks.workloads.classification import timm_prefetcher
from torchvision_npu import profile

ON_DEVICE = ["image-folder", "open", "coco-captions", "hf-datasets", "webdataset", "stateful"]
OWN_COLLATE, NOT_DEFERRED = "its own collate_fn", "already finished on the CPU"
# With part of the reason that the profile gives.
ON_CPU = {
    **dict.fromkeys(("open-stack", "open-mixup", "detr-in-collate"), OWN_COLLATE),
    **{name: OWN_COLLATE for name in WORKLOADS if name.startswith(("timm", "clip", "qwen", "detection"))},
    **dict.fromkeys(("siglip", "internvl-tiles"), OWN_COLLATE),
    **{name: OWN_COLLATE for name in WORKLOADS if name.startswith(("diffusion", "thumbnail", "rgba"))},
    "decode-image": NOT_DEFERRED,
    "torchcodec": NOT_DEFERRED,
    "gray": NOT_DEFERRED,
}


def both_ways(job):
    """The leaves of stock's result and of ours, and our profile."""

    def leaves():
        seed(3)
        batches = [moved(batch) for batch in job()]
        return [
            leaf.cpu() if torch.is_tensor(leaf) else leaf for leaf in tree_flatten(batches)[0]
        ], torch.get_rng_state()

    with stock():
        expected, expected_state = leaves()
    with profile() as report:
        actual, state = leaves()
    assert torch.equal(state, expected_state)
    return expected, actual, report


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", ON_DEVICE)
def test_dvpp_decodes_every_file(dvpp, name, workers, tmp_path):
    make_loader = lay_out(name, tmp_path)
    expected, actual, report = both_ways(lambda: make_loader(workers))
    assert_same(actual, expected)
    assert (report.calls("decode", "dvpp"), report.calls("decode", "host")) == (IMAGES, 0), str(report)


@pytest.mark.parametrize("name", ON_DEVICE)
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_under_auto_many_workers_make_exact_crops(auto, name, tmp_path):
    make_loader = lay_out(name, tmp_path)
    expected, actual, report = both_ways(lambda: make_loader(8))
    assert_same(actual, expected)
    assert (report.calls("decode", "dvpp"), report.calls("decode", "host")) == (0, IMAGES), str(report)


def test_dinos_views_are_exact(dvpp, tmp_path):
    make_loader = lay_out("dino", tmp_path)
    expected, actual, report = both_ways(make_loader)
    assert_same(actual, expected)
    assert report.calls("box_blur", "host") and not report.calls("box_blur", "stock"), str(report)


def test_a_segmentation_mask_is_exact(dvpp, tmp_path):
    make_loader = lay_out("voc", tmp_path)
    expected, actual, report = both_ways(make_loader)
    assert_same(actual, expected)
    assert report.calls("decode", "dvpp") == IMAGES, str(report)


@pytest.mark.parametrize("name", ON_CPU)
def test_batches_that_the_host_finishes_are_exact_and_the_profile_says_why(dvpp, name, tmp_path):
    expected, actual, report = both_ways(lay_out(name, tmp_path))
    assert_same(actual, expected)
    (batches,) = (row for row in report.rows if row.operation == "batch")
    assert ON_CPU[name] in batches.reason and batches.calls == IMAGES // BATCH_SIZE
    assert not report.calls(engine="dvpp"), str(report)
    assert report.calls("decode", "host") == (1 if name in ("clip-720p", "qwen3vl-video") else IMAGES), str(
        report
    )


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stateful_loader_resumes_at_the_same_sample(dvpp, workers):
    expected, actual, report = both_ways(lambda: resumed_epoch(DATA, workers))
    assert_same(actual, expected)
    assert report.calls("decode", "dvpp")


def test_timms_prefetcher_moves_the_batches_itself(dvpp):
    require("timm")
    options = {"batch_size": BATCH_SIZE, "is_training": True}
    expected, actual, report = both_ways(lambda: list(timm_prefetcher(DATA, "npu", **options)))
    assert_same(actual, expected)
    assert report.calls("decode", "host") == 12
