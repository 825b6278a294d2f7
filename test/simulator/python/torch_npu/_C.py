"""The part of torch_npu's extension module that names the chip, and restarts it."""

from npu_simulator._runtime import runtime

# The first matching prefix counts.
_SOC_VERSIONS = {
    "Ascend910B1": 220,
    "Ascend910B2C": 222,
    "Ascend910B2": 221,
    "Ascend910B3": 223,
    "Ascend910B4-1": 225,
    "Ascend910B4": 224,
    "Ascend910_93": 250,
    "Ascend910": 100,
    "Ascend310P": 200,
    "Ascend310B": 240,
    "Ascend950": 260,
}


def _npu_get_soc_version() -> int:
    chip = runtime.sim_chip_name().decode()
    return next((version for prefix, version in _SOC_VERSIONS.items() if chip.startswith(prefix)), -1)


def _npu_restart_device(device: int) -> None:
    runtime.sim_restart_device(device)
