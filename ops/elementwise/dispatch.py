"""One elementwise operator: checks a call, then hands it to NumPy or to CUDA."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from optest import ArraySpec, UsageError, as_dtype

from ..cuda.arrays import Array, check_cotangent, check_one_place, is_cupy
from ..cuda.broadcasting import Broadcast, broadcast, checked_axis
from . import blocks
from .formulas import FORMULAS

if TYPE_CHECKING:
    from .functors import Kernels

REAL = ("float64", "float32", "float16", "bfloat16", "int32", "int64")
COMPLEX = ("complex64", "complex128")
_FLOATS = [dtype for dtype in map(as_dtype, REAL) if dtype.kind != "i"]
_PROMOTED = {
    pair: as_dtype("complex128" if real == np.float64 else other)
    for real in _FLOATS
    for other in map(as_dtype, COMPLEX)
    for pair in ((real, other), (other, real))
}
"""The result's dtype for one real and one complex operand: complex, and as precise as either."""


class Elementwise:
    """Its checks read only shapes and dtypes, so the CUDA engine runs them once for each kind of call."""

    def __init__(self, op_type: str, dtypes: Sequence[str]) -> None:
        self.op_type, self.dtypes = op_type, tuple(map(as_dtype, dtypes))
        self._divides = op_type in ("elementwise_div", "elementwise_mod")
        self._promotions: dict[tuple[object, object], np.dtype] = {
            pair: dtype for pair, dtype in _PROMOTED.items() if dtype in self.dtypes
        }

    def infer(self, *inputs: Array, axis: int = -1) -> list[ArraySpec]:
        return [ArraySpec(self._check(_named(inputs), axis).shape, self._result_dtype(inputs))]

    def forward(self, inputs: tuple[Array, ...], axis: int) -> Array:
        if is_cupy(inputs[0]):
            promoted = self._promoted(inputs) if self._promotions else None
            axis = axis if type(axis) is int else checked_axis(self.op_type, axis)
            options = axis, None if promoted is None else (promoted,), None, 0
            (result,) = self.kernels.forward.run(inputs, options)
        else:
            operands = self._numpy(_named(inputs))
            frame, inputs = self._check(operands, axis), (*operands.values(),)
            result = blocks.forward(FORMULAS[self.op_type], frame, inputs, self._result_dtype(inputs))
        if self._divides and inputs[0].dtype.kind == "i" and result.size and _holds_zero(inputs[1]):
            raise UsageError(f"{self.op_type} cannot divide integers by zero, but y holds a 0.")
        return result

    def backward(
        self, grad_out: Array, inputs: Sequence[Array], axis: int, needs_grad: Sequence[bool]
    ) -> tuple[Array | None, ...]:
        if not isinstance(needs_grad, (tuple, list)) or len(needs_grad) != len(inputs):
            raise UsageError(f"{self.op_type} needs a flag for each input, but needs_grad={needs_grad!r}.")
        if is_cupy(grad_out):
            dtypes = None if self._promoted(inputs) is None else [x.dtype for x in inputs]
            gradients = self.kernels.backward(
                grad_out, *inputs, axis=axis, out_dtypes=dtypes, wanted=needs_grad
            )
            return gradients if len(inputs) > 1 else (gradients,)
        arrays = self._numpy({"grad_out": grad_out, **_named(inputs)})
        frame, (grad_out, *inputs) = self._check_backward(arrays, axis), arrays.values()
        return blocks.backward(FORMULAS[self.op_type], frame, grad_out, inputs, needs_grad)

    @cached_property
    def kernels(self) -> "Kernels":
        from .functors import kernels

        return kernels(self.op_type, self._check, self._check_backward)

    def _promoted(self, inputs: Sequence[Array]) -> np.dtype | None:
        """The result's dtype if one operand is real and the other complex. They need not be checked yet."""
        if not self._promotions:
            return None
        return self._promotions.get((getattr(inputs[0], "dtype", None), getattr(inputs[1], "dtype", None)))

    def _result_dtype(self, inputs: Sequence[Array]) -> np.dtype:
        promoted = self._promoted(inputs)
        return inputs[0].dtype if promoted is None else promoted

    def _numpy(self, arrays: dict[str, Array]) -> dict[str, np.ndarray]:
        check_one_place(self.op_type, **arrays)
        return {name: np.asarray(array) for name, array in arrays.items()}

    def _check(self, arrays: dict[str, Array], axis: int) -> Broadcast:
        dtype = arrays["x"].dtype
        if dtype not in self.dtypes:
            choices = ", ".join(map(str, self.dtypes))
            raise UsageError(f"{self.op_type} cannot take x of dtype {dtype}. Use one of: {choices}.")
        if "y" in arrays and arrays["y"].dtype != dtype and self._promoted(_operands(arrays)) is None:
            raise UsageError(f"{self.op_type} needs y to be {dtype}, as x is, but it is {arrays['y'].dtype}.")
        shapes = {name: array.shape for name, array in arrays.items() if name != "grad_out"}
        return broadcast(self.op_type, shapes, axis)

    def _check_backward(self, arrays: dict[str, Array], axis: int) -> Broadcast:
        frame, dtype = self._check(arrays, axis), self._result_dtype(_operands(arrays))
        if (given := arrays["grad_out"].dtype) != dtype:
            raise UsageError(
                f"{self.op_type} needs grad_out to be {dtype}, as its result is, but it is {given}."
            )
        if dtype.kind == "i":
            raise UsageError(f"{self.op_type} has no gradient for integers, but x is {dtype}.")
        check_cotangent(self.op_type, arrays["grad_out"], frame.shape)
        return frame


def _named(inputs: Sequence[Array]) -> dict[str, Array]:
    return dict(zip("xy", inputs, strict=False))


def _operands(arrays: dict[str, Array]) -> list[Array]:
    return [array for name, array in arrays.items() if name != "grad_out"]


def _holds_zero(y: Array) -> bool:
    """On a GPU this waits for the stream."""
    if not is_cupy(y):
        return not y.all()
    from .functors import COUNT_ZEROS

    # The second input only lends its shape to the sum. A float count cannot wrap around to zero.
    return float(COUNT_ZEROS(y, y[(0,) * y.ndim + (...,)], out_dtypes=["float32"])) > 0
