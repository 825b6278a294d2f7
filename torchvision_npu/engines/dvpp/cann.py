"""CANN's libraries, and the C signature of everything that is called in them."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int, c_int32, c_int64, c_uint32, c_uint64, c_void_p
from functools import cache
from typing import Any


class IntArray(c_void_p):
    """`aclIntArray *`"""


class FloatArray(c_void_p):
    """`aclFloatArray *`"""


_BOX = (c_uint32, c_uint32, c_uint32, c_uint32)  # top, left, height, width
_MODE = c_uint32

# The parameters of acldvpp<name>GetWorkspaceSize that lie between the input tensor and the output tensor.
OPERATORS: dict[str, tuple[Any, ...]] = {
    "AdjustBrightness": (c_float,),
    "AdjustContrast": (c_float,),
    "AdjustHue": (c_float,),
    "AdjustSaturation": (c_float,),
    "AdjustSharpness": (c_float,),
    "AutoContrast": (FloatArray, IntArray),  # cutoff, ignore
    "Crop": _BOX,
    "CropAndResize": (*_BOX, IntArray, _MODE),  # size, interpolation
    "DecodeJpeg": (c_uint32, c_bool),  # channels, tryRecoverTruncated
    "EncodeJpeg": (c_uint32,),  # quality
    "Equalize": (),
    "Erase": (*_BOX, FloatArray),  # value
    "GaussianBlur": (IntArray, FloatArray, _MODE),  # kernel size, sigma, padding
    "HorizontalFlip": (),
    "ImgToTensor": (),
    "Invert": (),
    "Normalize": (FloatArray, FloatArray),  # mean, std
    "Pad": (IntArray, _MODE, FloatArray),  # sides, padding, fill
    "Posterize": (c_int32,),  # bits
    "Resize": (_MODE,),  # interpolation
    "RgbToGrayscale": (c_uint32,),  # output channels
    # angle, interpolation, expand, centre, padding, fill
    "Rotate": (c_float, _MODE, c_bool, IntArray, _MODE, FloatArray),
    "Solarize": (FloatArray,),  # lowest and highest level
    "VerticalFlip": (),
    "WarpAffine": (FloatArray, _MODE, _MODE, FloatArray),  # matrix, interpolation, padding, fill
    "WarpPerspective": (FloatArray, _MODE, _MODE, FloatArray),
}

_DIMS = POINTER(c_int64)


def _declare(library: ctypes.CDLL, name: str, result: Any, *parameters: Any) -> Any:
    function = library[name]
    function.restype, function.argtypes = result, parameters
    return function


def declare_operator(library: ctypes.CDLL, name: str) -> tuple[Any, Any]:
    """The two phases: planning, which checks the arguments, and launching."""
    parameters = (c_void_p, *OPERATORS[name], c_void_p, POINTER(c_uint64), POINTER(c_void_p))
    return (
        _declare(library, f"acldvpp{name}GetWorkspaceSize", c_int32, *parameters),
        _declare(library, f"acldvpp{name}", c_int32, c_void_p, c_uint64, c_void_p, c_void_p),
    )


def _open_operators() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libacl_dvpp_op.so")
    except OSError as error:
        if "undefined symbol" not in str(error):
            raise
    # ctypes binds at once, and some releases do not name this dependency.
    ctypes.CDLL("libdvpp_op_base.so", ctypes.RTLD_GLOBAL)
    return ctypes.CDLL("libacl_dvpp_op.so")


class Libraries:
    """Loaded by bare name, as `set_env.sh` arranges: a search could find CANN's link-time dummies."""

    def __init__(self) -> None:
        acl = ctypes.CDLL("libascendcl.so")
        base = ctypes.CDLL("libnnopbase.so", ctypes.RTLD_GLOBAL)
        self.dvpp = _open_operators()

        self.recent_error = _declare(acl, "aclGetRecentErrMsg", c_char_p)
        self.chip_name = _declare(acl, "aclrtGetSocName", c_char_p)
        # shape, dtype, strides, offset, format, storage shape, address
        tensor = (_DIMS, c_uint64, c_int, _DIMS, c_int64, c_int, _DIMS, c_uint64, c_void_p)
        self.create_tensor = _declare(base, "aclCreateTensor", c_void_p, *tensor)
        self.create_ints = _declare(base, "aclCreateIntArray", IntArray, _DIMS, c_uint64)
        self.create_floats = _declare(base, "aclCreateFloatArray", FloatArray, POINTER(c_float), c_uint64)
        self.destroy_tensor = _declare(base, "aclDestroyTensor", c_int32, c_void_p)
        self.destroy_ints = _declare(base, "aclDestroyIntArray", c_int32, IntArray)
        self.destroy_floats = _declare(base, "aclDestroyFloatArray", c_int32, FloatArray)
        self.view_shape = _declare(
            base, "aclGetViewShape", c_int32, c_void_p, POINTER(_DIMS), POINTER(c_uint64)
        )
        # C++'s delete[], for the array that the function above hands out.
        self.delete_array = _declare(ctypes.CDLL("libstdc++.so.6"), "_ZdaPv", None, c_void_p)
        self.initialise = _declare(self.dvpp, "acldvppInit", c_int32, c_char_p)
        # Older releases have fewer operators.
        self.operators = {
            name: declare_operator(self.dvpp, name)
            for name in OPERATORS
            if hasattr(self.dvpp, f"acldvpp{name}")
        }


@cache
def libraries() -> Libraries:
    """Raises OSError or AttributeError if a library or a basic function is missing. Opens no device."""
    return Libraries()
