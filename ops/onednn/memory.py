"""Uninitialised memory for results and scratch space."""

import ctypes
from collections.abc import Callable
from contextvars import ContextVar

import numpy as np

# A cache line, and the width of the widest vector loads.
_ALIGNMENT = 64
_BYTES = np.dtype(np.uint8)
_LARGEST_KEPT_SCRATCH = 64 << 20
_read_pointer = ctypes.c_size_t.from_address

allocator: ContextVar[Callable[[int], tuple[np.ndarray, int]] | None] = ContextVar("allocator", default=None)
"""Where set, turns a size into a uint8 array and the start of its usable bytes. optest fences them so."""


def address_of(array: np.ndarray) -> int:
    """`array.ctypes.data`, several times as quickly. NumPy's ABI puts it right after the object header."""
    return _read_pointer(id(array) + object.__basicsize__).value


def allocate(nbytes: int, dtype: np.dtype) -> tuple[np.ndarray, int]:
    """A flat array and its address."""
    if nbytes and (custom := allocator.get()):
        raw, start = custom(nbytes)
        address = address_of(raw)
    else:
        raw = np.empty(nbytes + _ALIGNMENT, _BYTES)
        address = address_of(raw)
        start = -address % _ALIGNMENT
    return np.ndarray(nbytes // dtype.itemsize, dtype, raw, start), address + start


class Scratch:
    """One buffer that serves each primitive in turn, because fresh pages cost as much as a short product."""

    def __init__(self) -> None:
        self._kept = np.empty(0, _BYTES), 0

    def borrow(self, nbytes: int) -> tuple[np.ndarray, int]:
        """At least `nbytes` and their address, until the next call."""
        if allocator.get() or nbytes > _LARGEST_KEPT_SCRATCH:
            return allocate(nbytes, _BYTES)
        if nbytes > len(self._kept[0]):
            self._kept = allocate(nbytes, _BYTES)
        return self._kept
