"""What the plugin asks of the CUDA driver. Asking the driver covers CuPy, torch, JAX and Triton alike."""

import os
import subprocess
import sys
from functools import cache
from typing import Any

TURN_VARIABLE = "OPTEST_GPU_TURN"
_LIBRARY = "libcuda.so.1"
# The results, from cuda.h, after which a context is unusable: illegal accesses, traps, hardware faults.
_STICKY = frozenset({214, 220, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911})
_COUNT_DEVICES = f"""
import ctypes
driver, count = ctypes.CDLL({_LIBRARY!r}), ctypes.c_int()
driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
print(count.value)
"""


def sticky_error() -> str | None:
    """Wait for this process's GPU work, and name the error that has ruined its context, if one has."""
    from ctypes import byref, c_char_p

    for ordinal in range(_started_devices()):
        code = _synchronize(ordinal)
        if code in _STICKY:
            name = c_char_p()
            _driver().cuGetErrorName(code, byref(name))
            return name.value.decode() if name.value else f"CUDA error {code}"
    return None


@cache
def take_turn(turn: int) -> bool:
    """Make the `turn`th visible GPU this process's device 0. False if CUDA started before it could.

    The list is rotated, not cut, so a test that needs two GPUs gives the same verdict on any worker.
    """
    # By default JAX takes three quarters of a GPU, which leaves none for a second worker.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if turn == 0:
        return True
    if started := _started_devices():
        return turn % started == 0
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    # CUDA ignores the list from its first invalid entry on, so only those that it counts may move.
    count = _count_devices()
    visible = listed.split(",")[:count] if listed else [str(index) for index in range(count)]
    if count > 1:
        first = turn % count
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(visible[first:] + visible[:first])
    return True


def _count_devices() -> int:
    # In another process, because CUDA reads CUDA_VISIBLE_DEVICES once, when it starts.
    counted = subprocess.run([sys.executable, "-I", "-S", "-c", _COUNT_DEVICES], capture_output=True)
    return int(counted.stdout) if counted.returncode == 0 else 0


@cache
def _driver() -> Any:
    """The driver, or OSError (which is not cached) while nothing else has loaded it."""
    from ctypes import CDLL

    return CDLL(_LIBRARY, mode=getattr(os, "RTLD_NOLOAD", 0))


def _started_devices() -> int:
    """How many devices CUDA sees, or 0 if it has not started. This does not start it."""
    from ctypes import byref, c_int

    count = c_int()
    try:
        _driver().cuDeviceGetCount(byref(count))
    except OSError:
        return 0
    return count.value


def _synchronize(ordinal: int) -> int:
    """The driver's result of waiting for a device. One that has no context is not given one."""
    from ctypes import byref, c_int, c_uint, c_void_p

    driver, device, active, context = _driver(), c_int(), c_int(), c_void_p()
    code = driver.cuDeviceGet(byref(device), ordinal)
    code = code or driver.cuDevicePrimaryCtxGetState(device, byref(c_uint()), byref(active))
    if code or not active.value:
        return code
    if code := driver.cuDevicePrimaryCtxRetain(byref(context), device):
        return code
    if not (code := driver.cuCtxPushCurrent_v2(context)):
        code = driver.cuCtxSynchronize()
        driver.cuCtxPopCurrent_v2(byref(context))
    driver.cuDevicePrimaryCtxRelease_v2(device)
    return code
