"""Times assert_close beside torch's and NumPy's, and the bfloat16 conversions beside ml_dtypes."""

import sys
import time
import tracemalloc
from contextlib import suppress

import ml_dtypes
import numpy as np
import torch

import optest


def fastest(calls, repeats=5):
    """The least time of each call, taken in turns."""
    times = dict.fromkeys(calls, np.inf)
    for _ in range(repeats):
        for name, call in calls.items():
            started = time.perf_counter()
            call()
            times[name] = min(times[name], time.perf_counter() - started)
    return times


def pair(size, dtype, device):
    expected = torch.randn(size, device=device, dtype=torch.float64 if dtype == torch.float64 else None)
    actual = expected * (1 + torch.finfo(dtype).eps / 4 * torch.randn_like(expected))
    return actual.to(dtype), expected.to(dtype)


def on_cpu(dtype):
    actual, expected = pair(2**24, dtype, "cpu")
    calls = {
        "optest": lambda: optest.assert_close(actual, expected),
        "torch": lambda: torch.testing.assert_close(actual, expected, rtol=2e-2, atol=1e-5),
    }
    if dtype != torch.bfloat16:
        calls["NumPy"] = lambda: np.testing.assert_allclose(actual.numpy(), expected.numpy(), 2e-2, 1e-5)
    times = fastest(calls)
    tracemalloc.start()
    calls["optest"]()
    extra = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    ours = times.pop("optest")
    peers = ", ".join(f"{spent / ours:.1f}x faster than {name}" for name, spent in times.items())
    print(f"16M {dtype} on the CPU: {ours * 1e3:.0f} ms, {peers}, {extra / 2**20:.1f} MB extra")


def on_gpu(dtype):
    actual, expected = pair(10**8, dtype, "cuda")
    calls = {
        "optest": lambda: optest.assert_close(actual, expected),
        "torch": lambda: torch.testing.assert_close(actual, expected, rtol=2e-2, atol=1e-5),
    }
    times, extra = fastest(calls, 9), {}
    for name, call in calls.items():
        torch.cuda.reset_peak_memory_stats()
        call()
        extra[name] = (torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) / 2**20
    with suppress(ImportError, TypeError):
        import cupy

        arrays = cupy.from_dlpack(actual), cupy.from_dlpack(expected)
        times |= fastest({"optest on CuPy arrays": lambda: optest.assert_close(*arrays)})
    figures = (
        f"{name} {spent * 1e3:.2f} ms" + (f" and {extra[name]:.0f} MB" if name in extra else "")
        for name, spent in times.items()
    )
    print(f"100M {dtype} on {torch.cuda.get_device_name()}: {', '.join(figures)}")


def conversions(size):
    values = np.random.default_rng(0).normal(size=size).astype(np.float32)
    narrow = values.astype(ml_dtypes.bfloat16)
    bits = narrow.view(np.uint16)
    calls = {
        "to": lambda: optest.convert_float_to_uint16(values),
        "astype to": lambda: values.astype(ml_dtypes.bfloat16),
        "from": lambda: optest.convert_uint16_to_float(bits),
        "astype from": lambda: narrow.astype(np.float32),
    }
    times = fastest(calls, 15)
    ratios = (f"{way} bfloat16 {times[way] / times['astype ' + way]:.2f}x" for way in ("to", "from"))
    print(f"{size:,} elements, time over ml_dtypes' astype: {', '.join(ratios)}")


if __name__ == "__main__":
    print(f"torch {torch.__version__}, {torch.get_num_threads()} thread(s)")
    for dtype in (torch.float32, torch.float64, torch.float16, torch.bfloat16):
        on_gpu(dtype) if "--gpu" in sys.argv else on_cpu(dtype)
    for size in () if "--gpu" in sys.argv else (10**5, 2**24):
        conversions(size)
