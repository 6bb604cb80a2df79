"""bfloat16 carried as uint16 bits."""

import numpy as np
from numpy.typing import ArrayLike

from .dtypes import BFLOAT16, FLOAT32, convert
from .errors import UsageError, unknown_name

_FORMATS = ("NCHW", "NHWC", "AnyLayout")


def convert_float_to_uint16(x: ArrayLike, data_format: str = "NCHW") -> np.ndarray:
    """The bits of `x` rounded to bfloat16, to nearest even. Each element keeps its index in any format."""
    if data_format not in _FORMATS:
        raise unknown_name("data_format", data_format, _FORMATS, "convert_float_to_uint16")
    values = np.asarray(x)
    if values.dtype == np.uint16 or values.dtype.kind in "cOSU":
        raise UsageError(
            f"convert_float_to_uint16 takes real numbers, but x is {values.dtype}. "
            "A uint16 array is bfloat16 bits already: convert it only once."
        )
    return convert(values, BFLOAT16).view(np.uint16)


def convert_uint16_to_float(bits: ArrayLike) -> np.ndarray:
    """The float32 values of bfloat16 bits."""
    words = np.asarray(bits, dtype=np.uint16 if isinstance(bits, list | tuple | int) else None)
    if words.dtype not in (np.dtype(np.uint16), BFLOAT16):
        raise UsageError(f"convert_uint16_to_float takes uint16 bits, but the array is {words.dtype}.")
    return convert(words.view(BFLOAT16), FLOAT32)
