"""An ordinary training script. It prints what each epoch did, beside stock's batches, as JSON."""

import argparse
import json

import torch
import torchvision
from torch import nn
from torch.utils.data import DataLoader
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import torchvision_npu

EPOCHS = 3
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def make_loader(backend, options):
    torchvision.set_image_backend(backend)
    torch.manual_seed(0)
    steps = [T.RandomResizedCrop(96), T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize(MEAN, STD)]
    dataset = ImageFolder(options.folder, T.Compose(steps))
    workers = {"num_workers": options.workers, "persistent_workers": options.persistent}
    return DataLoader(dataset, 8, shuffle=True, pin_memory=options.pinned, **workers)


def make_model(classes):
    features = nn.Conv2d(3, 8, 3, stride=2), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(8, classes))


def train(loader, move):
    """Yields each epoch's batches, losses and profile. Inside an epoch the script never waits for the NPU."""
    with torch.random.fork_rng(devices=[]):
        model = move(make_model(len(loader.dataset.classes)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    for _ in range(EPOCHS):
        batches, losses = [], []
        with torchvision_npu.profile() as seen:
            for images, labels in loader:
                images, labels = move(images, non_blocking=True), move(labels, non_blocking=True)
                loss = nn.functional.cross_entropy(model(images), labels)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                batches.append(images)
                losses.append(loss.detach())
        yield torch.cat(batches), torch.stack(losses).tolist(), seen


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder")
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--pinned", action="store_true")
    parser.add_argument("--persistent", action="store_true")
    parser.add_argument("--hf32", action="store_true")
    parser.add_argument("--transfer-to-npu", action="store_true")
    options = parser.parse_args()
    torch.npu.matmul.allow_hf32 = options.hf32
    if options.transfer_to_npu:
        from torch_npu.contrib import transfer_to_npu  # noqa: F401

    def move(value, **keywords):
        return value.cuda(**keywords) if options.transfer_to_npu else value.to("npu", **keywords)

    ours, stock = (list(train(make_loader(backend, options), move)) for backend in ("npu", "PIL"))
    epochs = [
        {
            "device": str(images.device),
            "images": len(images),
            "on_dvpp": seen.calls("decode", "dvpp"),
            "on_host": seen.calls("decode", "host"),
            "differing_values": (images.cpu() != expected.cpu()).sum().item(),
            "losses": losses,
            "stock_losses": stock_losses,
            "profile": str(seen),
        }
        for (images, losses, seen), (expected, stock_losses, _) in zip(ours, stock)
    ]
    print(json.dumps(epochs))


if __name__ == "__main__":
    main()
