"""examples/train_imagenet.py under torchrun, with two ranks on loopback."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from torchvision_npu.testing.parity_cases import jpeg_file, picture

EXAMPLE = Path(__file__).parents[1] / "examples/train_imagenet.py"
FILES, EPOCHS, STEPS = 8, 2, 2

# Runs a script unchanged, and writes down each step's labels and loss, and who decoded the files.
OBSERVER = """
import contextlib, json, os, pathlib, runpy, sys
import torch

steps, cross_entropy = [], torch.nn.functional.cross_entropy

def observed(scores, labels):
    loss = cross_entropy(scores, labels)
    steps.append((labels.tolist(), loss.item()))
    return loss

torch.nn.functional.cross_entropy = observed
script = pathlib.Path(sys.argv.pop(1))
profiling = contextlib.nullcontext()
if script.stem == "ours":
    import torchvision_npu
    profiling = torchvision_npu.profile()
with profiling as profile:
    runpy.run_path(str(script), run_name="__main__")
result = {"steps": steps, "decoded": profile.calls("decode", "host") if profile else 0}
script.with_suffix(f".{os.environ['RANK']}.json").write_text(json.dumps(result))
"""


def train(folder, name, source):
    script = folder / f"{name}.py"
    script.write_text(source)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    options = (
        f"--device cpu --model resnet18 --size 48 --epochs {EPOCHS} --batch-size 2 --workers 1 --lr 0.001"
    )
    command = [
        sys.executable,
        *launch.split(),
        folder / "observer.py",
        script,
        folder / "data",
        *options.split(),
    ]
    environment = {"TORCHVISION_NPU_ENGINE": "host", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, timeout=300)
    assert done.returncode == 0, done.stderr
    assert f"epoch {EPOCHS - 1}: loss" in done.stdout
    return [json.loads(script.with_suffix(f".{rank}.json").read_text()) for rank in (0, 1)]


@pytest.mark.skipif(
    sys.platform != "linux" or not torch.distributed.is_available(), reason="needs Gloo on Linux"
)
def test_two_ranks_cover_the_dataset_with_stocks_losses(tmp_path):
    for number in range(FILES):  # one file in each class, so that a label names a file
        (tmp_path / "data" / str(number)).mkdir(parents=True)
        (tmp_path / "data" / str(number) / "file.jpg").write_bytes(jpeg_file(picture(seed=number)))
    (tmp_path / "observer.py").write_text(OBSERVER)
    lines = EXAMPLE.read_text().splitlines(keepends=True)
    stock_lines = [line for line in lines if "(line " not in line]
    assert len(lines) - len(stock_lines) == 2

    ours, stock = train(tmp_path, "ours", "".join(lines)), train(tmp_path, "stock", "".join(stock_lines))

    for first in range(0, EPOCHS * STEPS, STEPS):
        labels = [
            label for rank in ours for batch, _ in rank["steps"][first : first + STEPS] for label in batch
        ]
        assert sorted(labels) == list(range(FILES))
    assert [rank["steps"] for rank in ours] == [rank["steps"] for rank in stock]
    assert sum(rank["decoded"] for rank in ours) == EPOCHS * FILES
