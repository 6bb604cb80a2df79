"""Every value of a small type."""

import numpy as np

from ..numerics.arrays import Values, dtype_of
from ..numerics.errors import UsageError


def every_value(args: Values) -> Values:
    """`args` with its one array replaced by all the values of its dtype, each at the index of its bits."""
    arrays = [arg for arg in args if arg is not None]
    if len(arrays) != 1 or arrays[0].itemsize > 2 or dtype_of(arrays[0]).kind == "b":
        listed = ", ".join(dtype_of(arg).name for arg in arrays)
        raise UsageError(f"exhaustive=True needs one input of 8 or 16 bits, but the inputs are {listed}.")
    size = arrays[0].itemsize
    values = np.arange(256**size, dtype=f"u{size}").view(dtype_of(arrays[0]))
    return [None if arg is None else values for arg in args]
