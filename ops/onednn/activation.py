"""relu and its gradient, in the format of their input."""

from typing import Any

from ..conv.geometry import check_like
from .array import OneDNNArray, elementwise, operand
from .descriptors import Descriptor
from .library import Handle, api, engine
from .primitives import Primitive, Role, cached

_RELU, _BINARY_MAX = 0x20, 0x1FFF2


def relu(x: Any) -> OneDNNArray:
    """max(x, 0). A NaN stays a NaN."""
    x = operand("relu", "x", x)
    return elementwise("relu", _forward, x, x, x)


def relu_grad(grad_out: Any, x: Any) -> OneDNNArray:
    """`grad_out` times 0 where x <= 0, and times 1 elsewhere. So an infinity there becomes a NaN."""
    grad_out, x = operand("relu", "grad_out", grad_out), operand("relu", "x", x)
    check_like("relu", "grad_out", grad_out, x.shape, x.dtype)
    return elementwise("relu", _backward, x, grad_out)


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
