"""Well-known training scripts get stock's batches from the device engine."""

import pytest
import torch
from device.loaders import moved
from loader.real_scripts import SCRIPTS
from support import DATA, seed, stock
from torch.utils._pytree import tree_flatten

from torchvision_npu import profile

# These leave the batch to the default collate_fn, with undecoded JPEG files and only exact steps.
DECODED_ON_DEVICE = {
    "pytorch examples",
    "MAE",
    "CLIP",
    "Hugging Face",
    "WebDataset",
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_gives_stocks_batches(dvpp, name):
    make_loader, operation = SCRIPTS[name]

    def epoch():
        seed(3)
        loader = make_loader(DATA)  # it may own a temporary file
        batches = [moved(batch) for batch in loader]
        return [leaf.cpu() for leaf in tree_flatten(batches)[0]], torch.get_rng_state()

    with stock():
        expected, expected_state = epoch()
    with profile() as report:
        actual, state = epoch()
    assert torch.equal(state, expected_state)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    if name in DECODED_ON_DEVICE:  # its resize is by matrix products
        assert report.calls("decode", "dvpp") and report.calls("resize", "torch"), str(report)
    else:
        assert report.calls(operation, "host"), str(report)
