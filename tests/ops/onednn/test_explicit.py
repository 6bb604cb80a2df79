"""fc, conv2d and relu in the explicit form. `use_mkldnn=True` is all that sends them to oneDNN."""

import numpy as np

from optest import (
    OneDNNPlace,
    OpTest,
    create_test_bf16_class,
    create_test_class,
    create_test_fp16_class,
)

from ..conv.reference import conv2d
from ..dense import test_fc


def uniform(shape):
    return np.random.uniform(-1, 1, shape).astype(np.float32)


class TestRelu(OpTest):
    shape = (2, 19, 3, 5)

    def setUp(self):
        x = uniform(self.shape)
        self.op_type, self.attrs = "relu", {"use_mkldnn": True}
        self.inputs, self.outputs = {"X": x}, {"Out": np.maximum(x, 0)}

    def test_check_output(self):
        self.check_output()

    def test_check_grad(self):
        self.check_grad_with_place(OneDNNPlace(), ["X"], "Out")


class TestLongRelu(TestRelu):
    shape = (4099,)


class TestConv2D(OpTest):
    op_type = "conv2d"
    input_shape, filter_shape = (2, 5, 7, 6), (9, 5, 3, 3)
    conv_attrs = {}

    def setUp(self):
        x, filter = uniform(self.input_shape), uniform(self.filter_shape)
        self.attrs = {**self.conv_attrs, "use_mkldnn": True}
        self.inputs = {"Input": x, "Filter": filter}
        self.outputs = {"Output": conv2d(x, filter, **self.conv_attrs).astype(np.float32)}

    def test_check_output(self):
        self.check_output()

    def test_check_grad(self):
        self.check_grad(["Input", "Filter"], "Output")


class TestPartlyFilledBlocks(TestConv2D):
    input_shape, filter_shape = (2, 19, 6, 5), (17, 19, 3, 2)

    def test_check_grad_no_filter(self):
        self.check_grad(["Input"], "Output", no_grad_set={"Filter"})

    def test_check_grad_no_input(self):
        self.check_grad(["Filter"], "Output", no_grad_set={"Input"})


class TestFullBlocks(TestConv2D):
    input_shape, filter_shape = (2, 32, 5, 5), (16, 32, 3, 3)
    conv_attrs = {"paddings": [1, 1]}


class TestStridesAndUnevenPaddings(TestConv2D):
    conv_attrs = {"strides": [2, 3], "paddings": [0, 2, 4, 1]}


class TestDilations(TestConv2D):
    conv_attrs = {"dilations": [3, 2], "paddings": [1, 0]}


class TestSame(TestConv2D):
    conv_attrs = {"strides": [2, 2], "dilations": [2, 2], "padding_algorithm": "SAME"}


class TestValid(TestConv2D):
    conv_attrs = {"paddings": [2, 2], "padding_algorithm": "VALID"}


class TestGroups(TestConv2D):
    input_shape, filter_shape = (2, 6, 7, 6), (9, 2, 3, 3)
    conv_attrs = {"groups": 3}


class TestDepthwise(TestConv2D):
    op_type = "depthwise_conv2d"
    input_shape, filter_shape = (2, 19, 7, 6), (19, 1, 3, 3)
    conv_attrs = {"groups": 19, "fuse_relu_before_depthwise_conv": True}


class TestChannelsLast(TestConv2D):
    input_shape = (2, 7, 6, 5)
    conv_attrs = {"data_format": "NHWC"}


class TestPointwise(TestConv2D):
    filter_shape = (9, 5, 1, 1)


class TestEmptyBatch(TestConv2D):
    input_shape = (0, 5, 7, 6)


class TestStridedPointwise(TestConv2D):
    """Passed on as it is, this makes oneDNN write past its scratchpad, in bfloat16 and on AVX2."""

    input_shape, filter_shape = (3, 6, 33, 3), (7, 3, 1, 1)
    conv_attrs = {"strides": [3, 3], "data_format": "NHWC"}


class TestDilatedWideImages(TestConv2D):
    """Passed on as it is, this gets a wrong filter gradient from oneDNN in bfloat16."""

    input_shape, filter_shape = (2, 12, 39, 17), (3, 17, 5, 6)
    conv_attrs = {"dilations": [2, 1], "data_format": "NHWC"}


class TestFilterWiderThanTheImage(TestConv2D):
    """In bfloat16, oneDNN's filter gradient reads scratch memory here that it never wrote."""

    input_shape, filter_shape = (1, 16, 3, 2), (16, 16, 2, 3)
    conv_attrs = {"strides": [1, 3], "paddings": [0, 2]}


class TestOneOutputColumn(TestConv2D):
    """Passed on as it is, this makes oneDNN's filter gradient read past the input in bfloat16."""

    input_shape, filter_shape = (1, 3, 2, 1), (16, 3, 2, 1)
    conv_attrs = {"strides": [2, 3], "padding_algorithm": "SAME"}


class TestDilatedSingleTap(TestConv2D):
    """Passed on as it is, this gets a wrong input gradient from oneDNN in bfloat16."""

    input_shape, filter_shape = (3, 10, 6, 2), (7, 2, 1, 1)
    conv_attrs = {"strides": [2, 1], "dilations": [3, 2], "data_format": "NHWC"}


for case in (TestRelu, TestLongRelu, TestConv2D, *TestConv2D.__subclasses__()):
    create_test_bf16_class(case)
for case in test_fc.CASES:
    create_test_class(case, "FcFP32", dtype="float32", attrs={"use_mkldnn": True})
    create_test_class(case, "FcBF16", dtype="bfloat16", attrs={"use_mkldnn": True})
del case
create_test_fp16_class(TestRelu)
create_test_fp16_class(TestConv2D)
create_test_class(test_fc.TestFc, "FP16", dtype="float16", attrs={"use_mkldnn": True})
