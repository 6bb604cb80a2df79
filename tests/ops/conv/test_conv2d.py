"""conv2d and depthwise_conv2d in the explicit form, with every class factory."""

import numpy as np

import optest
from optest import OpTest

from . import reference


class TestPlain(OpTest):
    op_type = "conv2d"
    input_shape, filter_shape = (2, 3, 5, 6), (6, 3, 3, 3)
    padding_algorithm = "EXPLICIT"
    case = {}

    def setUp(self):
        self.inputs = {
            "Input": np.random.uniform(-1, 1, self.input_shape),
            "Filter": np.random.uniform(-1, 1, self.filter_shape),
        }
        self.attrs = {**self.case, "padding_algorithm": self.padding_algorithm}
        self.outputs = {"Output": reference.conv2d(*self.inputs.values(), **self.attrs)}

    def test_check_output(self):
        self.check_output()

    def test_check_grad(self):
        self.check_grad({"Input", "Filter"}, "Output")

    def test_check_grad_no_filter(self):
        self.check_grad(["Input"], "Output", no_grad_set={"Filter"})

    def test_check_grad_no_input(self):
        self.check_grad(["Filter"], "Output", no_grad_set={"Input"})

    def test_check_double_grad(self):
        self.check_double_grad(["Input", "Filter"], "Output")


class TestPadded(TestPlain):
    case = {"paddings": [1, 2]}


class TestUnevenlyPadded(TestPlain):
    case = {"paddings": [0, 1, 3, 2], "strides": [1, 2]}


class TestStrided(TestPlain):
    input_shape = (2, 3, 6, 9)
    case = {"paddings": [1, 1], "strides": [2, 3]}


class TestGrouped(TestPlain):
    input_shape, filter_shape = (2, 6, 5, 6), (9, 2, 3, 2)
    case = {"groups": 3}


class TestDilated(TestPlain):
    input_shape = (2, 3, 10, 9)
    case = {"dilations": [2, 3], "paddings": [1, 0]}


class Test1x1(TestPlain):
    filter_shape = (12, 3, 1, 1)


class Test1x1Input(TestPlain):
    input_shape, filter_shape = (10, 6, 1, 1), (12, 2, 1, 1)
    case = {"groups": 3}


class TestTensorCoreChannels(TestPlain):
    input_shape, filter_shape = (2, 16, 6, 5), (16, 16, 3, 3)
    case = {"paddings": [1, 1]}


class TestDepthwise(TestPlain):
    op_type = "depthwise_conv2d"
    input_shape, filter_shape = (2, 8, 5, 6), (8, 1, 3, 3)
    case = {"groups": 8, "paddings": [1, 1]}


class TestDepthwiseMultiplier(TestDepthwise):
    input_shape, filter_shape = (2, 3, 7, 6), (12, 1, 3, 3)
    case = {"groups": 3, "paddings": [1, 1], "strides": [2, 2], "dilations": [2, 1]}


class TestDepthwiseFusedRelu(TestDepthwise):
    case = {**TestDepthwise.case, "fuse_relu_before_depthwise_conv": True}


class TestAnyLayout(TestPlain):
    case = {"data_format": "AnyLayout"}


PARENTS = [
    TestPlain,
    TestPadded,
    TestUnevenlyPadded,
    TestStrided,
    TestGrouped,
    TestDilated,
    Test1x1,
    Test1x1Input,
    TestTensorCoreChannels,
    TestDepthwise,
    TestDepthwiseMultiplier,
    TestDepthwiseFusedRelu,
]
CUDNN = {"places": ["cuda"], "attrs": {"use_cudnn": True}}

for parent in PARENTS:
    optest.create_test_class(parent, "FP32", dtype="float32")
    optest.create_test_fp16_class(parent)
    optest.create_test_bf16_class(parent)
    optest.create_test_channel_last_class(parent)
    optest.create_test_padding_SAME_class(parent)
    optest.create_test_padding_VALID_class(parent)

    optest.create_test_cudnn_class(parent)
    optest.create_test_class(parent, "CUDNNFp32", dtype="float32", **CUDNN)
    optest.create_test_cudnn_fp16_class(parent)
    optest.create_test_cudnn_bf16_class(parent)
    optest.create_test_cudnn_channel_last_class(parent)
    optest.create_test_class(parent, "CudnnChannelLastFp32", dtype="float32", channel_last=True, **CUDNN)
    optest.create_test_cudnn_channel_last_fp16_class(parent)
    optest.create_test_class(parent, "CudnnChannelLastBF16", dtype="bfloat16", channel_last=True, **CUDNN)
    optest.create_test_bf16_class(optest.create_test_cudnn_padding_SAME_class(parent))
    optest.create_test_bf16_class(optest.create_test_cudnn_padding_VALID_class(parent))

for parent in (TestUnevenlyPadded, TestGrouped, TestDepthwiseMultiplier):
    for dtype in ("float64", "float32", "float16", "bfloat16"):
        without = {"dtype": dtype, "places": ["cuda"], "attrs": {"use_cudnn": False}}
        optest.create_test_class(parent, f"NoCudnn_{dtype}", channel_last=parent is TestGrouped, **without)
    optest.create_test_class(parent, "Exhaustive", dtype="bfloat16", attrs={"exhaustive_search": True})


class TestTf32(TestTensorCoreChannels):
    case = {**TestTensorCoreChannels.case, "allow_tf32": True}
    contract = optest.Contract(precision="tf32")


optest.create_test_class(TestTf32, "CUDNNFp32", dtype="float32", channel_last=True, **CUDNN)

# A loop variable that names a class would be collected as one more test class.
del parent
