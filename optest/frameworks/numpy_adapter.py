import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np

from .array_tracer import trace
from .base import Allocate, Array, Device, Framework, Tracer
from .patching import patched


class Adapter(Framework):
    name = "numpy"
    has_views = True

    @property
    def unfenced(self) -> str:  # type: ignore[override]
        if _compiler_loaded():
            return "the kernel's allocations (Numba is loaded)"
        return "NumPy memory not made by np.empty or np.empty_like"

    def owns(self, value: object) -> bool:
        return isinstance(value, np.ndarray | np.generic)

    def to_numpy(self, array: Array) -> np.ndarray:
        return np.asarray(array)

    def from_numpy(self, array: np.ndarray, device: Device) -> Array:
        return array

    def view(
        self, memory: Array, dtype: np.dtype, shape: Sequence[int], strides: Sequence[int], start: int
    ) -> Array:
        return np.ndarray(shape, dtype, memory, start, [stride * dtype.itemsize for stride in strides])

    def layout(self, array: Array) -> tuple[Sequence[int], int]:
        array = np.asarray(array)
        return array.strides, array.ctypes.data

    def intercept_allocations(self, device: Device, allocate: Allocate) -> AbstractContextManager[object]:
        def stand_in(name: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            array = original(*args, **kwargs)
            if type(array) is not np.ndarray or array.dtype.hasobject or not array.nbytes:
                return array
            memory, start = allocate(array.nbytes)
            return np.ndarray(array.shape, array.dtype, memory, start, array.strides)

        return nullcontext() if _compiler_loaded() else patched([(np, "empty"), (np, "empty_like")], stand_in)

    def tracer(self, function: Callable[[Sequence[Array]], Sequence[Array]]) -> Tracer:
        return partial(trace, function)


def _compiler_loaded() -> bool:
    # Numba knows NumPy's functions by identity, and cannot compile a call of a stand-in.
    return "numba" in sys.modules
