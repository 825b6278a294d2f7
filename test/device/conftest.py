from importlib.util import find_spec

if find_spec("torch_npu"):
    from device.loaders import folder, odd_folder  # noqa: F401
    from device.npu import auto, dvpp, fast  # noqa: F401

    import torchvision_npu.ops  # noqa: F401  (loads DrivingSDK, which must precede all NPU work)
