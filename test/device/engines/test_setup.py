"""What the first user with hardware meets: the diagnosis, `check`, and the support table."""

import ast
import ctypes
import json
import os
import re
import sys
import zipfile

import pytest
from device.npu import simulated, simulator
from support import ROOT, python

from torchvision_npu import cli, profile
from torchvision_npu.cli import bench_engines
from torchvision_npu.engines import Unusable
from torchvision_npu.engines import dvpp as engine
from torchvision_npu.engines.dvpp import cann, environment, runtime, support, table
from torchvision_npu.loader.device import run as device_run
from torchvision_npu.testing import parity_questions

pytestmark = pytest.mark.usefixtures("dvpp")


def opened():
    created = engine.create()
    created.open(None)
    return created


def refused(pattern):
    with pytest.raises(Unusable, match=pattern):
        engine.create().open(None)
    assert {"torch_npu", "CANN"} <= engine.describe().keys()


@simulated
@pytest.mark.parametrize("chip", ["Ascend910B1", "Ascend910B4-1", "Ascend910_9391"])
def test_supported_chips(chip, monkeypatch):
    monkeypatch.setenv("NPU_SIMULATOR_CHIP", chip)
    assert "Resize" in opened().operators
    assert engine.describe()["chip"] == chip


@simulated
@pytest.mark.parametrize("chip", ["Ascend910B", "Ascend910ProB", "Ascend310P3"])
def test_unsupported_chips(chip, monkeypatch):
    monkeypatch.setenv("NPU_SIMULATOR_CHIP", chip)
    refused(f"{chip} has no JPEG decoder that works")


@simulated
def test_ascend_950_decodes_without_a_command_list(tmp_path, monkeypatch):
    monkeypatch.setenv("NPU_SIMULATOR_CHIP", "Ascend950PR")
    monkeypatch.setattr(environment, "_DEVICE_FILES", tmp_path)
    (tmp_path / "davinci_manager").touch()
    assert opened().operators == {"DecodeJpeg"}


def test_an_unmapped_command_list(tmp_path, monkeypatch):
    monkeypatch.setattr(environment, "_DEVICE_FILES", tmp_path)
    (tmp_path / "davinci_manager").touch()
    refused("--device /dev/dvpp_cmdlist")
    (tmp_path / "dvpp_cmdlist").touch()
    assert opened().name == "dvpp"


def test_mismatched_versions(monkeypatch):
    monkeypatch.setattr(runtime, "VERSION", "1.11.0.post3")
    refused(r"1\.11\.0\.post3 does not match torch.*pip install 'torch_npu==2\.")


def test_no_device(monkeypatch):
    monkeypatch.setattr(runtime, "device_count", lambda: 0)
    refused("finds no NPU.*npu-smi")


@pytest.mark.parametrize("error", ["ImportError", "OSError", "RuntimeError"])
def test_torch_npu_raising_without_set_env(error, tmp_path, monkeypatch):
    (tmp_path / "torch_npu.py").write_text(f"raise {error}('libhccl.so: cannot open shared object file')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "torch_npu")
    monkeypatch.delitem(sys.modules, runtime.__name__)
    monkeypatch.delenv("ASCEND_HOME_PATH", raising=False)
    refused(rf"{error}: libhccl\.so.*source /usr/local/Ascend/.*set_env\.sh")


def test_missing_dvpp_libraries(monkeypatch):
    monkeypatch.setenv("ASCEND_HOME_PATH", "/opt/cann")
    monkeypatch.setattr(cann, "libraries", lambda: ctypes.CDLL("libacl_dvpp_absent.so"))
    refused(r"libacl_dvpp_absent\.so.*/opt/cann/lib64.*operator package")


def test_describe_reads_canns_version(tmp_path, monkeypatch):
    (tmp_path / "aarch64-linux").mkdir()
    (tmp_path / "aarch64-linux/ascend_toolkit_install.info").write_text("package_name=x\nversion=8.1.RC1\n")
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path))
    assert engine.describe()["CANN"] == f"8.1.RC1 in {tmp_path}"


def test_nothing_is_loaded_on_import_and_no_device_is_opened_before_use(tmp_path):
    script = """
        import multiprocessing, sys, torch, torchvision, torchvision_npu
        assert "torchvision_npu.engines.dvpp" not in sys.modules
        torchvision.set_image_backend("npu")
        sys.modules["torchvision_npu.engines.dvpp"].describe()
        assert not torch.npu.is_initialized()

        def load(_=None):
            return torchvision.datasets.folder.default_loader(sys.argv[1])

        with multiprocessing.get_context("fork").Pool(1) as pool:
            print(type(pool.apply(load)).__name__, load().device.type)
    """
    assert python(script, ROOT / "Data/dog/dog.0001.jpg").stdout.split() == ["Image", "npu"]


def test_the_support_table_is_current():
    assert (ROOT / "docs/dvpp-support.md").read_text() == support.page()


def test_only_one_module_imports_torch_npu():
    package = ROOT / "torchvision_npu"
    importing = re.compile(r"^\s*(import|from) torch_npu\b|\btorch\.npu\.", re.MULTILINE)
    users = [path for path in package.rglob("*.py") if importing.search(path.read_text())]
    assert users == [package / "engines/dvpp/runtime.py"]


