"""fc on NumPy or CuPy arrays, through BLAS or cuBLAS. Half types are summed in float32 and rounded once."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from optest import UsageError

from ..conv.geometry import check_like
from ..cuda.capture import capture_safe
from .geometry import Array, Geometry, check_needs_grad, fc_geometry


@np.errstate(all="ignore")
def fc(
    input: Array, w: Array, bias: Array | None = None, *, in_num_col_dims: int = 1, activation_type: str = ""
) -> Array:
    """`input`, flattened to a matrix at `in_num_col_dims`, times `w`, plus `bias`; then the activation."""
    arrays = _array_library(input, w=w, bias=bias)
    geometry = fc_geometry(input, w, bias, in_num_col_dims, activation_type)
    with capture_safe(input):
        result = _affine(geometry, input, w, bias)
        if geometry.relu:
            result = arrays.where(result <= 0, result.dtype.type(0), result)
        return _rounded(geometry, result, geometry.output_shape)


@np.errstate(all="ignore")
def fc_grad(
    grad_out: Array,
    input: Array,
    w: Array,
    bias: Array | None = None,
    *,
    in_num_col_dims: int = 1,
    activation_type: str = "",
    needs_grad: Sequence[bool] = (True, True, True),
    out: Array | None = None,
) -> tuple[Array | None, Array | None, Array | None]:
    """The gradients of input, w and bias. With a relu, pass the forward's result as `out` to reuse it."""
    arrays = _array_library(input, grad_out=grad_out, w=w, bias=bias, out=out)
    geometry = fc_geometry(input, w, bias, in_num_col_dims, activation_type)
    check_like("fc", "grad_out", grad_out, geometry.output_shape, geometry.dtype)
    check_needs_grad("fc", needs_grad, input, w, bias)
    if geometry.relu and out is not None:
        check_like("fc", "out", out, geometry.output_shape, geometry.dtype)
    rows, depth, width = geometry.rows, geometry.depth, geometry.width
    with capture_safe(input):
        grad = _wide(grad_out, rows, width)
        if geometry.relu:
            result = _affine(geometry, input, w, bias) if out is None else _wide(out, rows, width)
            grad = arrays.where(result <= 0, grad.dtype.type(0), grad)
        grad_input = grad_w = grad_bias = None
        if needs_grad[0]:
            grad_input = _rounded(geometry, grad.dot(_wide(w, depth, width).T), input.shape)
        if needs_grad[1]:
            grad_w = _rounded(geometry, _wide(input, rows, depth).T.dot(grad), w.shape)
        if bias is not None and needs_grad[2]:
            grad_bias = _rounded(geometry, grad.sum(axis=0), bias.shape)
    return grad_input, grad_w, grad_bias


def _affine(geometry: Geometry, input: Array, w: Array, bias: Array | None) -> Array:
    result = _wide(input, geometry.rows, geometry.depth).dot(_wide(w, geometry.depth, geometry.width))
    if bias is not None:
        result += _wide(bias, 1, geometry.width)
    return result


def _wide(array: Array, rows: int, columns: int) -> Array:
    dtype = np.float64 if array.dtype == np.float64 else np.float32
    return array.astype(dtype, copy=False).reshape(rows, columns)


def _rounded(geometry: Geometry, matrix: Array, shape: tuple[int, ...]) -> Array:
    return matrix.astype(geometry.dtype, copy=False).reshape(shape)


def _array_library(input: Array, **others: Array | None) -> Any:
    """NumPy or CuPy: the one that owns all of the arrays."""
    arrays: Any = np if isinstance(input, np.ndarray) else sys.modules.get("cupy")
    if arrays is None or not isinstance(input, arrays.ndarray):
        raise UsageError(f"fc takes NumPy or CuPy arrays, but input is of type {_type_name(input)}.")
    for name, array in others.items():
        if not isinstance(array, arrays.ndarray) and (array is not None or name in ("grad_out", "w")):
            raise UsageError(
                f"fc needs {name} to be of the type of input, {_type_name(input)}, "
                f"but it is of type {_type_name(array)}."
            )
    return arrays


def _type_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")
