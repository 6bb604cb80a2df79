"""reshape2 and flatten_contiguous_range. Both return a view of their input wherever its strides allow one."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from optest import ArraySpec, Contract, Slot, UsageError, register_kernel, register_operator

from ..casting import DTYPES
from ..cuda.arrays import Array, check_one_place
from ..cuda.capture import capture_safe
from .shapes import Shape, flattened_shape, requested_shape

__all__ = ["flatten_contiguous_range", "flatten_contiguous_range_grad", "reshape2", "reshape2_grad"]

_FLATTEN = "flatten_contiguous_range"


def reshape2(x: Array, shape: Any) -> tuple[Array, Array]:
    """Out and XShape, which has shape `(0, *x.shape)` and no data.

    `shape` is a list of sizes, each a number or an array of one integer, or an array of sizes. A 0 copies
    the size of that axis of `x`, and one -1 takes what is left.
    """
    check_one_place("reshape2", x=x)
    return _with_xshape(x, requested_shape(x.shape, shape))


def reshape2_grad(grad_out: Array, x: Array) -> Array:
    """The cotangent of Out, in the shape of `x`. `grad_out` may be the pair for Out and XShape."""
    return _gradient("reshape2", grad_out, x)


def flatten_contiguous_range(x: Array, start_axis: int = 1, stop_axis: int = 1) -> tuple[Array, Array]:
    """Out, with the axes from `start_axis` to `stop_axis`, both included, made one; and XShape."""
    check_one_place(_FLATTEN, x=x)
    return _with_xshape(x, flattened_shape(x.shape, start_axis, stop_axis))


def flatten_contiguous_range_grad(grad_out: Array, x: Array) -> Array:
    """The cotangent of Out, in the shape of `x`. `grad_out` may be the pair for Out and XShape."""
    return _gradient(_FLATTEN, grad_out, x)


def _with_xshape(x: Array, shape: Shape) -> tuple[Array, Array]:
    out = _reshaped(x, shape)
    # An empty view has the dtype and the device of x by construction.
    return out, out[None][:0].reshape((0, *x.shape))


def _reshaped(x: Array, shape: Shape) -> Array:
    if isinstance(x, np.ndarray | np.generic):
        return np.asarray(x).reshape(shape)
    with capture_safe(x):
        # CuPy has no kernel that copies float8, so narrow types move as integers.
        return x.view(f"u{x.itemsize}").reshape(shape).view(x.dtype) if x.itemsize < 4 else x.reshape(shape)


def _gradient(op_type: str, grad_out: Any, x: Array) -> Array:
    grad_out = grad_out[0] if isinstance(grad_out, tuple) and len(grad_out) == 2 else grad_out
    check_one_place(op_type, grad_out=grad_out, x=x)
    if (grad_out.size, grad_out.dtype) != (x.size, x.dtype):
        raise UsageError(
            f"{op_type} needs grad_out to be {x.size} elements of {x.dtype}, as x is, "
            f"but it is {grad_out.size} of {grad_out.dtype}."
        )
    return _reshaped(grad_out, x.shape)


def _chosen_shape(shape_input: Array | None, shape_tensor: Sequence[Array] | None, shape: Any) -> Any:
    return shape_tensor or (shape if shape_input is None else shape_input)


def _specs(x: Array, shape: Shape) -> list[ArraySpec]:
    return [ArraySpec(shape, x.dtype), ArraySpec((0, *x.shape), x.dtype)]


register_operator(
    "reshape2",
    inputs=["X", Slot("Shape", optional=True), Slot("ShapeTensor", optional=True, many=True)],
    outputs=["Out", "XShape"],
    attrs={"shape": None},
    infer=lambda x, sizes, tensors, shape: _specs(
        x, requested_shape(x.shape, _chosen_shape(sizes, tensors, shape))
    ),
)
register_operator(
    _FLATTEN,
    inputs=["X"],
    outputs=["Out", "XShape"],
    attrs={"start_axis": 1, "stop_axis": 1},
    infer=lambda x, **axes: _specs(x, flattened_shape(x.shape, **axes)),
)
_EXACT = Contract(deterministic=True, subnormals=True)
for _place in ("cpu", "cuda"):
    register_kernel(
        "reshape2",
        place=_place,
        dtypes=DTYPES,
        forward=lambda x, sizes, tensors, shape: reshape2(x, _chosen_shape(sizes, tensors, shape)),
        backward=lambda grad_out, x, sizes, tensors, shape: (reshape2_grad(grad_out, x), None, None),
        contract=_EXACT,
    )
    register_kernel(
        _FLATTEN,
        place=_place,
        dtypes=DTYPES,
        forward=flatten_contiguous_range,
        backward=lambda grad_out, x, **axes: (flatten_contiguous_range_grad(grad_out, x),),
        contract=_EXACT,
    )
