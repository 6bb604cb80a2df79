"""Times GPU work with events, and measures the copy bandwidth that gives memory-bound kernels their floor."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import product
from statistics import median
from typing import Any

import cupy
import numpy as np

_HOLD = """
extern "C" __global__ void hold(long long cycles) {
    for (long long start = clock64(); clock64() - start < cycles;) {}
}
"""


def card() -> str:
    return cupy.cuda.runtime.getDeviceProperties(cupy.cuda.runtime.getDevice())["name"].decode()


def device_microseconds(calls: Sequence[Callable[[], object]], batch: int = 10, repeats: int = 5) -> float:
    """The median time of one call on the GPU. `calls` are taken in turn, so that they can outgrow the cache.

    Each batch is queued behind a waiting kernel, which keeps the host's share out of the figure.
    """
    calls = list(calls) * -(-batch // len(calls))
    times, host_seconds = [], 0.0
    for _ in range(repeats + 2):
        start, end = cupy.cuda.Event(), cupy.cuda.Event()
        _hold()((1,), (1,), (np.int64(min(host_seconds, 0.02) * 3e9),))
        began = time.perf_counter()
        start.record()
        for call in calls:
            call()
        end.record()
        host_seconds = time.perf_counter() - began
        end.synchronize()
        times.append(cupy.cuda.get_elapsed_time(start, end) * 1e3 / len(calls))
    return median(times[2:])


def host_microseconds(
    calls: Mapping[str, Callable[[], object]], batch: int = 200, rounds: int = 75
) -> dict[str, float]:
    """The median time that the host spends on each call. They take turns, so noise falls on all alike."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _, (name, call) in product(range(rounds), calls.items()):
        cupy.cuda.runtime.deviceSynchronize()
        began = time.perf_counter()
        for _ in range(batch):
            call()
        times[name].append((time.perf_counter() - began) * 1e6 / batch)
    return {name: median(samples) for name, samples in times.items()}


def copy_bytes_per_microsecond(nbytes: int = 1 << 30) -> float:
    """Bytes read plus bytes written by a device-to-device copy."""
    source = cupy.random.default_rng(0).random(nbytes // 4, np.float32)
    target = cupy.empty_like(source)
    return 2 * nbytes / device_microseconds([lambda: target.data.copy_from_device_async(source.data, nbytes)])


@cache
def _hold() -> Any:
    return cupy.RawKernel(_HOLD, "hold")
