"""Three epochs of ImageFolder training, each job in a new process."""

import json
from pathlib import Path

import pytest
from device.loaders import PHOTOGRAPHS
from PIL import Image
from support import ROOT, python

SCRIPT = Path(__file__).with_name("train.py").read_text()


def trained(tmp_path, folder, engine, *options):
    """Returns the epochs, once their pixels and losses have been compared with stock's."""
    output = python(SCRIPT, folder, *options, TORCHVISION_NPU_ENGINE=engine, OMP_NUM_THREADS="1").stdout
    epochs = json.loads(output)
    assert [epoch["device"] for epoch in epochs] == ["npu:0"] * 3
    for epoch in epochs:
        assert epoch["differing_values"] == 0
        assert epoch["losses"] == epoch["stock_losses"]
        assert epoch["on_dvpp"] + epoch["on_host"] == epoch["images"], epoch["profile"]
    return epochs


@pytest.fixture(scope="module")
def photographs(tmp_path_factory):
    """Every class of every folder, under one root."""
    root = tmp_path_factory.mktemp("photographs")
    for folder in PHOTOGRAPHS:
        for kind in {file.parent for file in folder.glob("*/*.*")}:
            (root / f"{folder.name}-{kind.name}").symlink_to(kind.resolve())
    return root


@pytest.mark.parametrize("transfer", [[], ["--transfer-to-npu"]], ids=["to", "transfer_to_npu"])
@pytest.mark.parametrize("pinned", [[], ["--pinned"]], ids=["pageable", "pinned"])
@pytest.mark.parametrize("workers", [0, 2])
def test_dvpp_decodes_every_epoch(tmp_path, photographs, workers, pinned, transfer):
    first, *later = trained(tmp_path, photographs, "dvpp", "--workers", workers, *pinned, *transfer)
    # A few real photographs are progressive, or otherwise not for DVPP.
    assert first["on_dvpp"] >= 0.85 * first["images"], first["profile"]
    assert [epoch["on_dvpp"] for epoch in later] == [first["on_dvpp"]] * 2


@pytest.mark.parametrize("others", [["--pinned"], ["--hf32"]], ids=" ".join)
def test_persistent_workers(tmp_path, others):
    epochs = trained(tmp_path, ROOT / "Data", "dvpp", "--workers", 2, "--persistent", *others)
    assert [epoch["on_dvpp"] for epoch in epochs] == [12] * 3, epochs[0]["profile"]


@pytest.mark.parametrize("workers", [0, 2])
def test_the_default_engine_gives_dvpp_large_files_in_every_epoch(tmp_path, workers):
    for file in (ROOT / "Data").glob("*/*.jpg"):
        (kind := tmp_path / "large" / file.parent.name).mkdir(parents=True, exist_ok=True)
        Image.open(file).resize((1280, 960)).save(kind / file.name)
    epochs = trained(tmp_path, tmp_path / "large", "auto", "--workers", workers, "--pinned")
    assert [epoch["on_dvpp"] for epoch in epochs] == [12] * 3, epochs[0]["profile"]
