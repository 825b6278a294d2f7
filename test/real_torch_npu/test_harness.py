"""The wheel is the real one, and the simulated device beneath it still catches mistakes."""

from importlib import metadata

import npu_simulator as simulator
import torch
import torch_npu


def violation_kinds():
    return {violation.partition(":")[0] for violation in simulator.violations()}


def test_torch_npu_is_the_installed_wheel():
    assert torch_npu.__file__ == str(metadata.distribution("torch_npu").locate_file("torch_npu/__init__.py"))


def test_a_training_step_equals_the_cpus_and_never_waits():
    def gradient(device):
        torch.manual_seed(0)
        layers = torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.ReLU()
        model, images = torch.nn.Sequential(*layers).to(device), torch.rand(2, 3, 8, 8).to(device)
        simulator.reset()
        model(images.flip(3)).square().mean().backward()
        assert not simulator.counters().synchronizations
        return model[0].weight.grad.cpu(), model[1].running_mean.cpu()

    torch.testing.assert_close(gradient("npu"), gradient("cpu"))


def test_a_read_on_a_stream_that_has_not_waited_is_caught():
    side = torch.npu.Stream()
    for waits in True, False:
        ones = torch.ones(4, device="npu")
        if waits:
            side.wait_stream(torch.npu.current_stream())
        with torch.npu.stream(side):
            ones.sum()
        assert violation_kinds() == (set() if waits else {"unordered"})


def test_memory_that_is_reused_while_another_stream_reads_it_is_caught():
    side = torch.npu.Stream()
    for records in True, False:
        ones = torch.ones(4, device="npu")
        side.wait_stream(torch.npu.current_stream())
        with torch.npu.stream(side):
            ones.sum()
        if records:
            ones.record_stream(side)
        del ones
        torch.zeros(4, device="npu")
        assert violation_kinds() == (set() if records else {"unordered"})


def test_a_write_to_pinned_memory_during_its_upload_is_caught():
    pinned = torch.ones(4).pin_memory()
    pinned.npu(non_blocking=True)
    assert torch.npu.current_stream().npu_stream  # the copy has now left torch_npu's task queue
    pinned.zero_()
    assert violation_kinds() == {"pinned memory changed"}
