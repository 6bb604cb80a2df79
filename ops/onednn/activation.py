"""relu and its gradient, in the format of their input."""

from functools import cache
from typing import Any

import numpy as np

from ..conv.geometry import check_like
from .array import OneDNNArray, asarray, elementwise, operand
from .descriptors import Descriptor
from .library import Handle, api, engine
from .primitives import Primitive, Role, cached

_RELU, _BINARY_MAX = 0x20, 0x1FFF2


def relu(x: Any) -> OneDNNArray:
    """max(x, 0). A NaN stays a NaN."""
    x = operand("relu", "x", x)
    return elementwise("relu", _forward, x, x, x)


def relu_grad(grad_out: Any, x: Any) -> OneDNNArray:
    """0 where x <= 0, and `grad_out` elsewhere."""
    grad_out, x = operand("relu", "grad_out", grad_out), operand("relu", "x", x)
    check_like("relu", "grad_out", grad_out, x.shape, x.dtype)
    result = elementwise("relu", _backward, x, grad_out)
    if not _holds_nan(result.memory):
        return result
    # oneDNN multiplies by 0, which makes NaN of a cotangent that is not finite, and 3.2 has no select.
    with np.errstate(invalid="ignore"):
        selected = np.where(np.asarray(x) <= 0, x.dtype.type(0), np.asarray(grad_out))
    return asarray(selected).converted(result.descriptor)


def _holds_nan(values: np.ndarray) -> bool:
    """As an integer a NaN is above the infinity of its sign, and NumPy's integer max is vectorised."""
    return any(values.view(bits.dtype).max(initial=0) > bits for bits in _infinities(values.dtype))


@cache
def _infinities(dtype: np.dtype) -> tuple[np.integer, np.integer]:
    return dtype.type(np.inf).view(f"i{dtype.itemsize}"), dtype.type(-np.inf).view(f"u{dtype.itemsize}")


@cached
def _forward(vector: Descriptor) -> Primitive:
    # oneDNN's relu turns NaN into 0, but its max gives the second operand for a NaN. So this computes
    # max(relu(max(x, x)), x), in one pass: only the binary primitive fuses the other two steps.
    post_ops = Handle("post_ops", "post_ops_create")
    api().post_ops_append_eltwise(post_ops, _RELU, 0, 0)
    api().post_ops_append_binary(post_ops, _BINARY_MAX, vector.handle)
    inputs = [Role.SRC, Role.SRC_1, Role.SECOND_POST_OP_SRC_1]
    return Primitive("binary", inputs, [Role.DST], [engine(), _BINARY_MAX, vector, vector, vector], post_ops)


@cached
def _backward(vector: Descriptor) -> Primitive:
    arguments = [engine(), _RELU, vector, vector, vector, 0, 0, None]
    return Primitive("eltwise_backward", [Role.SRC, Role.DIFF_DST], [Role.DIFF_SRC], arguments)
