"""All eight operators through the checker, as far as a machine without an NPU reaches them."""

import math
from dataclasses import replace

import pytest
import torch

import torchvision_npu
from torchvision_npu.ops import _swiglu_kernels
from torchvision_npu.testing import check_operator
from torchvision_npu.testing.operator_catalogue import DETECTION, FUSED
from torchvision_npu.testing.operator_report import operator_outcomes

DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", DETECTION, ids=lambda case: case.name)
def test_detection_operators_decomposed(case, device):
    ran = set()
    decompositions = {
        operator: lambda *args, it=operator, kernel=kernel: ran.add(it.name()) or kernel(*args)
        for operator, kernel in case.decompositions.items()
    }
    check_operator(replace(case, modes=["decomposed"], decompositions=decompositions), device)
    backward = set() if case.name == "nms" else {f"torchvision::_{case.name}_backward"}
    assert ran == {f"torchvision::{case.name}", *backward}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", FUSED, ids=lambda case: case.name)
def test_fused_operators(case, device):
    with torchvision_npu.profile() as profile:
        check_operator(case, device)
    assert {row[:3] for row in profile.rows} == {(case.name + end, "torch", "") for end in ("", "_backward")}


def test_outcomes():
    outcomes = list(operator_outcomes("cpu"))
    assert [outcome.name for outcome in outcomes] == [case.name for case in DETECTION + FUSED]
    assert len(outcomes) == 8
    assert all(outcome.passed and outcome.route == "torch" and outcome.bound == 1e-5 for outcome in outcomes)


def test_an_operator_that_raises_is_a_failed_outcome(monkeypatch):
    monkeypatch.setattr(_swiglu_kernels, "chunks", None)
    (failed,) = (outcome for outcome in operator_outcomes("cpu") if not outcome.passed)
    assert (failed.name, failed.difference) == ("swiglu_group", math.inf)
    assert failed.note.startswith("TypeError")
