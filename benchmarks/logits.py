"""Shows that a pretrained network cannot tell the two backends apart. It downloads the weights.

python benchmarks/logits.py FOLDER
"""

import sys
from pathlib import Path

import timm
import torch
from torch.utils.data import DataLoader

import torchvision_npu
from torchvision_npu.cli import timing

model = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))


def logits(pipeline):
    with timing.running_as(pipeline), torch.no_grad():
        loader = DataLoader(timing.image_folder(Path(sys.argv[1]), transform), timing.BATCH_SIZE)
        return torch.cat([model(images.cpu()) for images, _ in loader])


with torchvision_npu.profile() as profile:
    ours = logits(timing.OURS)
difference = (ours - logits(timing.STOCK)).abs().max().item()
print(f"{profile}\n{len(ours)} images, largest difference in a logit: {difference}")
sys.exit(difference != 0)
