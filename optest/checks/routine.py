"""A function of some framework's arrays, called with NumPy arrays."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import numpy as np

from ..frameworks import Array, Device, Framework, framework_of
from ..numerics.dtypes import COMPLEX128, FLOAT64, as_dtype, convert, with_precision
from ..numerics.sensitivity import Values
from ..records import Record

NewArray = Callable[[tuple[int, ...], np.dtype], Array]
Flat = Callable[[Sequence[Array], NewArray], Sequence[Array]]
"""Arrays in, arrays out, None for an absent one. Buffers that it writes into come from the `NewArray`."""
Derive = Callable[[int, Sequence[int]], Flat]
"""From the number of outputs and the inputs to differentiate: (cotangents, inputs) to those gradients."""

_64_BITS = frozenset([FLOAT64, COMPLEX128, np.dtype("int64"), np.dtype("uint64")])


@dataclass(frozen=True)
class Routine:
    function: Flat
    framework: Framework
    device: Device
    record: Record
    """Counts the runs."""
    precision: np.dtype | None = None
    """The float type that arguments are converted to, if any."""
    stated: tuple[Derive | None, ...] = ()
    """The backward, then its backward, where the user wrote them."""
    overwrites: bool = False

    def __call__(self, args: Values) -> Values:
        with self.active(args):
            return self.run([None if arg is None else self._copy(arg) for arg in args], self.zeros)

    def active(self, args: Values) -> AbstractContextManager[object]:
        if self.precision is None:
            wide = any(arg is not None and arg.dtype in _64_BITS for arg in args)
        else:
            wide = self.precision == FLOAT64
        return self.framework.activate(self.device, wide=wide)

    def run(self, arrays: Sequence[Array], new_array: NewArray) -> Values:
        self.record.runs += 1
        with np.errstate(all="ignore"):
            return [self._host_copy(result) for result in self.function(arrays, new_array)]

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        return self.framework.from_numpy(np.zeros(shape, dtype), self.device)

    def backward(self, outputs: int, wrt: Sequence[int]) -> "Routine | None":
        if self.stated and self.stated[0]:
            function = self.stated[0](outputs, wrt)
        elif self.framework.differentiates:
            function = self._differentiated(outputs, wrt)
        else:
            return None
        return replace(self, function=function, stated=self.stated[1:], overwrites=False)

    def _differentiated(self, outputs: int, wrt: Sequence[int]) -> Flat:
        def backward(arrays: Sequence[Array], new_array: NewArray) -> list[Array]:
            cotangents, inputs = arrays[:outputs], arrays[outputs:]

            def forward(*varied: Array) -> Sequence[Array]:
                # Automatic differentiation lets no one write into a leaf.
                given = {k: x * 1 if self.overwrites else x for k, x in zip(wrt, varied, strict=True)}
                return self.function([given.get(k, x) for k, x in enumerate(inputs)], new_array)

            leaves = [inputs[k] for k in wrt]
            grads = self.framework.vjp(forward, leaves, cotangents)
            return [
                self.zeros(tuple(x.shape), as_dtype(x.dtype)) if grad is None else grad
                for grad, x in zip(grads, leaves, strict=True)
            ]

        return backward

    def _copy(self, arg: np.ndarray) -> Array:
        ready = arg if self.precision is None else convert(arg, with_precision(arg.dtype, self.precision))
        return self.framework.from_numpy(np.array(ready, order="C", copy=ready is arg or None), self.device)

    def _host_copy(self, result: Array) -> np.ndarray | None:
        # A copy, because the kernel may hand the same memory to its next caller.
        if result is None:
            return None
        owner = self.framework if self.framework.owns(result) else framework_of(result)
        return np.array(owner.to_numpy(result) if owner else result, order="C")