@pytest.mark.skipif("TORCH_NPU_WHEEL" not in os.environ, reason="TORCH_NPU_WHEEL names no torch_npu wheel")
def test_the_real_wheel_has_every_name():
    source = (ROOT / "torchvision_npu/engines/dvpp/runtime.py").read_text()
    with zipfile.ZipFile(os.environ["TORCH_NPU_WHEEL"]) as wheel:
        package = wheel.read("torch_npu/npu/__init__.py").decode()
        starred = re.findall(r"^from \.(\w+) import \*", package, re.MULTILINE)
        module = ast.parse(
            "\n".join([package, *(wheel.read(f"torch_npu/npu/{name}.py").decode() for name in starred)])
        )
        streams = wheel.read("torch_npu/npu/streams.py").decode()
        schemas = "".join(wheel.read(name).decode() for name in wheel.namelist() if name.endswith(".yaml"))
    defined = {node.name for node in ast.walk(module) if isinstance(node, (ast.FunctionDef, ast.alias))}
    assert set(re.findall(r"torch_npu\.npu\.(\w+)", source)) <= defined
    for operator in re.findall(r"torch_npu\.(\w+)\(", source):
        assert re.search(rf"func: {operator}[.(]", schemas), operator
    for member in "def wait_event", "def record_event", "def synchronize", "self.npu_stream":
        assert member in streams


def test_check_passes_and_answers_the_open_questions(capsys, auto):
    assert cli.main(["check", "--json", "--damaged-files"]) == 0
    printed = json.loads(capsys.readouterr().out)
    lines = {line["name"]: line for line in printed["outcomes"]}
    assert (printed["engine"], printed["passed"]) == ("dvpp", True)
    for name in "default_loader 4:2:0", "adjust_hue (uint8)", "encode_jpeg, decoded again":
        assert lines[name]["route"] == "dvpp"
    assert lines["? EncodeJpeg: length"]["route"] == "dvpp"
    assert "antialiasing" in lines["resize down (uint8)"]["note"]
    assert "displaced by" in lines["? affine: pixel centres"]["note"]
    assert "dvpp" not in lines["DataLoader batch"]["route"]
    assert "dvpp" in lines["DataLoader batch, all that DVPP can take"]["route"]
    assert [line["bound"] for name, line in lines.items() if name.startswith("DataLoader")] == [0, 0]
    damaged = lines["? DecodeJpeg: damaged Huffman data"]
    assert damaged["bound"] is None and damaged["note"].startswith("the device ")
    if simulator:  # each file meets a device that the one before has not stopped
        assert re.match("the device has stopped.*Corrupt JPEG", damaged["note"])
        assert lines["? DecodeJpeg: 4:4:0"]["note"] == "the device still works."
    assert "? the remaining questions" not in lines


def test_check_sends_no_damaged_file_unless_asked(capsys, auto, monkeypatch):
    monkeypatch.setattr("torchvision_npu.testing.parity.on_device", list)
    monkeypatch.setattr("torchvision_npu.testing.operator_report.operator_outcomes", lambda device: [])
    assert cli.main(["check"]) == 0
    printed = capsys.readouterr().out
    assert re.findall(r"^\? DecodeJpeg: (\S+)", printed, re.MULTILINE) == ["4:4:0"]
    assert "has stopped" not in printed


def test_check_fails_on_a_breach(capsys, monkeypatch):
    monkeypatch.setattr(parity_questions, "outcomes", lambda damaged_files: [])
    monkeypatch.setitem(table.INTERPOLATIONS, "bilinear", 1)
    assert cli.main(["check"]) == 1
    assert re.search(r"^resize up \(uint8\) +dvpp .* FAILED", capsys.readouterr().out, re.MULTILINE)


def test_bench_times_each_engine_and_says_which_to_use(auto, capsys):
    options = ["--recipe", "eval", "--images", "4", "--rounds", "1", "--workers", "1"]
    with profile() as seen:
        assert cli.main(["bench", str(ROOT / "Data"), *options]) == 0
    printed = capsys.readouterr().out
    assert re.findall(r"^(\w+) +\d+ +[\d.]+x \(.*\) +\d+$", printed, re.M) == [
        "stock",
        "host",
        "dvpp",
        "auto",
    ]
    assert re.search("^Use ", printed, re.M)
    assert seen.calls("batch", "host") == 2
    assert ("sample", "dvpp", "TORCHVISION_NPU_ENGINE is dvpp", 8) in [row[:4] for row in seen.rows]
    assert "with 1 worker" in str(seen)
    assert len(device_run._devices) == 1 or not simulator  # `auto` and `dvpp` share their streams


@pytest.mark.parametrize(
    ("seconds", "advice"),
    [((9, 3, 2.0, 2.05), "the default"), ((9, 3, 2, 2.5), "ENGINE=dvpp if"), ((9, 1, 2, 2), "ENGINE=host")],
)
def test_bench_advises_the_default_unless_another_is_clearly_quicker(seconds, advice):
    names = "stock", "host", "dvpp", "auto"
    assert advice in bench_engines.advice({n: bench_engines.Times([s], [0]) for n, s in zip(names, seconds)})
