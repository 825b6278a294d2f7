"""Scripts on a machine as it is really installed. Each runs in a new process, as its state lasts for one."""

import pytest
from device.npu import simulated
from support import ROOT, python

PRELUDE = """
import os, sys, warnings
import torch, torch_npu, torchvision
{before}
import torchvision_npu
from torch.utils.data import DataLoader
from torchvision import transforms as T

torchvision.set_image_backend("npu")
dataset = torchvision.datasets.ImageFolder(sys.argv[1], T.Compose([T.CenterCrop(64), T.ToTensor()]))
expected = torch.stack([image for image, _ in dataset])

def epoch(use, workers=0):
    with torchvision_npu.profile() as seen:
        pixels = torch.cat([use(images).cpu() for images, _ in DataLoader(dataset, 4, num_workers=workers)])
    torch.testing.assert_close(pixels, expected, rtol=0, atol=0)
    return seen
"""


def printed(script, before="", **environment):
    source = PRELUDE.format(before=before) + script
    return python(source, ROOT / "Data", **{"TORCHVISION_NPU_ENGINE": "auto", **environment}).stdout


@pytest.mark.parametrize(
    ("before", "move"),
    [
        ("from torch_npu.contrib import transfer_to_npu", "images.cuda(non_blocking=True)"),
        (
            "from torch_npu.contrib import transfer_to_npu",
            "images if images.is_cuda else images.to('cuda:0')",
        ),
        (
            "vars(torch._C).pop('_storage_Use_Count', None); warnings.filterwarnings('error', 'torchv')",
            "images.npu()",
        ),
    ],
    ids=["cuda()", "to('cuda')", "a CPU build of torch before 2.8"],
)
def test_every_epoch_reaches_dvpp(before, move):
    script = f"print(*(epoch(lambda images: {move}, n).calls('decode', 'dvpp') for n in (0, 0, 0, 2, 2, 2)))"
    assert printed(script, before, TORCHVISION_NPU_ENGINE="dvpp").split() == ["12"] * 6


@pytest.mark.parametrize("is_first", [False, True], ids=["after ours", "before ours"])
def test_compose_is_one_call_under_transfer_to_npu(is_first):
    transfer = "from torch_npu.contrib import transfer_to_npu"
    script = f"""
{transfer}
dataset.transform = T.Compose([T.RandomResizedCrop(9), T.RandomHorizontalFlip(), T.ToTensor()])

def sample():
    names = []
    torch.manual_seed(0)
    sys.setprofile(lambda frame, *_: names.append(frame.f_code.co_name))
    image = dataset[0][0]
    sys.setprofile(None)
    print("_call_impl" in names)
    return image

ours = sample()
torchvision_npu.unpatch()
print(torch.equal(ours, sample()))
"""
    assert printed(script, transfer if is_first else "").split() == ["False", "True", "True"]


@simulated
def test_cann_is_first_called_when_the_script_uses_its_npu():
    script = """
import npu_simulator
epoch(lambda images: images + 0)
print(dataset.device, npu_simulator.visible_devices(), torch.npu.is_initialized())
os.environ["ASCEND_RT_VISIBLE_DEVICES"] = "0,1"
print(epoch(lambda images: images.npu()).calls("decode", "dvpp") > 0, npu_simulator.visible_devices())
"""
    words = printed(script, TORCHVISION_NPU_ENGINE="dvpp").split()
    assert words == ["npu:0", "None", "False", "True", "0,1"]


@simulated
def test_a_script_that_names_its_device_only_in_to_leaves_the_first_alone():
    script = """
seen = epoch(lambda images: images.to("npu:1"), workers=1)
print(seen.calls("decode", "dvpp"), torch.npu.max_memory_allocated(0))
"""
    assert printed(script, TORCHVISION_NPU_ENGINE="dvpp").split() == ["12", "0"]


@simulated
@pytest.mark.parametrize(
    "machine", [{"NPU_SIMULATOR_CHIP": "Ascend310P3"}, {"NPU_SIMULATOR_DVPP": "0"}], ids=["310P", "vNPU"]
)
def test_a_chip_without_dvpp_gets_one_warning_and_the_host_engine(machine):
    script = """
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    profiles = [epoch(lambda images: images.npu(), workers) for workers in (1, 0)]
print(*[warning.message for warning in caught if "torchvision_npu" in str(warning.message)], sep="\\n")
print([seen.calls("decode", "host") for seen in profiles], "no JPEG decoder" in str(profiles[1]))
"""
    warning, counts = printed(script, **machine).splitlines()
    assert "using the host engine, because" in warning and "has no JPEG decoder that works" in warning
    assert counts == "[12, 12] True"


@simulated
def test_ascend_950_decodes_and_torch_does_the_rest():
    script = """
seen = epoch(lambda images: images.npu())
print(seen.calls("decode", "dvpp"), seen.calls("crop", "dvpp"))
"""
    environment = {"NPU_SIMULATOR_CHIP": "Ascend950PR", "TORCHVISION_NPU_ENGINE": "dvpp"}
    decoded, cropped = map(int, printed(script, **environment).split())
    assert decoded >= 4 and not cropped
