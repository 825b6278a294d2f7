"""Runs the benchmark's workloads on a few small photographs, for the host's tests and the device's."""

import pickle
from importlib import import_module
from unittest import mock

import pytest
import torch
from support import DATA
from torchvision.datasets import ImageFolder

from benchmarks.workloads import WORKLOADS, layouts
from benchmarks.workloads.registry import training_recipe

IMAGES, BATCH_SIZE = 8, 4


def require(module):
    """A library may have left an older torch behind. On a recent one, as in CI, it must import."""
    try:
        imported = import_module(module)
        if module.startswith("transformers") and not import_module("transformers").is_torch_available():
            raise ImportError("it turns its torch support off")
        return imported
    except (ImportError, AttributeError, OSError, RuntimeError) as error:
        if torch.__version__ >= ("2.14" if module.startswith("torchcodec") else "2.7"):
            raise
        pytest.skip(f"{module} does not import beside torch {torch.__version__}: {error}")


def lay_out(name, folder, images=IMAGES):
    """Writes the workload's dataset, and gives a function that makes its loader."""
    workload = WORKLOADS[name]
    if workload.library:
        require(workload.library)
    with mock.patch.object(layouts, "TILE", (320, 240)):
        workload.layout(layouts.choose_photographs(DATA, images), folder)
    return lambda workers=0: workload.make_loader(folder, batch_size=BATCH_SIZE, num_workers=workers)


def resumed_epoch(root, workers):
    """Stops a StatefulDataLoader after one batch, and finishes the epoch with a new one.

    Each file is a class, so the labels say which samples came.
    """
    loaders = require("torchdata.stateful_dataloader")
    dataset = ImageFolder(str(root), training_recipe(32))
    dataset.samples = [(path, index) for index, (path, _) in enumerate(dataset.samples)]
    first, second = (loaders.StatefulDataLoader(dataset, 2, True, num_workers=workers) for _ in range(2))
    batches = iter(first)
    before, state = next(batches), pickle.dumps(first.state_dict())
    assert b"torchvision_npu" not in state  # a checkpoint opens without the plugin
    uninterrupted = [labels.tolist() for _, labels in batches]
    second.load_state_dict(pickle.loads(state))
    after = list(second)
    assert [labels.tolist() for _, labels in after] == uninterrupted
    assert sorted(torch.cat([labels for _, labels in (before, *after)]).tolist()) == list(range(len(dataset)))
    return [before, *after]
