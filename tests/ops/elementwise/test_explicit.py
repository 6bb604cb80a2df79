"""The elementwise operators in the explicit form, with each way of broadcasting."""

import numpy as np

from optest import OpTest, create_test_bf16_class, create_test_fp16_class

from .references import reference


class TestAdd(OpTest):
    name = "add"
    x_shape, y_shape, axis = (13, 17), (13, 17), -1

    def draw(self):
        return np.random.uniform(-2, 2, self.x_shape), np.random.uniform(-2, 2, self.y_shape)

    def setUp(self):
        x, y = self.draw()
        self.op_type = f"elementwise_{self.name}"
        self.inputs = {"X": x, "Y": y}
        self.attrs = {"axis": self.axis}
        self.outputs = {"Out": np.asarray(reference(self.name, x, y, self.axis))}

    def test_check_output(self):
        self.check_output()

    def test_check_grad(self):
        self.check_grad(["X", "Y"], "Out")

    def test_check_grad_ignore_x(self):
        self.check_grad(["Y"], "Out", no_grad_set={"X"})

    def test_check_grad_ignore_y(self):
        self.check_grad(["X"], "Out", no_grad_set={"Y"})


class TestSub(TestAdd):
    name = "sub"
    x_shape, y_shape = (2, 10, 12), (12,)


class TestMul(TestAdd):
    name = "mul"
    x_shape, y_shape, axis = (2, 10, 12), (10,), 1


class TestDiv(TestAdd):
    name = "div"
    x_shape, y_shape, axis = (10, 2, 3), (10,), 0

    def draw(self):
        x, y = super().draw()
        return x, y + np.copysign(0.25, y)


class TestMod(TestDiv):
    name = "mod"
    x_shape, y_shape, axis = (2, 10, 12, 3), (10, 12), 1


class TestPow(TestAdd):
    name = "pow"
    x_shape, y_shape = (20, 1, 5), (6, 5)

    def draw(self):
        x, y = super().draw()
        return np.abs(x) + 0.1, y


class TestMax(TestAdd):
    name = "max"
    x_shape, y_shape, axis = (10, 12), (2, 10, 12, 3), 1


class TestMin(TestAdd):
    name = "min"
    x_shape, y_shape, axis = (2, 3, 40), (40, 1), 2


class TestFmax(TestAdd):
    name = "fmax"
    x_shape, y_shape = (3, 4, 33), (3, 1, 33)


class TestFmin(TestAdd):
    name = "fmin"
    x_shape, y_shape = (9, 31), ()


class TestHeaviside(TestAdd):
    name = "heaviside"
    x_shape, y_shape = (8, 25), (8, 1)


class TestHeavisideAtZero(OpTest):
    def setUp(self):
        x, y = np.random.randint(-1, 2, (8, 25)).astype(np.float64), np.random.uniform(-2, 2, 25)
        self.op_type = "elementwise_heaviside"
        self.inputs = {"X": x, "Y": y}
        self.outputs = {"Out": reference("heaviside", x, y)}

    def test_check_output(self):
        self.check_output()

    def test_check_grad(self):
        self.check_grad(["Y"], "Out")


class TestComplexDiv(TestDiv):
    def draw(self):
        (x, y), (x_imag, y_imag) = super().draw(), super().draw()
        return x + 1j * x_imag, y + 1j * y_imag


class TestRelu(OpTest):
    def setUp(self):
        x = np.random.uniform(-1, 1, (33, 37))
        self.op_type = "relu"
        self.inputs = {"X": x}
        self.outputs = {"Out": x * (x > 0)}

    def test_check_output(self):
        self.check_output()

    def test_check_grad(self):
        self.check_grad(["X"], "Out")


class TestIntegerPow(OpTest):
    def setUp(self):
        self.op_type = "elementwise_pow"
        self.inputs = {"X": np.array([3, 2, -1, -7]), "Y": np.array([39, -1, -1, 3])}
        self.outputs = {"Out": np.array([3**39, 0, -1, -343])}

    def test_check_output(self):
        self.check_output()


for parent in (
    *(TestAdd, TestSub, TestMul, TestDiv, TestMod, TestPow, TestMax, TestMin, TestFmax, TestFmin),
    *(TestHeaviside, TestHeavisideAtZero, TestRelu),
):
    create_test_fp16_class(parent)
    create_test_bf16_class(parent)
del parent
