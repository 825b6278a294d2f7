"""A checkpoint may hold any function that we replace, taken before or after, and must open anywhere."""

from support import python

SAVE = """
    import pickle, sys, torch, torchvision.transforms.v2
    import PIL.JpegImagePlugin, PIL.PngImagePlugin, PIL.WebPImagePlugin

    def functions():
        found = {}
        for name, module in list(sys.modules.items()):
            if name.partition(".")[0] in ("PIL", "torch", "torchvision") and type(module) is type(sys):
                for key, value in list(vars(module).items()):
                    found[f"{name}:{key}"] = value
                    if issubclass(type(value), type) and value.__module__ == name:
                        for inner in dir(value):
                            found[f"{name}:{key}.{inner}"] = getattr(value, inner, None)
        return found

    def pickles(function):
        try:
            return type(function) is type(pickles) and pickle.dumps(function)
        except (pickle.PicklingError, AttributeError):
            return False

    early = {name: function for name, function in functions().items() if pickles(function)}
    import torchvision_npu
    torchvision.set_image_backend("npu")
    late = functions()
    held = {name: (early[name], late[name]) for name in early if late[name] is not early[name]}
    assert {"PIL.Image:fromarray", "PIL.Image:Image.crop", "PIL.PngImagePlugin:PngImageFile.load"} < set(held)
    for protocol in 2, 5:
        data = pickle.dumps(held, protocol)
        assert pickle.loads(data) == held
        open(f"{protocol}.pkl", "wb").write(data)
    torchvision_npu.unpatch()
    assert all(b"__self__" not in pickle.dumps(function) for function, _ in held.values())
"""
OPEN = """
    import pickle, pkgutil, sys
    sys.modules["torchvision_npu"] = None
    for protocol in 2, 5:
        for name, pair in pickle.load(open(f"{protocol}.pkl", "rb")).items():
            assert pair == (pkgutil.resolve_name(name),) * 2, name
"""


def test_every_replaced_function_opens_without_the_package(tmp_path):
    python(SAVE, cwd=tmp_path)
    python(OPEN, cwd=tmp_path)
