"""Every elementwise operator in every dtype, on generated and fuzzed inputs."""

import numpy as np

from optest import OpTest, Tensor

from .references import REFERENCES

FLOATS = ["float64", "float32", "float16", "bfloat16"]
INTEGERS = ["int32", "int64"]
COMPLEX = ["complex64", "complex128"]
OPERANDS = {"x": Tensor("rows", "cols"), "y": Tensor("rows", "cols", broadcast=True)}
# An integer divisor may not be zero.
POSITIVE_DIVISOR = {**OPERANDS, "y": Tensor("rows", "cols", broadcast=True, low=1, high=50)}


class TestAdd(OpTest):
    op_type = "elementwise_add"
    inputs = OPERANDS
    dtypes = FLOATS + INTEGERS + COMPLEX

    def reference(self, x, y):
        return REFERENCES[self.op_type.removeprefix("elementwise_")](x, y)


class TestSub(TestAdd):
    op_type = "elementwise_sub"


class TestMul(TestAdd):
    op_type = "elementwise_mul"


class TestDiv(TestAdd):
    op_type = "elementwise_div"
    dtypes = FLOATS + COMPLEX


class TestIntegerDiv(TestDiv):
    inputs = POSITIVE_DIVISOR
    dtypes = INTEGERS


class TestMod(TestAdd):
    op_type = "elementwise_mod"
    dtypes = FLOATS


class TestIntegerMod(TestMod):
    inputs = POSITIVE_DIVISOR
    dtypes = INTEGERS


class TestPow(TestAdd):
    op_type = "elementwise_pow"
    inputs = {
        "x": Tensor("rows", "cols", low=0, high=8),
        "y": Tensor("rows", "cols", broadcast=True, low=-3, high=3),
    }
    dtypes = FLOATS + INTEGERS


class TestMax(TestAdd):
    op_type = "elementwise_max"
    dtypes = FLOATS + INTEGERS


class TestMin(TestMax):
    op_type = "elementwise_min"


class TestFmax(TestMax):
    op_type = "elementwise_fmax"


class TestFmin(TestMax):
    op_type = "elementwise_fmin"


class TestHeaviside(TestMax):
    op_type = "elementwise_heaviside"


class TestRelu(OpTest):
    op_type = "relu"
    inputs = {"x": Tensor("rows", "cols")}
    dtypes = FLOATS + INTEGERS

    def reference(self, x):
        return np.where(x < 0, 0, x)
