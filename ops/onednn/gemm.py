"""Short float32 products of row-major arrays, through oneDNN's sgemm.

That is one call into the library where a primitive takes six, and those take longer than such a product.
"""

from collections.abc import Callable, Sequence
from ctypes import c_char, c_float, c_int64, c_void_p
from functools import lru_cache
from typing import Any

import numpy as np

from ..dense.geometry import Geometry
from .array import OneDNNArray
from .descriptors import Shape, row_major
from .library import api
from .memory import address_of, allocate

_FLOAT32 = np.dtype(np.float32)
_CONTIGUOUS_AND_ALIGNED = 0x101
"""In NumPy's flags."""
_FEW_MULTIPLICATIONS = 1 << 20
"""About 20 microseconds of work."""
_pointer = c_void_p.from_param


def plain(*values: Any) -> list[Any] | None:
    """The values as NumPy arrays that sgemm can read, or None if one is not. The last may be None."""
    arrays: list[Any] = []
    for value in values:
        if type(value) is OneDNNArray and value.descriptor.is_row_major:
            value = value.to_numpy()
        if type(value) is np.ndarray:
            if value.dtype is not _FLOAT32 or ~value.flags.num & _CONTIGUOUS_AND_ALIGNED:
                return None
        elif value is not None or len(arrays) < len(values) - 1:
            return None
        arrays.append(value)
    return arrays


def is_short(geometry: Geometry) -> bool:
    work = geometry.rows * geometry.depth * geometry.width
    return work > 0 and (geometry.rows == 1 or work <= _FEW_MULTIPLICATIONS)


def affine(geometry: Geometry, input: np.ndarray, w: np.ndarray, bias: np.ndarray | None) -> OneDNNArray:
    _, rows, depth, width, shape, _ = geometry
    return _product("NN", rows, depth, width, shape, bias is not None)(address_of(input), address_of(w), bias)


def grads(geometry: Geometry, arrays: Sequence[Any], needs: Sequence[bool]) -> tuple[OneDNNArray | None, ...]:
    """`arrays` are grad_out, input, w and bias."""
    (_, rows, depth, width, _, _), (grad_out, input, w, bias) = geometry, arrays
    grad, of_input, of_w, of_bias = address_of(grad_out), None, None, None
    if needs[0]:
        of_input = _product("NT", rows, width, depth, input.shape)(grad, address_of(w))
    if needs[1]:
        of_w = _product("TN", depth, rows, width, w.shape)(address_of(input), grad)
    if bias is not None and needs[2]:
        ones = _ones(rows)
        of_bias = _product("NN", 1, rows, width, bias.shape)(address_of(ones), grad)
    return of_input, of_w, of_bias


@lru_cache(maxsize=16)
def _ones(count: int) -> np.ndarray:
    return np.ones(count, _FLOAT32)


@lru_cache(maxsize=1024)
def _product(
    turns: str, rows: int, depth: int, width: int, shape: Shape, adds: bool = False
) -> Callable[..., OneDNNArray]:
    """From the factors' addresses to their product. `turns` has T for one that is stored transposed."""
    sgemm, descriptor, size = api().sgemm, row_major(shape, _FLOAT32), c_int64.from_param
    # Converting the arguments at each call would take longer than a tiny product.
    first_turn, second_turn = map(c_char.from_param, turns.encode())
    m, n, k, alpha, beta = size(rows), size(width), size(depth), *map(c_float.from_param, (1, adds))
    first_pitch, second_pitch = m if turns[0] == "T" else k, k if turns[1] == "T" else n

    def product(first: int, second: int, bias: np.ndarray | None = None) -> OneDNNArray:
        memory, address = allocate(descriptor.nbytes, _FLOAT32)
        if adds:
            memory.reshape(rows, width)[...] = bias
        a, b, c = _pointer(first), _pointer(second), _pointer(address)
        sgemm(first_turn, second_turn, m, n, k, alpha, a, first_pitch, b, second_pitch, beta, c, n)
        return OneDNNArray(shape, descriptor, memory, address)

    return product
