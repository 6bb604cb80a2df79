"""fc in the explicit form, on every place."""

import numpy as np

from optest import OpTest, create_test_bf16_class, create_test_class, create_test_fp16_class

from . import reference


class TestFc(OpTest):
    input_shape, width, bias_shape = (5, 19), 7, (7,)
    attrs = {}

    def setUp(self):
        self.op_type = "fc"
        depth = int(np.prod(self.input_shape[self.attrs.get("in_num_col_dims", 1) :]))
        shapes = {"Input": self.input_shape, "W": (depth, self.width), "Bias": self.bias_shape}
        self.inputs = {name: np.random.uniform(-1, 1, shape) for name, shape in shapes.items() if shape}
        self.outputs = {"Out": reference.fc(*self.inputs.values(), **self.attrs)}

    def test_check_output(self):
        self.check_output()

    def test_check_grad(self):
        self.check_grad(list(self.inputs), "Out")


class TestSomeGradients(TestFc):
    def test_check_grad_no_weights(self):
        self.check_grad(["Input", "Bias"], "Out", no_grad_set={"W"})

    def test_check_grad_no_input(self):
        self.check_grad(["W", "Bias"], "Out", no_grad_set={"Input"})


class TestNoBias(TestFc):
    bias_shape = None


class TestRowBias(TestFc):
    bias_shape = (1, 7)


class TestRelu(TestFc):
    attrs = {"activation_type": "relu"}


class TestOneRow(TestFc):
    input_shape = (1, 19)


class TestOneColumn(TestFc):
    width, bias_shape = 1, (1,)


class TestManyRows(TestFc):
    input_shape = (259, 19)


class TestImages(TestSomeGradients):
    input_shape = (3, 10, 3, 2)


class TestOnePixel(TestFc):
    input_shape = (4, 19, 1, 1)


class TestSequences(TestFc):
    input_shape = (2, 3, 4, 5)
    attrs = {"in_num_col_dims": 2}


CASES = [*TestFc.__subclasses__(), TestImages]
for case in CASES:
    create_test_class(case, "FP32", dtype="float32")
    create_test_fp16_class(case)
    create_test_bf16_class(case)
del case
