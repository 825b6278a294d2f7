"""`make test-torch-npu` runs this folder, and some of the device tests, on the real torch_npu."""

import os

import pytest

IS_REAL = "NPU_SIMULATOR_REAL_TORCH_NPU" in os.environ
collect_ignore_glob = [] if IS_REAL else ["*"]

# Device tests that hold on the stand-in only. One that starts to pass has to leave the list.
STAND_IN_ONLY = {
    **{
        f"test_a_move_builds_it_on_the_device[channels last-{mode}]": "torch_npu refuses it, on stock too"
        for mode in ("enable_grad", "inference_mode")
    },
    "test_chunks_bound_the_memory": "memory is counted by the caching allocator's large blocks",
    "test_a_move_on_an_external_stream": "this release has no ExternalStream",
}


def pytest_collection_modifyitems(items):
    for item in items if IS_REAL else []:
        if reason := STAND_IN_ONLY.get(item.name) or STAND_IN_ONLY.get(item.originalname):
            item.add_marker(pytest.mark.xfail(reason=reason, strict=True))
