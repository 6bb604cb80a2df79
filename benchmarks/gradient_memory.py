"""The peak memory of check_grad on the CPU, in multiples of the input's bytes, by its route to the truth.

Each figure is the rise of the peak resident set in a fresh process, after a small check has loaded the code.
It includes what the kernel and the reference allocate, but not the input itself.
"""

import argparse
import itertools
import multiprocessing
import resource
import time

import numpy as np

import optest

COLUMNS = 1000
ROUTES = ("autograd", "wide backward", "differences")


def tanh(x):
    return np.tanh(x)


def tanh_backward(grad, x):
    return grad / np.cosh(x) ** 2


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def softmax_backward(grad, x):
    y = softmax(x)
    return y * (grad - (grad * y).sum(-1, keepdims=True))


OPS = {"tanh": (tanh, tanh_backward), "softmax": (softmax, softmax_backward)}


def kernel(function):
    """It works in float32, or in float64 if it is given that."""

    def run(*arrays):
        work = np.float64 if arrays[0].itemsize == 8 else np.float32
        return function(*(x.astype(work, copy=False) for x in arrays)).astype(arrays[0].dtype, copy=False)

    return run


def prepared(op, route, dtype, elements):
    """The check, and its input's bytes."""
    rng, x = np.random.default_rng(0), np.empty((elements // COLUMNS, COLUMNS), optest.as_dtype(dtype))
    for row in x:  # A wide copy of it all would raise the peak before the check.
        row[:] = rng.normal(size=COLUMNS)
    if route == "autograd":
        import torch

        function = {"tanh": torch.tanh, "softmax": lambda x: torch.softmax(x, -1)}[op]
        tensor = torch.from_numpy(x.view(np.uint8)).view(getattr(torch, dtype))
        return lambda: optest.check_grad(function, (tensor,), reference=lambda x: function(x)), x.nbytes
    forward, backward = OPS[op]
    # Beside a reference, a hand-written backward is never given a wider type than the caller's.
    reference = forward if route == "differences" else None
    return lambda: optest.check_grad(
        kernel(forward), (x,), backward=kernel(backward), reference=reference
    ), x.nbytes


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def measure(op, route, dtype, elements):
    prepared(op, route, dtype, COLUMNS)[0]()
    check, size = prepared(op, route, dtype, elements)
    before, started = peak_bytes(), time.perf_counter()
    record = check()
    print(
        f"{op}, {route}, {dtype}: {(peak_bytes() - before) / size:.1f}x, {record.runs} runs, "
        f"{time.perf_counter() - started:.0f} s",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--elements", type=int, default=10**7)
    parser.add_argument("--ops", nargs="+", choices=OPS, default=OPS)
    parser.add_argument("--routes", nargs="+", choices=ROUTES, default=ROUTES)
    parser.add_argument("--dtypes", nargs="+", default=["float64", "float32", "bfloat16"])
    asked = parser.parse_args()
    for case in itertools.product(asked.ops, asked.routes, asked.dtypes):
        process = multiprocessing.get_context("spawn").Process(target=measure, args=(*case, asked.elements))
        process.start()
        process.join()
