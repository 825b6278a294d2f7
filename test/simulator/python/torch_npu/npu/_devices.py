import torch
from npu_simulator._runtime import check, runtime


def index_of(device) -> int:
    """Takes an index, a name, a torch.device, or None for the current device."""
    if isinstance(device, (str, torch.device)):
        device = torch.device(device)
        if device.type != "npu":
            raise ValueError(f"Expected a npu device, but got: {device}")
        device = device.index
    if device is None:
        return runtime.sim_current_device()
    if not 0 <= device < device_count():
        raise RuntimeError(f"invalid device npu:{device}: there are {device_count()} devices")
    return device


def is_available() -> bool:
    return device_count() > 0


def device_count() -> int:
    return runtime.sim_device_count()


def get_device_name(device_name=None) -> str:
    return runtime.sim_chip_name().decode()


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def is_initialized() -> bool:
    return runtime.sim_initialized()


def _is_in_bad_fork() -> bool:
    return runtime.sim_in_bad_fork()


def init() -> None:
    check(runtime.sim_use_device())


_lazy_init = init


def current_device() -> int:
    init()
    return runtime.sim_current_device()


def set_device(device) -> None:
    if isinstance(device, int) and device < 0:
        return
    init()
    check(runtime.sim_set_device(index_of(device)))


def synchronize(device=None) -> None:
    check(runtime.sim_synchronize_device(index_of(device)))


class device:
    """Makes a device current inside a `with` block. As in torch_npu 2.5 to 2.9, -1 leaves on device 0."""

    def __init__(self, device):
        self.idx = device if isinstance(device, int) else index_of(device)
        self.prev_idx = 0

    def __enter__(self):
        if self.idx >= 0:
            self.prev_idx = current_device()
            set_device(self.idx)

    def __exit__(self, *exception):
        set_device(self.prev_idx)
