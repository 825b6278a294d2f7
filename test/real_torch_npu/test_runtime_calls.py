"""CANN's first call fixes ASCEND_RT_VISIBLE_DEVICES, so it has to be the script that causes it."""

import pytest
from support import ROOT, python

SCRIPT = """
import os, sys
import npu_simulator, torch, torch_npu
at_import = npu_simulator.counters().runtime_calls

import torchvision, torchvision_npu
from torchvision import transforms as T

torchvision.set_image_backend("npu")
dataset = torchvision.datasets.ImageFolder(sys.argv[1], T.Compose([T.RandomResizedCrop(64), T.ToTensor()]))
assert sum(images.mean() for images, _ in torch.utils.data.DataLoader(dataset, 4)) > 0
assert npu_simulator.counters().runtime_calls == at_import, npu_simulator.counters().runtime_calls
print(npu_simulator.visible_devices(), torch.npu.is_initialized())

os.environ["ASCEND_RT_VISIBLE_DEVICES"] = "1"
with torchvision_npu.profile() as seen:
    next(iter(torch.utils.data.DataLoader(dataset, 4)))[0].npu()
print(npu_simulator.visible_devices(), seen.calls("decode", "dvpp") > 0)
"""


@pytest.mark.parametrize("engine", ["auto", "dvpp"])
def test_an_epoch_that_moves_no_batch_leaves_the_runtime_unstarted(tmp_path, engine):
    output = python(SCRIPT, ROOT / "Data", TORCHVISION_NPU_ENGINE=engine, OMP_NUM_THREADS="1").stdout
    assert output.split() == ["None", "False", "1", "True"]
