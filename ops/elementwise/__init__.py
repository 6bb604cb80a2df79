"""The elementwise operators."""

import numpy as np

from optest import ArraySpec, register_kernel, register_operator

__all__ = ["relu", "relu_grad"]


def relu(x: np.ndarray) -> np.ndarray:
    return np.where(x <= 0, np.zeros((), x.dtype), x)


def relu_grad(grad_out: np.ndarray, x: np.ndarray) -> np.ndarray:
    return np.where(x <= 0, np.zeros((), x.dtype), grad_out)


register_operator("relu", inputs=["X"], outputs=["Out"], infer=lambda x: [ArraySpec(x.shape, x.dtype)])
register_kernel(
    "relu",
    place="cpu",
    dtypes=["float64", "float32", "float16", "bfloat16", "int32", "int64"],
    forward=relu,
    backward=lambda grad_out, x: (relu_grad(grad_out, x),),
)
