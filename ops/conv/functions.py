"""The operators as plain functions on NumPy or CuPy arrays."""

from collections.abc import Sequence
from typing import Any

from .dispatch import dispatch, products
from .geometry import Array
from .kernel import ConvKernel, check_pair


def conv2d(input: Array, filter: Array, **attrs: Any) -> Array:
    """The cross-correlation of `input` with `filter`, which is [out, in/groups, height, width].

    The attributes are strides, paddings, padding_algorithm, dilations, groups, data_format,
    exhaustive_search, fuse_relu_before_depthwise_conv, allow_tf32 and use_cudnn.
    """
    return products("conv2d", (input, filter), attrs)["output"]


def conv2d_grad(
    grad_out: Array, input: Array, filter: Array, *, needs_grad: Sequence[bool] = (True, True), **attrs: Any
) -> tuple[Array, Array]:
    """The gradients for (input, filter). One that `needs_grad` turns off is not computed, and is None."""
    grads = products("conv2d", (input, filter, grad_out), attrs, needs_grad)
    return grads.get("input"), grads.get("filter")


def conv2d_double_grad(
    grad_grads: Sequence[Array], grad_out: Array, input: Array, filter: Array, **attrs: Any
) -> tuple[Array, Array, Array]:
    """The gradients of `conv2d_grad` for (grad_out, input, filter).

    `grad_grads` holds a cotangent for each of its two results; None counts as zeros.
    """
    return _double_grads("conv2d", grad_grads, grad_out, input, filter, attrs)


def depthwise_conv2d(input: Array, filter: Array, **attrs: Any) -> Array:
    """`conv2d` under the name for the case where `groups` is the number of input channels."""
    return products("depthwise_conv2d", (input, filter), attrs)["output"]


def depthwise_conv2d_grad(
    grad_out: Array, input: Array, filter: Array, *, needs_grad: Sequence[bool] = (True, True), **attrs: Any
) -> tuple[Array, Array]:
    """As `conv2d_grad`."""
    grads = products("depthwise_conv2d", (input, filter, grad_out), attrs, needs_grad)
    return grads.get("input"), grads.get("filter")


def depthwise_conv2d_double_grad(
    grad_grads: Sequence[Array], grad_out: Array, input: Array, filter: Array, **attrs: Any
) -> tuple[Array, Array, Array]:
    """As `conv2d_double_grad`."""
    return _double_grads("depthwise_conv2d", grad_grads, grad_out, input, filter, attrs)


def _double_grads(
    op_type: str,
    grad_grads: Sequence[Array],
    grad_out: Array,
    input: Array,
    filter: Array,
    attrs: dict[str, Any],
) -> tuple[Array, Array, Array]:
    check_pair(op_type, "grad_grads", grad_grads)
    return dispatch(op_type, ConvKernel.double_grads, attrs, (input, filter, grad_out, *grad_grads))
