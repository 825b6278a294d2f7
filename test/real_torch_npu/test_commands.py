"""The commands that a user runs first on an Ascend host."""

import json
import os
import re
import subprocess
import sys

import torch_npu
from support import ROOT


def command(*arguments, engine="auto"):
    environment = os.environ | {"TORCHVISION_NPU_ENGINE": engine}
    line = [sys.executable, "-m", "torchvision_npu", *map(str, arguments)]
    done = subprocess.run(line, capture_output=True, text=True, env=environment, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_doctor_finds_the_wheel_and_chooses_dvpp():
    facts = dict(re.findall(r"^(\S.*?)  +(.*)$", command("doctor"), re.MULTILINE))
    assert (facts["torch_npu"], facts["NPUs"], facts["chip"]) == (torch_npu.__version__, "2", "Ascend910B4")
    assert facts["engine"] == "dvpp"


def test_check_is_within_its_bounds_on_dvpp_and_the_native_operators():
    report = json.loads(command("check", "--json"))
    assert (report["engine"], report["passed"]) == ("dvpp", True)
    routes = {outcome["route"] for outcome in report["outcomes"] if outcome["bound"] is not None}
    assert {"dvpp", "ascend"} <= routes


def test_demo_decodes_on_dvpp_and_matches_stock(tmp_path):
    output = command("demo", ROOT / "Data", "--output", tmp_path / "sheet.png", engine="dvpp")
    assert re.search(r"^decode +dvpp +512 ", output, re.MULTILINE), output
    assert "Samples match: identical" in output and (tmp_path / "sheet.png").exists()
