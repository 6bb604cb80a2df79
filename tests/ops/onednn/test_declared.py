"""The kernels on generated inputs, plain and in blocks."""

import numpy as np

from optest import OneOf, OpTest, Size, Tensor
from optest_ops import onednn

from ..conv.reference import conv2d
from ..dense import test_declared as fc
from ..dense.reference import fc as fc_reference

DTYPES = ["float32", "bfloat16"]
FORMATS = OneOf("nChw8c", "nChw16c", "nhwc")


class TestFcMatrices(fc.TestFcMatrices):
    attrs = {**fc.TestFcMatrices.attrs, "use_mkldnn": True}
    dtypes = [*DTYPES, "float16"]


class TestFcImages(fc.TestFcImages):
    attrs = {"use_mkldnn": True}


class TestFcSequences(fc.TestFcSequences):
    attrs = {**fc.TestFcSequences.attrs, "use_mkldnn": True}


class TestRelu(OpTest):
    op_type = "relu"
    inputs = {"X": Tensor("rows", "cols")}
    attrs = {"use_mkldnn": True}
    dtypes = [*DTYPES, "float16"]
    max_ulp = 0.5

    def reference(self, x, use_mkldnn=True):
        return np.maximum(x, 0)


class TestConv2D(OpTest):
    op_type = "conv2d"
    inputs = {
        "Input": Tensor("n", "c", "h", "w"),
        # Finite, because a tap over the padding may be skipped or multiplied by zero, and a NaN tells which.
        # TestBlockedConv2D has no padding, and takes any filter.
        "Filter": Tensor("o", "per_group", "kh", "kw", low=-100, high=100),
    }
    sizes = {
        "n": Size(0, 3),
        "group_count": Size(1, 3),
        "per_group": Size(1, 19),
        "out_per_group": Size(1, 19),
        "h": Size(5, 9),
        "w": Size(5, 40),
        "kh": Size(1, 3),
        "kw": Size(1, 3),
        "c": lambda group_count, per_group: group_count * per_group,
        "o": lambda group_count, out_per_group: group_count * out_per_group,
    }
    attrs = {
        "strides": OneOf([1, 1], [2, 1], [2, 3]),
        "paddings": OneOf([0, 0], [1, 1], [0, 3, 2, 1]),
        "padding_algorithm": OneOf("EXPLICIT", "SAME"),
        "dilations": OneOf([1, 1], [2, 1], [2, 2]),
        "groups": lambda group_count: group_count,
        "use_mkldnn": True,
    }
    dtypes = DTYPES

    def reference(self, input, filter, use_mkldnn=True, **attrs):
        return conv2d(input, filter, **attrs)


class TestBlockedRelu(OpTest):
    framework = "onednn"
    inputs = {"x": Tensor("n", "c", "h", "w")}
    sizes = {"n": Size(0, 3), "c": Size(0, 40), "h": Size(1, 5), "w": Size(1, 5)}
    attrs = {"format": FORMATS}
    dtypes = DTYPES
    max_ulp = 0.5

    @staticmethod
    def op(x, format):
        return onednn.relu(x.to_format(format))

    @staticmethod
    def backward(grad_out, x, format):
        return (onednn.relu_grad(grad_out.to_format("nChw4c"), x.to_format(format)),)

    def reference(self, x, format):
        return np.maximum(x, 0)


class TestBlockedFc(OpTest):
    framework = "onednn"
    inputs = {"x": Tensor("n", "c", "h", "w"), "weights": Tensor("depth", "width"), "bias": Tensor("width")}
    sizes = {
        **TestBlockedRelu.sizes,
        "n": Size(0, 300),
        "width": Size(0, 70),
        "depth": lambda c, h, w: c * h * w,
    }
    attrs = {"format": FORMATS}
    dtypes = DTYPES

    @staticmethod
    def op(x, weights, bias, format):
        return onednn.fc(x.to_format(format), weights, bias)

    @staticmethod
    def backward(grad_out, x, weights, bias, format):
        return onednn.fc_grad(grad_out, x.to_format(format), weights, bias)

    def reference(self, x, weights, bias, format):
        return fc_reference(x, weights, bias)


class TestBlockedConv2D(OpTest):
    framework = "onednn"
    inputs = {"x": Tensor("n", "c", "h", "w"), "filter": Tensor("o", "c", "k", "k")}
    sizes = {**TestBlockedRelu.sizes, "o": Size(0, 40), "k": Size(1, 3), "h": Size(3, 8), "w": Size(3, 8)}
    attrs = {"format": FORMATS, "strides": OneOf([1, 1], [2, 2])}
    dtypes = ["float32"]

    @staticmethod
    def op(x, filter, format, strides):
        return onednn.conv2d(x.to_format(format), filter, strides=strides)

    @staticmethod
    def backward(grad_out, x, filter, format, strides):
        return onednn.conv2d_grad(grad_out.to_format(format), x.to_format(format), filter, strides=strides)

    def reference(self, x, filter, format, strides):
        return conv2d(x, filter, strides)


class TestBlockedConv2DOfChannelPairs(TestBlockedConv2D):
    """With an odd channel, which TestConv2D covers, bfloat16 takes finite values only."""

    sizes = {**TestBlockedConv2D.sizes, "c": Size(0, 40, multiple_of=2)}
    dtypes = ["bfloat16"]
