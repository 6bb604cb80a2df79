"""The declared form: a kernel, its backward and a reference. optest writes the tests."""

import numpy as np

from optest import OpTest, Tensor


def rms_norm(x, w, eps):
    wide = x.astype(np.float32)
    return (wide / np.sqrt((wide * wide).mean(-1, keepdims=True) + eps) * w).astype(x.dtype)


def rms_norm_backward(grad, x, w, eps):
    wide, grad = x.astype(np.float32), grad.astype(np.float32)
    scale = 1 / np.sqrt((wide * wide).mean(-1, keepdims=True) + eps)
    unit, pulled = wide * scale, grad * w
    dx = scale * (pulled - unit * (pulled * unit).mean(-1, keepdims=True))
    return dx.astype(x.dtype), (grad * unit).sum(0).astype(w.dtype)


class TestRmsNorm(OpTest):
    op = rms_norm
    backward = rms_norm_backward
    inputs = {"x": Tensor("rows", "cols"), "w": Tensor("cols")}
    attrs = {"eps": 1e-6}
    dtypes = ["float32", "float16", "bfloat16"]

    def reference(self, x, w, eps):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * w
