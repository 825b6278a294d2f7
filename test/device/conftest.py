from importlib.util import find_spec

if find_spec("torch_npu"):
    from device.support import dvpp, fast  # noqa: F401
