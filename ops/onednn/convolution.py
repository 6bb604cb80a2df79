"""conv2d and its gradients, through oneDNN's direct convolution."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..conv.geometry import Geometry, check_like, conv_geometry
from ..dense.geometry import check_needs_grad
from .activation import relu, relu_grad
from .array import OneDNNArray, asarray, operand, run, zeros
from .descriptors import Descriptor, Dims, any_format, of_format
from .library import Handle, engine, requiring_support
from .primitives import FORWARD_TRAINING, Primitive, Role, cached, first_fast

_DIRECT = 1
# Unfolding the windows for a matrix product is slow, and the reference code far slower.
_SLOW = ("gemm", "ref")


def conv2d(input: Any, filter: Any, **attrs: Any) -> OneDNNArray:
    """Takes the attributes of the operator conv2d. The result is in the format that oneDNN works in."""
    input, filter, geometry = _arguments(input, filter, attrs)
    if geometry.is_empty:
        return zeros(geometry.stored(geometry.output_shape), geometry.dtype)
    source = _channels_first(geometry, relu(input) if geometry.fuse_relu else input)
    [output] = run(_forward(geometry, source.descriptor), source, filter.reshaped(_weights_shape(geometry)))
    return _stored(geometry, output)


def conv2d_grad(
    grad_out: Any, input: Any, filter: Any, *, needs_grad: Sequence[bool] = (True, True), **attrs: Any
) -> tuple[OneDNNArray | None, ...]:
    """The gradient of input, in the format that oneDNN works in, and the row-major gradient of filter."""
    input, filter, geometry = _arguments(input, filter, attrs)
    grad_out = operand("conv2d", "grad_out", grad_out)
    check_like("conv2d", "grad_out", grad_out, geometry.stored(geometry.output_shape), geometry.dtype)
    check_needs_grad("conv2d", needs_grad, input, filter)
    if geometry.is_empty:
        pairs = zip((input, filter), needs_grad, strict=True)
        return tuple(zeros(like.shape, like.dtype) if needed else None for like, needed in pairs)

    source = _channels_first(geometry, relu(input) if geometry.fuse_relu else input)
    grad = _channels_first(geometry, grad_out)
    grad_input = grad_filter = None
    if needs_grad[1]:
        primitive, pixels = _filter_gradient(geometry, source)
        # Kept, because the other gradient most often wants the same format.
        converted = grad.converted(primitive.inputs[1])
        grad_filter = run(primitive, pixels, converted)[0].row_major().reshaped(filter.shape)
    if needs_grad[0]:
        primitive = _backward_data(geometry, source.descriptor)
        if needs_grad[1] and converted.descriptor.placement == primitive.inputs[0].placement:
            grad = converted
        grad_input = _stored(geometry, run(primitive, grad, filter.reshaped(_weights_shape(geometry)))[0])
        if geometry.fuse_relu:
            grad_input = relu_grad(grad_input, input)
    return grad_input, grad_filter


def _arguments(input: Any, filter: Any, attrs: dict[str, Any]) -> tuple[OneDNNArray, OneDNNArray, Geometry]:
    input, filter = operand("conv2d", "input", input), operand("conv2d", "filter", filter)
    return input, filter, conv_geometry("conv2d", input, filter, attrs)


def _channels_first(geometry: Geometry, array: OneDNNArray) -> OneDNNArray:
    return array.transposed((0, 3, 1, 2)) if geometry.channels_last else array


def _stored(geometry: Geometry, array: OneDNNArray) -> OneDNNArray:
    return array.transposed((0, 2, 3, 1)) if geometry.channels_last else array


def _weights_shape(geometry: Geometry) -> tuple[int, ...]:
    outputs, *rest = geometry.filter_shape
    return (
        geometry.filter_shape
        if geometry.groups == 1
        else (geometry.groups, outputs // geometry.groups, *rest)
    )


def _window(geometry: Geometry) -> list[Any]:
    # oneDNN counts the gaps between taps, so no dilation is 0.
    # A single tap has none: told of one, oneDNN 3.2 and 3.13 get bfloat16's strided input gradient wrong.
    taps = zip(geometry.filter_shape[2:], geometry.dilations, strict=True)
    gaps = [dilation - 1 if count > 1 else 0 for count, dilation in taps]
    return [Dims(*pair) for pair in (geometry.strides, gaps, geometry.pad_before, geometry.pad_after)]


def _images(geometry: Geometry, format: str | None) -> tuple[Descriptor | Handle, ...]:
    """Input and output in one format; None leaves it to the library."""
    shapes, dtype = (geometry.input_shape, geometry.output_shape), geometry.dtype
    return tuple(of_format(shape, dtype, format) if format else any_format(shape, dtype) for shape in shapes)


def _is_pointwise(geometry: Geometry) -> bool:
    return geometry.filter_shape[2:] == (1, 1) and geometry.pad_before == geometry.pad_after == (0, 0)


def _is_matrix_product(geometry: Geometry, source: Descriptor) -> bool:
    """Whether each row-major image is simply multiplied by the filter, so that nothing need be converted."""
    plain = geometry.strides == (1, 1) and geometry.groups == 1 and source.is_row_major
    return plain and _is_pointwise(geometry)


def _filter_gradient(geometry: Geometry, source: OneDNNArray) -> tuple[Primitive, OneDNNArray]:
    """The primitive for the filter's gradient, and the input to give it."""
    primitive = _backward_weights(geometry, source.descriptor)
    if geometry.strides == (1, 1) or not _is_pointwise(geometry) or primitive.inputs[0].blocks:
        return primitive, source
    # Left to pick the pixels of a strided 1x1 convolution from nhwc, oneDNN overruns its scratchpad.
    pixels = asarray(np.asarray(source)[:, :, :: geometry.strides[0], :: geometry.strides[1]].copy("K"))
    unstrided = geometry._replace(input_shape=pixels.shape, strides=(1, 1))
    return _backward_weights(unstrided, pixels.descriptor), pixels


