"""One elementwise operator: checks a call, then hands it to NumPy or to CUDA."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

import numpy as np

from optest import ArraySpec, UsageError, as_dtype

from ..cuda.arrays import Array, check_cotangent, on_gpu
from ..cuda.broadcasting import Broadcast, Shape, broadcast
from . import blocks
from .formulas import FORMULAS

if TYPE_CHECKING:
    from .functors import Kernels

REAL = ("float64", "float32", "float16", "bfloat16", "int32", "int64")
COMPLEX = ("complex64", "complex128")
_DIVIDING = ("elementwise_div", "elementwise_mod")


class Elementwise:
    def __init__(self, op_type: str, dtypes: Sequence[str]) -> None:
        self.op_type, self.dtypes = op_type, tuple(map(as_dtype, dtypes))
        self._dtype_set = frozenset(self.dtypes)

        self._frame = lru_cache(256)(self._line_up)

    def infer(self, *inputs: Array, axis: int = -1) -> list[ArraySpec]:
        operands = dict(zip("xy", inputs, strict=False))
        return [ArraySpec(self.frame(operands, axis).shape, self._dtype(operands))]

    def forward(self, operands: dict[str, Array], axis: int) -> Array:
        gpu, dtype = on_gpu(self.op_type, **operands), self._dtype(operands)
        if dtype.kind == "i" and self.op_type in _DIVIDING and 0 not in self.frame(operands, axis).shape:
            self._refuse_zero(operands["y"], gpu)
        if gpu:
            return self._kernels.forward(*operands.values(), axis=axis)
        inputs = list(map(np.asarray, operands.values()))
        return blocks.forward(FORMULAS[self.op_type], self.frame(operands, axis), inputs)

    def backward(
        self, grad_out: Array, operands: dict[str, Array], axis: int, needs_grad: Sequence[bool]
    ) -> tuple[Array | None, ...]:
        arrays = {**operands, "grad_out": grad_out}
        gpu, dtype = on_gpu(self.op_type, **arrays), self._dtype(arrays)
        if dtype.kind == "i":
            raise UsageError(f"{self.op_type} has no gradient for integers, but x is {dtype}.")
        if not isinstance(needs_grad, tuple | list) or len(needs_grad) != len(operands):
            raise UsageError(f"{self.op_type} needs a flag for each input, but needs_grad={needs_grad!r}.")
        frame = self.frame(operands, axis)
        check_cotangent(self.op_type, grad_out, frame.shape)
        if gpu:
            gradients = self._kernels.backward(grad_out, *operands.values(), axis=axis, wanted=needs_grad)
            return gradients if len(operands) > 1 else (gradients,)
        inputs = list(map(np.asarray, operands.values()))
        return blocks.backward(FORMULAS[self.op_type], frame, np.asarray(grad_out), inputs, needs_grad)

    def frame(self, operands: dict[str, Array], axis: int) -> Broadcast:
        line_up = self._frame if isinstance(axis, int) else self._line_up
        return line_up(axis, *[array.shape for array in operands.values()])

    def _line_up(self, axis: int, *shapes: Shape) -> Broadcast:
        return broadcast(self.op_type, dict(zip("xy", shapes, strict=False)), axis)

    @cached_property
    def _kernels(self) -> "Kernels":
        from .functors import KERNELS

        return KERNELS[self.op_type]

    def _dtype(self, arrays: dict[str, Array]) -> np.dtype:
        dtype = arrays["x"].dtype
        if dtype not in self._dtype_set:
            choices = ", ".join(map(str, self.dtypes))
            raise UsageError(f"{self.op_type} cannot take x of dtype {dtype}. Use one of: {choices}.")
        for name, array in arrays.items():
            if array.dtype != dtype:
                raise UsageError(
                    f"{self.op_type} needs {name} to be {dtype}, as x is, but it is {array.dtype}."
                )
        return dtype

    def _refuse_zero(self, y: Array, gpu: bool) -> None:
        """On a GPU this waits for the stream."""
        if _count_zeros_on_gpu(y) if gpu else not y.all():
            raise UsageError(f"{self.op_type} cannot divide integers by zero, but y holds a 0.")


def _count_zeros_on_gpu(y: Array) -> float:
    from .functors import COUNT_ZEROS

    # The second input only lends its shape to the sum. A float count cannot wrap around to zero.
    return float(COUNT_ZEROS(y, y[(0,) * y.ndim + (...,)], out_dtypes=["float32"]))
