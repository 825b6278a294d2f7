"""Trains a classifier on an ImageFolder, with one process for each device.

    torchrun --nproc-per-node 8 examples/train_imagenet.py /data/imagenet/train

It is an ordinary DistributedDataParallel script. Only the two marked lines concern torchvision_npu.
"""

import argparse
import os

import torch
import torch.distributed as dist
import torchvision
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from torchvision import transforms

import torchvision_npu  # noqa: F401  (line 1)

torchvision.set_image_backend("npu")  # (line 2)


def parse_options() -> argparse.Namespace:
    has_npu = hasattr(torch, "npu") and torch.npu.is_available()
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", help="has one subfolder for each class")
    parser.add_argument("--device", choices=("npu", "cpu"), default="npu" if has_npu else "cpu")
    parser.add_argument("--model", default="resnet50")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--epochs", type=int, default=90)
    parser.add_argument("--batch-size", type=int, default=32, help="for each process")
    parser.add_argument("--workers", type=int, default=4, help="for each process")
    parser.add_argument("--lr", type=float, default=0.1)
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    device = torch.device("cpu")
    if options.device == "npu":
        device = torch.device("npu", int(os.environ["LOCAL_RANK"]))
        torch.npu.set_device(device)
    dist.init_process_group("hccl" if options.device == "npu" else "gloo")
    torch.manual_seed(dist.get_rank())

    transform = transforms.Compose(
        [
            transforms.RandomResizedCrop(options.size),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ]
    )
    dataset = torchvision.datasets.ImageFolder(options.folder, transform)
    sampler = DistributedSampler(dataset)
    loader = DataLoader(dataset, options.batch_size, sampler=sampler, num_workers=options.workers)

    model = torchvision.models.get_model(options.model, num_classes=len(dataset.classes)).to(device)
    model = DistributedDataParallel(model, None if options.device == "cpu" else [device])
    optimizer = torch.optim.SGD(model.parameters(), options.lr, momentum=0.9, weight_decay=1e-4)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, step_size=30)

    for epoch in range(options.epochs):
        sampler.set_epoch(epoch)
        total = torch.zeros((), device=device)
        for images, labels in loader:
            loss = F.cross_entropy(model(images.to(device)), labels.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.detach()
        schedule.step()
        dist.all_reduce(total)
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: loss {total.item() / len(loader) / dist.get_world_size():.4f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