def _choose(make: Any, geometry: Geometry, source: Descriptor, choices: list[Any]) -> Primitive:
    choices = [*choices, _images(geometry, None), _images(geometry, "nhwc")]
    with requiring_support("conv2d", geometry.dtype):
        if _is_matrix_product(geometry, source):
            return first_fast(make, [_images(geometry, "nchw"), *choices])
        return first_fast(make, choices, _SLOW)


def _forward_formats(forward: Primitive, geometry: Geometry) -> list[Any]:
    """The gradients' first choices: the formats of the forward, which its neighbours in a chain use too."""
    return [(forward.inputs[0], forward.outputs[0]), (_images(geometry, None)[0], forward.outputs[0])]


@cached
def _forward(geometry: Geometry, source: Descriptor) -> Primitive:
    weights = any_format(_weights_shape(geometry), geometry.dtype)

    def make(input: Any, output: Any) -> Primitive:
        arguments = [engine(), FORWARD_TRAINING, _DIRECT, input, weights, None, output, *_window(geometry)]
        return Primitive("convolution_forward", [Role.SRC, Role.WEIGHTS], [Role.DST], arguments)

    channels_last = _images(geometry, "nhwc")
    keep = source.format == "nhwc"
    return _choose(make, geometry, source, [channels_last] if keep or geometry.channels_last else [])


@cached
def _backward_data(geometry: Geometry, source: Descriptor) -> Primitive:
    forward, weights = _forward(geometry, source), any_format(_weights_shape(geometry), geometry.dtype)

    def make(input: Any, output: Any) -> Primitive:
        arguments = [engine(), _DIRECT, input, weights, output, *_window(geometry), forward.plan]
        return Primitive(
            "convolution_backward_data", [Role.DIFF_DST, Role.WEIGHTS], [Role.DIFF_SRC], arguments
        )

    return _choose(make, geometry, source, _forward_formats(forward, geometry))


@cached
def _backward_weights(geometry: Geometry, source: Descriptor) -> Primitive:
    forward, weights = _forward(geometry, source), any_format(_weights_shape(geometry), geometry.dtype)
    is_half = geometry.dtype != np.float32

    def make(input: Any, output: Any) -> Primitive:
        arguments = [engine(), _DIRECT, input, weights, None, output, *_window(geometry), forward.plan]
        roles = [Role.SRC, Role.DIFF_DST], [Role.DIFF_WEIGHTS]
        # In half types, oneDNN 3.2 multiplies scratch memory that it never wrote by zero, so a NaN gets in.
        return Primitive("convolution_backward_weights", *roles, arguments, clear_scratch=is_half)

    # Failing the forward's formats, the library's own next choice is a kernel for narrower vectors.
    choices = [*_forward_formats(forward, geometry), _images(geometry, "nhwc")]
    primitive = _choose(make, geometry, source, choices)
    # Two faults of oneDNN 3.2 and 3.13 in half types, which nchw is free of. In nhwc, it steps to the wrong
    # rows once the output is over 28 pixels wide. And it pairs a lone output column with a second one, times
    # zero, whose pixels may lie past the end of the input.
    misses_rows = geometry.dilations[0] > 1 and not primitive.inputs[1].blocks
    reads_too_far = geometry.output_shape[3] == 1 and geometry.strides[1] > 1
    if is_half and (misses_rows or reads_too_far):
        with requiring_support("conv2d", geometry.dtype):
            return make(*_images(geometry, "nchw"))
    return primitive
