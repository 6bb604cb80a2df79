"""fc and its gradients, through oneDNN's inner product."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from ..conv.geometry import check_like
from ..dense.geometry import Geometry, check_needs_grad, fc_geometry
from . import gemm
from .activation import relu, relu_grad
from .array import OneDNNArray, asarray, operand, run, zeros
from .descriptors import Descriptor, any_format, ordered, row_major
from .library import engine, requiring_support
from .primitives import FORWARD_TRAINING, Primitive, Role, cached, first_fast

# Blocking the weights costs about as much as it saves in a product with this many rows.
_ROWS_THAT_REPAY_BLOCKING = 1024
# Weights with fewer elements than this are quick to convert, whatever the input's size.
_SMALL_WEIGHTS = 1 << 16
# A half-precision weight gradient passes through a float32 copy, which dominates if it outgrows the cache
# and sums few rows.
_WEIGHTS_IN_CACHE, _FEW_ROWS = 1 << 19, 128


def fc(
    input: Any, w: Any, bias: Any = None, *, in_num_col_dims: int = 1, activation_type: str = ""
) -> OneDNNArray:
    """`input`, flattened to a matrix at `in_num_col_dims`, times `w`, plus `bias`; then the activation."""
    plain = gemm.plain(input, w, bias)
    input, w, bias = plain or _operands(input, w, bias)
    geometry = fc_geometry(input, w, bias, in_num_col_dims, activation_type)
    if plain and gemm.is_short(geometry):
        result = gemm.affine(geometry, input, w, bias)
    else:
        result = _affine(geometry, *_operands(input, w, bias))
    return relu(result) if geometry.relu else result


def fc_grad(
    grad_out: Any,
    input: Any,
    w: Any,
    bias: Any = None,
    *,
    in_num_col_dims: int = 1,
    activation_type: str = "",
    needs_grad: Sequence[bool] = (True, True, True),
    out: Any = None,
) -> tuple[OneDNNArray | None, ...]:
    """The gradients of input, w and bias. With a relu, pass the forward's result as `out` to reuse it."""
    given, plain = (input, w, bias), gemm.plain(grad_out, input, w, bias)
    grad_out, input, w, bias = plain or (operand("fc", "grad_out", grad_out), *_operands(input, w, bias))
    geometry = fc_geometry(input, w, bias, in_num_col_dims, activation_type)
    check_like("fc", "grad_out", grad_out, geometry.output_shape, geometry.dtype)
    check_needs_grad("fc", needs_grad, input, w, bias)
    if plain and gemm.is_short(geometry) and not geometry.relu:
        return gemm.grads(geometry, plain, needs_grad)
    grad_out, (input, w, bias) = operand("fc", "grad_out", grad_out), _operands(input, w, bias)
    if geometry.relu:
        # The very product of the forward, so that an element at the kink falls on the same side.
        out = fc(*given, in_num_col_dims=in_num_col_dims) if out is None else operand("fc", "out", out)
        check_like("fc", "out", out, geometry.output_shape, geometry.dtype)
        grad_out = relu_grad(grad_out, out)
    grad = grad_out.row_major().reshaped((geometry.rows, geometry.width))
    needs_bias = bias is not None and needs_grad[2]

    grad_input = grad_w = grad_bias = None
    if geometry.rows and geometry.depth and geometry.width:
        source = _source(geometry, input)
        if needs_grad[0]:
            grad_input = _input_grad(grad, source, w)
        if needs_grad[1]:
            grad_w, grad_bias = _weight_grads(grad, source, needs_bias)
    if needs_bias and grad_bias is None and geometry.rows and geometry.width:
        grad_bias = _product(asarray(np.ones((1, geometry.rows), geometry.dtype)), grad)
    return (
        _shaped_like(input, grad_input) if needs_grad[0] else None,
        _shaped_like(w, grad_w) if needs_grad[1] else None,
        _shaped_like(bias, grad_bias) if bias is not None and needs_bias else None,
    )


def _shaped_like(array: OneDNNArray, grad: OneDNNArray | None) -> OneDNNArray:
    """A gradient that had no terms to sum is None, and becomes zeros."""
    return zeros(array.shape, array.dtype) if grad is None else grad.reshaped(array.shape)


def _operands(input: Any, w: Any, bias: Any) -> tuple[OneDNNArray, OneDNNArray, OneDNNArray | None]:
    bias = None if bias is None else operand("fc", "bias", bias)
    return operand("fc", "input", input), operand("fc", "w", w), bias


def _affine(geometry: Geometry, input: OneDNNArray, w: OneDNNArray, bias: OneDNNArray | None) -> OneDNNArray:
    if geometry.rows and geometry.depth and geometry.width:
        return _product(_source(geometry, input), w, bias).reshaped(geometry.output_shape)
    if bias is None:
        return zeros(geometry.output_shape, geometry.dtype)
    return asarray(np.broadcast_to(bias.to_numpy().ravel(), geometry.output_shape).copy())


def _source(geometry: Geometry, input: OneDNNArray) -> OneDNNArray:
    """The input as the primitive takes it: a matrix, or images that keep their format.

    The weights must then be converted to match, so images are flattened where they are much the smaller.
    """
    images = input.descriptor
    are_images = 3 <= input.ndim <= 5 and len(geometry.output_shape) == 2 and not images.is_row_major
    heavy_weights = geometry.width > 2 * geometry.rows and geometry.depth * geometry.width > _SMALL_WEIGHTS
    if are_images and _one_image_after_another(images) and not heavy_weights:
        return input
    return input.row_major().reshaped((geometry.rows, geometry.depth))


