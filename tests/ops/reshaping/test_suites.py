"""reshape2 and flatten_contiguous_range in the explicit and the declared form."""

import numpy as np

from optest import OpTest, Tensor, create_test_bf16_class, create_test_fp16_class


class TestReshape(OpTest):
    op_type = "reshape2"
    x_shape, out_shape = (2, 60), (12, 10)
    attrs = {"shape": [12, 10]}
    shape_inputs = {}

    def setUp(self):
        x = np.random.uniform(-1, 1, self.x_shape)
        self.inputs = {"X": x, **self.shape_inputs}
        self.outputs = {"Out": np.resize(x, self.out_shape), "XShape": np.empty((0, *self.x_shape))}

    def test_check_output(self):
        self.check_output()

    def test_check_grad(self):
        self.check_grad(["X"], "Out")


class TestReshapeCopiesAndInfers(TestReshape):
    x_shape, out_shape = (10, 2, 6), (10, 2, 3, 2)
    attrs = {"shape": [0, 0, 3, -1]}


class TestShapeWinsOverTheAttribute(TestReshape):
    out_shape = (2, 3, 20)
    shape_inputs = {"Shape": np.array([0, 3, -1], np.int32)}


class TestShapeTensorWinsOverShape(TestReshape):
    out_shape = (24, 5)
    shape_inputs = {
        "Shape": np.array([3, 40], np.int32),
        "ShapeTensor": [("rows", np.array([-1], np.int32)), ("cols", np.array([5], np.int32))],
    }


class TestFlatten(TestReshape):
    op_type = "flatten_contiguous_range"
    x_shape, out_shape = (3, 2, 5, 4), (3, 10, 4)
    attrs = {"start_axis": 1, "stop_axis": -2}


class TestFlattenScalar(TestFlatten):
    x_shape, out_shape = (), (1,)
    attrs = {"start_axis": 0, "stop_axis": -1}


for parent in (TestReshape, TestFlatten):
    create_test_fp16_class(parent)
    create_test_bf16_class(parent)
del parent


class TestDeclaredReshape(OpTest):
    op_type = "reshape2"
    inputs = {"x": Tensor("rows", 6, 1, "cols")}
    attrs = {"shape": [0, 2, 3, 0]}
    dtypes = ["float64", "bfloat16", "int32"]

    def reference(self, x, shape_input, shape_tensor, shape):
        return np.stack([x[:, :3, 0], x[:, 3:, 0]], axis=1), np.empty((0, *x.shape))


class TestDeclaredFlatten(OpTest):
    op_type = "flatten_contiguous_range"
    inputs = {"x": Tensor("rows", 3, "cols")}
    attrs = {"start_axis": 1, "stop_axis": -1}
    dtypes = ["float32", "float16", "int64"]

    def reference(self, x, start_axis, stop_axis):
        return np.concatenate([x[:, 0], x[:, 1], x[:, 2]], axis=1), np.empty((0, *x.shape))
