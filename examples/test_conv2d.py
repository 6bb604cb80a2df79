"""The explicit form: one test of a registered operator, and its siblings in other dtypes and on cuDNN."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from optest import OpTest, create_test_bf16_class, create_test_cudnn_bf16_class


class TestConv2D(OpTest):
    def setUp(self):
        x, w = np.random.randn(2, 3, 8, 8), np.random.randn(4, 3, 3, 3)
        windows = sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), axis=(2, 3))
        self.op_type = "conv2d"
        self.inputs = {"Input": x, "Filter": w}
        self.attrs = {"strides": [1, 1], "paddings": [1, 1]}
        self.outputs = {"Output": np.einsum("nchwij,kcij->nkhw", windows, w)}

    def test_check_output(self):
        self.check_output()

    def test_check_grad(self):
        self.check_grad(["Input", "Filter"], "Output")


create_test_bf16_class(TestConv2D)
create_test_cudnn_bf16_class(TestConv2D)
