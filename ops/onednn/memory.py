"""Uninitialised memory for results and scratch space."""

import ctypes
from collections.abc import Callable
from contextvars import ContextVar

import numpy as np

# A cache line, and the width of the widest vector loads.
_ALIGNMENT = 64

allocator: ContextVar[Callable[[int, np.dtype], np.ndarray] | None] = ContextVar("allocator", default=None)
"""Where set, gives each buffer from its length and dtype. It is how optest poisons and fences them."""


def allocate(nbytes: int, dtype: np.dtype) -> tuple[np.ndarray, int]:
    """A flat array and its address."""
    length = nbytes // dtype.itemsize
    if custom := allocator.get():
        buffer = custom(length, dtype)
        return buffer, buffer.ctypes.data
    raw = np.empty(nbytes + _ALIGNMENT, np.uint8)
    start = ctypes.addressof(ctypes.c_char.from_buffer(raw.data))
    skipped = -start % _ALIGNMENT
    return np.ndarray(length, dtype, raw, skipped), start + skipped
