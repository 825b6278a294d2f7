"""`doctor`, `demo`, `check` and `bench`, as a user would call them."""

import inspect
import json
import re

import pytest
import torch
from PIL import Image
from support import DATA, python
from torchvision import transforms as T

import torchvision_npu
from torchvision_npu.cli import main


@pytest.fixture(autouse=True)
def _threads_restored():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def test_doctor_names_the_engine_and_the_vector_path(capsys):
    assert main(["doctor"]) == 0
    shown = capsys.readouterr().out
    assert re.search(r"^engine +host$", shown, re.M) and re.search(r"^not dvpp +\S", shown, re.M)
    assert re.search(r"^vector path +(AVX2|NEON|plain C)$", shown, re.M)


@pytest.mark.parametrize(
    ("unknown", "expected"),
    [
        ([], "on$"),
        ([T.Compose.__call__], "off, because this package does not know the installed torchvision"),
        ([T.Resize.forward, T.RandomCrop.get_params], "off for RandomCrop, Resize, because this package"),
    ],
)
def test_doctor_says_whether_compose_is_fused(unknown, expected, monkeypatch, capsys):
    """The source of those methods reads as it might in another torchvision."""
    codes, getsource = [inspect.unwrap(method).__code__ for method in unknown], inspect.getsource
    monkeypatch.setattr(inspect, "getsource", lambda it: "def f(): pass" if it in codes else getsource(it))
    torchvision_npu.unpatch()
    torchvision_npu.patch()
    try:
        assert main(["doctor"]) == 0
    finally:
        torchvision_npu.unpatch()
    assert re.search(f"^fused Compose +{expected}", capsys.readouterr().out, re.M)


def test_doctor_says_that_a_replaced_function_stops_the_fusing(monkeypatch, capsys):
    monkeypatch.setattr(T.functional, "hflip", T.functional.vflip)
    assert main(["doctor"]) == 0
    assert re.search(
        "^fused Compose +off, because functions that it would skip", capsys.readouterr().out, re.M
    )


@pytest.mark.parametrize("error", ["ImportError", "OSError", "RuntimeError"])
def test_doctor_shows_why_torch_npu_does_not_import(tmp_path, error):
    (tmp_path / "torch_npu.py").write_text(f"raise {error}('libhccl.so is missing')")
    assert "libhccl.so is missing" in python("-m", "torchvision_npu", "doctor", cwd=tmp_path).stdout


def test_a_named_engine_that_cannot_work_is_an_error(monkeypatch, capsys):
    monkeypatch.setenv("TORCHVISION_NPU_ENGINE", "dvpp")
    assert main(["doctor"]) == 1
    assert main(["demo", str(DATA)]) == 2
    assert "TORCHVISION_NPU_ENGINE is dvpp, but" in capsys.readouterr().err


def test_check_covers_images_operators_and_video(capsys):
    assert main(["check", "--json"]) == 0
    outcomes = json.loads(capsys.readouterr().out)["outcomes"]
    names = " ".join(outcome["name"] for outcome in outcomes if outcome["bound"] is not None)
    for name in "resize", "nms", "ps_roi_pool", "deformable_aggregation", "swiglu_group", "read_video":
        assert name in names


def test_demo_without_a_folder(tmp_path, capsys):
    assert main(["demo", "--output", str(tmp_path / "sheet.png")]) == 0
    shown = capsys.readouterr()
    assert "Samples match: identical" in shown.out and shown.out.count("images/s") == 2
    assert re.search(r"decode +host +512", shown.out) and "512/512" in shown.err
    sheet = Image.open(tmp_path / "sheet.png")
    halves = [
        sheet.crop((0, top + 20, sheet.width, top + sheet.height // 2)) for top in (0, sheet.height // 2)
    ]
    assert halves[0].tobytes() == halves[1].tobytes() and len(halves[0].getcolors(1 << 24)) > 1000


def test_demo_fails_when_samples_differ(tmp_path, capsys, monkeypatch):
    from torchvision_npu.cli import demo
    from torchvision_npu.engines.host import instructions

    monkeypatch.setattr(demo, "_FEWEST_IMAGES", 12)
    monkeypatch.setattr(instructions, "tables_of", lambda *arguments: bytes(3072))
    assert main(["demo", str(DATA), "--output", str(tmp_path / "sheet.png")]) == 1
    assert "DO NOT MATCH" in capsys.readouterr().out


def test_bench_prints_a_row_for_each_case(capsys):
    assert main(["bench", str(DATA), "--images", "12", "--rounds", "2", "--workers", "0", "1"]) == 0
    rows = re.findall(
        r"^(train|eval) +(\d)(?: +\d+){3}(?: +[\d.]+x \([\d.]+-[\d.]+\)){2}$", capsys.readouterr().out, re.M
    )
    assert rows == [("train", "0"), ("train", "1"), ("eval", "0"), ("eval", "1")]


@pytest.mark.parametrize("variable", ["TORCHVISION_NPU_PRECISION", "TORCHVISION_NPU_ENGINE"])
@pytest.mark.parametrize(
    "command", [["demo"], ["doctor"], ["check"], ["bench", str(DATA)], ["run", __file__]]
)
def test_a_bad_variable_is_named_by_every_command(command, variable, monkeypatch, capsys):
    monkeypatch.setenv(variable, "quick")
    assert main(command) == (1 if command == ["doctor"] else 2)
    shown = capsys.readouterr()
    assert f"{variable} is 'quick'; it must be one of" in (shown.out if command == ["doctor"] else shown.err)
    assert shown.err.count("\n") <= 1


@pytest.mark.parametrize("command", ["demo", "bench"])
def test_a_wrong_path_is_one_line(command, tmp_path, capsys):
    assert main([command, str(tmp_path / "absent")]) == 2
    errors = capsys.readouterr().err
    assert "absent" in errors and errors.count("\n") == 1
