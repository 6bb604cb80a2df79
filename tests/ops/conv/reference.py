"""Convolution from its definition, in float64. It shares no code and no method with the kernels."""

import math

import numpy as np

from optest import as_dtype


def paddings_of(sizes, windows, strides, paddings, padding_algorithm):
    """[(top, bottom), (left, right)]"""
    if padding_algorithm == "VALID":
        return [(0, 0), (0, 0)]
    if padding_algorithm == "EXPLICIT":
        top, bottom, left, right = paddings if len(paddings) == 4 else np.repeat(paddings, 2)
        return [(top, bottom), (left, right)]
    pads = []
    for size, window, stride in zip(sizes, windows, strides, strict=True):
        last_start = (math.ceil(size / stride) - 1) * stride
        missing = max(0, last_start + window - size)
        pads.append((math.floor(missing / 2), math.ceil(missing / 2)))
    return pads


def conv2d(
    input,
    filter,
    strides=(1, 1),
    paddings=(0, 0),
    padding_algorithm="EXPLICIT",
    dilations=(1, 1),
    groups=1,
    data_format="NCHW",
    fuse_relu_before_depthwise_conv=False,
    exhaustive_search=False,
    allow_tf32=False,
    use_cudnn=None,
):
    """One sum for each tap of the filter, over pixels picked by their indices."""
    x, w = np.asarray(input, np.float64), np.asarray(filter, np.float64)
    if data_format == "NHWC":
        x = np.moveaxis(x, 3, 1)
    if fuse_relu_before_depthwise_conv:
        x = np.maximum(x, 0)
    if padding_algorithm == "SAME":
        dilations = (1, 1)
    x = np.pad(
        x, [(0, 0), (0, 0), *paddings_of(x.shape[2:], w.shape[2:], strides, paddings, padding_algorithm)]
    )
    rows, columns = (
        np.arange(0, x.shape[2 + axis] - (w.shape[2 + axis] - 1) * dilations[axis], strides[axis])
        for axis in range(2)
    )
    batch, outs, ins = len(x), len(w), w.shape[1]
    x = x.reshape(batch, groups, ins, *x.shape[2:])
    w = w.reshape(groups, outs // groups, *w.shape[1:])
    out = np.zeros((batch, groups, outs // groups, len(rows), len(columns)))
    for i, j in np.ndindex(w.shape[3:]):
        pixels = x.take(rows + i * dilations[0], axis=3).take(columns + j * dilations[1], axis=4)
        out += np.einsum("ngchw,goc->ngohw", pixels, w[..., i, j])
    out = out.reshape(batch, outs, len(rows), len(columns))
    return np.moveaxis(out, 1, 3) if data_format == "NHWC" else out


def operands(input_shape, filter_shape, dtype="float64", seed=0, **attrs):
    """Random grad_out, input and filter. `input_shape` is NCHW whatever the data format."""
    random = np.random.default_rng(seed)
    x, w = random.uniform(-1, 1, input_shape), random.uniform(-1, 1, filter_shape)
    if attrs.get("data_format") == "NHWC":
        x = np.moveaxis(x, 1, 3)
    grad_out = random.uniform(-1, 1, conv2d(x, w, **attrs).shape)
    return [array.astype(as_dtype(dtype), order="C") for array in (grad_out, x, w)]
