"""Launches a kernel whose arguments are addresses and constants, in half the time of CuPy's own call."""

import struct
import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

Launcher = Callable[[int, Sequence[int]], None]
"""Takes a stream and the addresses."""


class _Arguments(threading.local):
    """Each thread has its own, because the driver reads them without the GIL."""

    def __init__(self, addresses: int, constants: Sequence[np.ndarray]) -> None:
        runtime = sys.modules["cupy"].cuda.runtime
        # The driver needs a context, which a new thread lacks.
        runtime.setDevice(runtime.getDevice())
        slots = np.zeros((addresses, 1), np.uint64)
        self._table = np.array([argument.ctypes.data for argument in (*slots, *constants)], np.uint64)
        self.fill = partial(struct.Struct(f"{addresses}Q").pack_into, slots.data, 0)
        self.table_address = self._table.ctypes.data


def bind(kernel: Any, grid: Sequence[int], threads: int, addresses: int, *constants: np.ndarray) -> Launcher:
    """For a `cupy.RawKernel` that takes this many addresses, and then the bytes of each constant."""
    launch_kernel, shared_bytes = sys.modules["cupy"].cuda.driver.launchKernel, 0
    start = partial(launch_kernel, kernel.kernel.ptr, *(*grid, 1, 1)[:3], threads, 1, 1, shared_bytes)
    arguments = _Arguments(addresses, constants)

    def launch(stream: int, addresses: Sequence[int]) -> None:
        arguments.fill(*addresses)
        start(stream, arguments.table_address, 0)

    return launch
