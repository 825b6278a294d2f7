"""Both devices draw from one generator."""

import torch


def manual_seed(seed: int) -> None:
    torch.ops.npu_simulator.generator().manual_seed(seed)


manual_seed_all = manual_seed


def get_rng_state(device="npu") -> torch.Tensor:
    return torch.ops.npu_simulator.generator().get_state()


def set_rng_state(new_state: torch.Tensor, device="npu") -> None:
    torch.ops.npu_simulator.generator().set_state(new_state)
