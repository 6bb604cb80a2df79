"""A fused CUDA operator with two outputs, its backward, and their tests. With no GPU they are skipped."""

from optest import OpTest, Tensor
from optest_ops import ElementwiseKernel

fused = ElementwiseKernel("fused", inputs=["x", "y", "z"], outputs=["x + y * z", "x / z"])
gradients = ElementwiseKernel(
    "fused_grad",
    inputs=["g_sum", "g_ratio", "x", "y", "z"],
    setup="const T scaled = g_ratio / z;",
    outputs=["g_sum + scaled", "g_sum * z", "g_sum * y - scaled * (x / z)"],
    sum_to=["x", "y", "z"],
)


def fused_forward(x, y, z):
    return fused(x, y, z)


def fused_backward(grad_out, x, y, z):
    return gradients(*grad_out, x, y, z)


class TestFused(OpTest):
    op = fused_forward
    backward = fused_backward
    framework = "cupy"
    inputs = {"x": Tensor("rows", "cols"), "y": Tensor("cols"), "z": Tensor("rows", 1, low=0.5, high=4)}
    dtypes = ["float32", "float16", "bfloat16"]

    def reference(self, x, y, z):
        return x + y * z, x / z