def _matrix(source: OneDNNArray) -> OneDNNArray:
    """With the very strides that the kernels for blocked weights ask for, on an axis of size 1 too."""
    return source.converted(source.descriptor.row_major()).reshaped((source.shape[0], prod(source.shape[1:])))


def _one_image_after_another(images: Descriptor) -> bool:
    return images.is_dense and images.strides[0] * images.shape[0] * images.dtype.itemsize == images.nbytes


def _has_odd_infinity(factor: OneDNNArray, axis: int) -> bool:
    """Whether a sum over the rows (axis 0) or along them (axis 1) has an infinity in a last, unpaired term.

    Half types are summed in pairs. Unless the weights are blocked, oneDNN 3.2 makes NaN of such an infinity.
    """
    if factor.dtype.itemsize > 2:
        return False
    rows = factor.memory.ravel("K").reshape(factor.shape[0], -1)
    return rows.shape[axis] % 2 == 1 and bool(np.isinf(rows.take(-1, axis)).any())


def _weights(w: OneDNNArray, source: OneDNNArray) -> OneDNNArray:
    """[depth, width] as oneDNN has it: [width, *source.shape[1:]]."""
    last = source.ndim - 1
    return w.reshaped((*source.shape[1:], w.shape[1])).transposed((last, *range(last)))


def _product(
    source: OneDNNArray, w: OneDNNArray, bias: OneDNNArray | None = None, *, blocked: bool = False
) -> OneDNNArray:
    if blocked or _has_odd_infinity(source, 1):
        source, blocked = _matrix(source), True
    weights = _weights(w, source)
    primitive = _forward(source.descriptor, weights.descriptor, bias is not None, blocked)
    return run(primitive, source, weights, *([] if bias is None else [bias.reshaped(w.shape[1:])]))[0]


def _input_grad(grad: OneDNNArray, source: OneDNNArray, w: OneDNNArray) -> OneDNNArray:
    if _has_odd_infinity(grad, 1):
        return _product(grad, w.transposed((1, 0)))
    weights = _weights(w, source)
    return run(_backward_data(source.descriptor, weights.descriptor), grad, weights)[0]


def _weight_grads(grad: OneDNNArray, source: OneDNNArray, with_bias: bool) -> tuple[OneDNNArray, Any]:
    """The row-major gradient of w, and that of the bias if it comes with it."""
    rows, width = grad.shape
    is_thin = source.ndim == 2 and rows <= _FEW_ROWS and source.shape[1] * width > _WEIGHTS_IN_CACHE
    if (is_thin and source.dtype.itemsize == 2) or _has_odd_infinity(source, 0):
        # As a forward product on blocked weights, which needs no float32 copy and keeps an infinity.
        return _product(_matrix(source).transposed((1, 0)), grad, blocked=True), None
    weights, *bias = run(_backward_weights(source.descriptor, width, with_bias), source, grad)
    return weights.transposed((*range(1, source.ndim), 0)).row_major(), (bias[0] if bias else None)


def _formats(source: Descriptor, weights: Descriptor, blocked: bool = False) -> list[tuple[Any, Any]]:
    """Formats for the source and the weights, the cheapest first. The library chooses those left open."""
    any_source, any_weights = (any_format(each.shape, each.dtype) for each in (source, weights))
    # Never for images: oneDNN 3.13 accepts weights whose axes are in another order, and sums the wrong pairs.
    plain_matrix = len(weights.shape) == 2 and weights.is_dense and not weights.blocks
    as_given = plain_matrix and source.shape[0] < _ROWS_THAT_REPAY_BLOCKING and not blocked
    return [(source, weights)] * as_given + [(source, any_weights), (any_source, any_weights)]


def _output(source: Descriptor, width: int) -> Descriptor:
    return row_major((source.shape[0], width), source.dtype)


@cached
def _forward(source: Descriptor, weights: Descriptor, with_bias: bool, blocked: bool = False) -> Primitive:
    width = weights.shape[0]
    bias = row_major((width,), source.dtype) if with_bias else None
    inputs = [Role.SRC, Role.WEIGHTS] + [Role.BIAS] * with_bias

    def make(*formats: Any) -> Primitive:
        arguments = [engine(), FORWARD_TRAINING, *formats, bias, _output(source, width)]
        return Primitive("inner_product_forward", inputs, [Role.DST], arguments)

    with requiring_support("fc", source.dtype):
        return first_fast(make, _formats(source, weights, blocked))


@cached
def _backward_data(source: Descriptor, weights: Descriptor) -> Primitive:
    forward = _forward(source, weights, False)

    def make(*formats: Any) -> Primitive:
        arguments = [engine(), *formats, _output(source, weights.shape[0]), forward.plan]
        return Primitive(
            "inner_product_backward_data", [Role.DIFF_DST, Role.WEIGHTS], [Role.DIFF_SRC], arguments
        )

    with requiring_support("fc", source.dtype):
        # For images, the library's choice for the forward is the quicker one to convert the weights to.
        return first_fast(make, [tuple(forward.inputs), *_formats(source, weights)])


@cached
def _backward_weights(source: Descriptor, width: int, with_bias: bool) -> Primitive:
    rank = len(source.shape)
    weights = ordered((width, *source.shape[1:]), source.dtype, (*range(1, rank), 0))
    bias = row_major((width,), source.dtype) if with_bias else None
    outputs = [Role.DIFF_WEIGHTS] + [Role.DIFF_BIAS] * with_bias

    def make(*formats: Any) -> Primitive:
        arguments = [engine(), *formats, bias, _output(source, width), _forward(source, weights, False).plan]
        return Primitive("inner_product_backward_weights", [Role.SRC, Role.DIFF_DST], outputs, arguments)

    with requiring_support("fc", source.dtype):
        return first_fast(make, _formats(source, weights))
