"""Uninitialised memory for results and scratch space."""

import ctypes
from collections.abc import Callable
from contextvars import ContextVar

import numpy as np

# A cache line, and the width of the widest vector loads.
_ALIGNMENT = 64

allocator: ContextVar[Callable[[int], tuple[np.ndarray, int]] | None] = ContextVar("allocator", default=None)
"""Where set, turns a size into a uint8 array and the start of its usable bytes. optest fences them so."""


def allocate(nbytes: int, dtype: np.dtype) -> tuple[np.ndarray, int]:
    """A flat array and its address."""
    if nbytes and (custom := allocator.get()):
        raw, start = custom(nbytes)
        address = raw.ctypes.data
    else:
        raw = np.empty(nbytes + _ALIGNMENT, np.uint8)
        # Several times as quick as raw.ctypes.data.
        address = ctypes.addressof(ctypes.c_char.from_buffer(raw.data))
        start = -address % _ALIGNMENT
    return np.ndarray(nbytes // dtype.itemsize, dtype, raw, start), address + start
