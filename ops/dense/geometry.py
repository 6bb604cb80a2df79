"""Checks the arguments of fc and works out its sizes, for the kernels of every place."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from optest import UsageError

Array = Any
Shape = tuple[int, ...]

DTYPES = tuple(np.dtype(dtype) for dtype in (np.float64, np.float32, np.float16, ml_dtypes.bfloat16))
ATTRS = {"in_num_col_dims": 1, "activation_type": ""}


class Geometry(NamedTuple):
    """One valid call: a [rows, depth] matrix times a [depth, width] one."""

    dtype: np.dtype
    rows: int
    depth: int
    width: int
    output_shape: Shape
    relu: bool


def fc_geometry(
    input: Array, w: Array, bias: Array | None, in_num_col_dims: int, activation_type: str
) -> Geometry:
    """The geometry of a call, or a `UsageError` that names the bad argument."""
    if not isinstance(in_num_col_dims, (int, np.integer)) or isinstance(in_num_col_dims, bool):
        raise UsageError(f"fc needs in_num_col_dims to be an integer, but got {in_num_col_dims=}.")
    if not isinstance(activation_type, str) or activation_type not in ("", "relu"):
        raise UsageError(f"fc needs activation_type to be '' or 'relu', but got {activation_type=}.")
    geometry = _geometry(input.shape, input.dtype, w.shape, int(in_num_col_dims), activation_type == "relu")
    for name, array in (("w", w), ("bias", bias)):
        if array is not None and array.dtype != geometry.dtype:
            raise UsageError(
                f"fc needs {name} in the dtype of input, {geometry.dtype}, but its dtype is {array.dtype}."
            )
    if bias is not None and bias.shape not in ((geometry.width,), (1, geometry.width)):
        raise UsageError(
            f"fc needs bias of shape ({geometry.width},) or (1, {geometry.width}) for w of shape {w.shape}, "
            f"but its shape is {bias.shape}."
        )
    return geometry


def check_needs_grad(op_type: str, needs_grad: Sequence[bool], *inputs: Array | None) -> None:
    """Raise a `UsageError` unless there is a flag for each input. That of an absent last one is optional."""
    fewest = len(inputs) - (inputs[-1] is None)
    if not isinstance(needs_grad, (tuple, list)) or not fewest <= len(needs_grad) <= len(inputs):
        raise UsageError(f"{op_type} needs a flag for each of its {fewest} inputs, but got {needs_grad=}.")


@lru_cache(maxsize=1024)
def _geometry(shape: Shape, dtype: np.dtype, w_shape: Shape, in_num_col_dims: int, relu: bool) -> Geometry:
    if dtype not in DTYPES:
        raise UsageError(
            f"fc takes input in float64, float32, float16 or bfloat16, but its dtype is {dtype}."
        )
    if len(shape) < 2:
        raise UsageError(f"fc needs input to have at least 2 dimensions, but its shape is {shape}.")
    if len(w_shape) != 2:
        raise UsageError(f"fc needs w to have 2 dimensions, but its shape is {w_shape}.")
    if not 0 < in_num_col_dims < len(shape):
        raise UsageError(
            f"fc needs in_num_col_dims from 1 to {len(shape) - 1} for input of shape {shape}, "
            f"but got {in_num_col_dims=}."
        )
    leading, depth = shape[:in_num_col_dims], prod(shape[in_num_col_dims:])
    if depth != w_shape[0]:
        raise UsageError(
            f"fc flattens input of shape {shape} at {in_num_col_dims=} to {depth} columns, "
            f"so w needs {depth} rows, but its shape is {w_shape}."
        )
    return Geometry(dtype, prod(leading), depth, w_shape[1], (*leading, w_shape[1]), relu)
