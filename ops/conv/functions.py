"""The operators as plain functions on NumPy or CuPy arrays."""

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import numpy as np

from optest import UsageError, get_operator

from .geometry import Array, Geometry, conv_geometry
from .kernel import ConvKernel
from .registration import KERNELS

_HOST = nullcontext()


def conv2d(input: Array, filter: Array, **attrs: Any) -> Array:
    """The cross-correlation of `input` with `filter`, which is [out, in/groups, height, width].

    The attributes are strides, paddings, padding_algorithm, dilations, groups, data_format,
    exhaustive_search, fuse_relu_before_depthwise_conv, allow_tf32 and use_cudnn.
    """
    return _output("conv2d", input, filter, attrs)


def conv2d_grad(
    grad_out: Array, input: Array, filter: Array, *, needs_grad: Sequence[bool] = (True, True), **attrs: Any
) -> tuple[Array, Array]:
    """The gradients for (input, filter). One that `needs_grad` turns off is not computed, and is None."""
    return _grads("conv2d", grad_out, input, filter, needs_grad, attrs)


def conv2d_double_grad(
    grad_grads: Sequence[Array], grad_out: Array, input: Array, filter: Array, **attrs: Any
) -> tuple[Array, Array, Array]:
    """The gradients of `conv2d_grad` for (grad_out, input, filter).

    `grad_grads` holds a cotangent for each of its two results; None counts as zeros.
    """
    return _double_grads("conv2d", grad_grads, grad_out, input, filter, attrs)


def depthwise_conv2d(input: Array, filter: Array, **attrs: Any) -> Array:
    """`conv2d` under the name for the case where `groups` is the number of input channels."""
    return _output("depthwise_conv2d", input, filter, attrs)


def depthwise_conv2d_grad(
    grad_out: Array, input: Array, filter: Array, *, needs_grad: Sequence[bool] = (True, True), **attrs: Any
) -> tuple[Array, Array]:
    """As `conv2d_grad`."""
    return _grads("depthwise_conv2d", grad_out, input, filter, needs_grad, attrs)


def depthwise_conv2d_double_grad(
    grad_grads: Sequence[Array], grad_out: Array, input: Array, filter: Array, **attrs: Any
) -> tuple[Array, Array, Array]:
    """As `conv2d_double_grad`."""
    return _double_grads("depthwise_conv2d", grad_grads, grad_out, input, filter, attrs)


def _output(op_type: str, input: Array, filter: Array, attrs: dict[str, Any]) -> Array:
    kernel, geometry, device = _prepare(op_type, input, filter, {}, attrs)
    with device:
        return kernel.output(geometry, input, filter)


def _grads(
    op_type: str,
    grad_out: Array,
    input: Array,
    filter: Array,
    needs_grad: Sequence[bool],
    attrs: dict[str, Any],
) -> tuple[Array, Array]:
    _check_pair(op_type, "needs_grad", needs_grad)
    kernel, geometry, device = _prepare(op_type, input, filter, {"grad_out": grad_out}, attrs)
    with device:
        return kernel.grads(geometry, grad_out, input, filter, needs_grad)


def _double_grads(
    op_type: str,
    grad_grads: Sequence[Array],
    grad_out: Array,
    input: Array,
    filter: Array,
    attrs: dict[str, Any],
) -> tuple[Array, Array, Array]:
    _check_pair(op_type, "grad_grads", grad_grads)
    others = {f"grad_grads[{index}]": array for index, array in enumerate(grad_grads) if array is not None}
    kernel, geometry, device = _prepare(op_type, input, filter, {"grad_out": grad_out, **others}, attrs)
    with device:
        return kernel.double_grads(geometry, grad_grads, grad_out, input, filter)


def _prepare(
    op_type: str, input: Array, filter: Array, others: dict[str, Array], attrs: dict[str, Any]
) -> tuple[ConvKernel, Geometry, AbstractContextManager[Any]]:
    """Check a call, and return its kernel, its geometry, and a context that makes its device current."""
    place = _place(op_type, "input", input)
    for name, array in (("filter", filter), *others.items()):
        if _place(op_type, name, array) != place:
            raise UsageError(
                f"{op_type} needs all its arrays in one place, but input is on {place} "
                f"and {name} is on {_place(op_type, name, array)}."
            )
    use_cudnn = attrs.pop("use_cudnn", True)
    if use_cudnn is not True and use_cudnn is not False:
        raise UsageError(f"{op_type} needs use_cudnn to be True or False, but got use_cudnn={use_cudnn!r}.")
    geometry = conv_geometry(op_type, input, filter, attrs)
    return (
        _kernel(op_type, place, geometry.dtype, use_cudnn),
        geometry,
        _HOST if place == "cpu" else input.device,
    )


def _place(op_type: str, name: str, array: Array) -> str:
    if isinstance(array, np.ndarray):
        return "cpu"
    if "cupy" in sys.modules and isinstance(array, sys.modules["cupy"].ndarray):
        return f"cuda:{array.data.device_id}"
    kind = f"{type(array).__module__}.{type(array).__qualname__}".removeprefix("builtins.")
    raise UsageError(f"{op_type} needs {name} to be a NumPy or CuPy array, but its type is {kind}.")


@cache
def _kernel(op_type: str, place: str, dtype: np.dtype, use_cudnn: bool) -> ConvKernel:
    """The registry makes the choice, so that its version limits hold here too."""
    return KERNELS[op_type, get_operator(op_type).kernel(place, dtype, {"use_cudnn": use_cudnn}).library]


def _check_pair(op_type: str, name: str, value: Any) -> None:
    if not isinstance(value, tuple | list) or len(value) != 2:
        found = f"has {len(value)}" if isinstance(value, tuple | list) else f"is a {type(value).__name__}"
        raise UsageError(f"{op_type} needs {name} to hold two items, for input and filter, but it {found}.")
