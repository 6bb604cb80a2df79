"""Times check_grad beside torch.autograd.gradcheck, and counts its runs on large inputs."""

import statistics
import time
from contextlib import suppress

import ml_dtypes
import numpy as np
import torch
from gradient_memory import softmax, softmax_backward
from torch.nn import functional

import optest

rng = np.random.default_rng(0)


def seconds(call):
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def beside_gradcheck(name, op, *shapes):
    inputs = tuple(torch.tensor(rng.normal(size=shape), requires_grad=True) for shape in shapes)
    first = seconds(lambda: optest.check_grad(op, inputs))
    ours, theirs = [], []
    for _ in range(3):
        ours += [seconds(lambda: optest.check_grad(op, inputs)) for _ in range(7)]
        theirs.append(seconds(lambda: torch.autograd.gradcheck(op, inputs)))
    fast, slow = statistics.median(ours), statistics.median(theirs)
    print(
        f"{name}: check_grad {fast * 1e3:.1f} ms (first call {first * 1e3:.0f} ms), "
        f"gradcheck {slow:.2f} s, {slow / fast:.0f}x"
    )


def runs_with_wide_backward():
    for size in (10**3, 10**5, 10**7):
        x = rng.normal(size=size)
        started = time.perf_counter()
        record = optest.check_grad(np.sin, (x,), backward=lambda grad, x: grad * np.cos(x))
        print(f"sin of {size:,} float64: {record.runs} runs, {time.perf_counter() - started:.2f} s")

    def one_wrong(grad, x):
        result = grad * np.cos(x)
        result[7_654_321] *= -1
        return result

    started = time.perf_counter()
    try:
        optest.check_grad(np.sin, (x,), backward=one_wrong)
    except optest.KernelError as error:
        print(f"one wrong element: found at {error.findings[0].index}, {time.perf_counter() - started:.1f} s")
    else:
        print("one wrong element: MISSED")


def failures_in_a_long_row():
    x = rng.normal(size=(1, 10**6)).astype(np.float32)

    def check(factors):
        with suppress(optest.KernelError):
            optest.check_grad(softmax, (x,), backward=lambda g, x: softmax_backward(g, x) * factors)
            return "passed"
        return "failed"

    one_wrong = np.ones_like(x)
    one_wrong[0, 123_456] = 2
    for name, factors in {"right": 1, "2% out": 1.02, "one element": one_wrong, "0.05% out": 1.0005}.items():
        started = time.perf_counter()
        print(f"softmax of a row of 1M, {name}: {check(factors)} in {time.perf_counter() - started:.1f} s")


def in_bfloat16(function):
    def kernel(*arrays):
        results = function(*(x.astype(np.float32) for x in arrays))
        narrow = [x.astype(ml_dtypes.bfloat16) for x in (results if type(results) is tuple else [results])]
        return narrow[0] if len(narrow) == 1 else tuple(narrow)

    return kernel


def rms_norm(x, w):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * w


def rms_norm_backward(grad, x, w):
    scale = 1 / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)
    unit = x * scale
    return scale * (grad * w - unit * (grad * w * unit).mean(-1, keepdims=True)), (grad * unit).sum(0)


def runs_with_forward_only(name, forward, backward, *shapes):
    inputs = tuple(rng.normal(size=shape).astype(ml_dtypes.bfloat16) for shape in shapes)
    started = time.perf_counter()
    record = optest.check_grad(
        in_bfloat16(forward), inputs, backward=in_bfloat16(backward), reference=forward
    )
    one_by_one = 2 * sum(x.size for x in inputs)
    limits = [note for note in record.notes if not note.startswith("Not fenced")]
    print(
        f"{name} in bfloat16: {record.runs} runs, 1/{one_by_one // record.runs} of one element at a time, "
        f"{time.perf_counter() - started:.1f} s, {' '.join(limits) or 'every element covered'}"
    )


if __name__ == "__main__":
    print(f"torch {torch.__version__}, {torch.get_num_threads()} thread(s)")
    beside_gradcheck(
        "conv2d 2x8x16x16", lambda x, w: functional.conv2d(x, w, padding=1), (2, 8, 16, 16), (8, 8, 3, 3)
    )
    beside_gradcheck(
        "layer norm 16x256", lambda x, w, b: functional.layer_norm(x, (256,), w, b), (16, 256), 256, 256
    )
    runs_with_wide_backward()
    failures_in_a_long_row()
    runs_with_forward_only("RMSNorm 64x4096", rms_norm, rms_norm_backward, (64, 4096), 4096)
    runs_with_forward_only("tanh of 1M", np.tanh, lambda grad, x: grad / np.cosh(x) ** 2, 2**20)
