"""Holds a CUDA stream up."""

import ctypes
from functools import cache
from typing import Any


def hold_stream(handle: int, seconds: float) -> None:
    """Queue a sleep on the host. A spinning kernel would take the GPU from every other worker."""
    launch, sleep = _functions()
    if status := launch(ctypes.c_void_p(handle), sleep, ctypes.c_void_p(int(seconds * 1e6))):
        raise RuntimeError(f"cuLaunchHostFunc failed with CUDA error {status}.")


@cache
def _functions() -> tuple[Any, Any]:
    # The callback's one pointer argument reaches usleep as its microseconds.
    return ctypes.CDLL("libcuda.so.1").cuLaunchHostFunc, ctypes.cast(
        ctypes.CDLL(None).usleep, ctypes.c_void_p
    )
