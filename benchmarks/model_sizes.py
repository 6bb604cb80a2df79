"""Times whole checks at a model's sizes, in bfloat16 and with every hazard on, beside the same test by hand.

By hand is a float32 reference, autograd and `torch.testing.assert_close` at a guessed tolerance. Each time is
for the output and all the gradients, and is the least of two after a first run that warms up.

    python benchmarks/model_sizes.py                  # on a GPU
    OMP_NUM_THREADS=1 python benchmarks/model_sizes.py --cpu
"""

import argparse
import math
import os
import resource
import sys
import tempfile
import time
import traceback
import unittest
from functools import partial

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import numpy as np
import torch
from torch.nn import functional

import optest
from optest.results.records import record_listeners
from optest.results.settings import settings


def rms_norm(x, w):
    return x * ((x * x).mean(-1, keepdims=True) + 1e-6) ** -0.5 * w


def attention(q, k, v):
    future = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool, device=q.device).triu(1)
    return (q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(future, -math.inf).softmax(-1) @ v


def fused_rms_norm(x, w):
    return functional.rms_norm(x, w.shape, w, 1e-6)


def swiglu(gate, up):
    return functional.silu(gate) * up


def cross_entropy(logits, labels):
    return functional.cross_entropy(logits, labels, reduction="none")


def flash_attention(q, k, v):
    def aligned(x):
        return x if x.data_ptr() % 16 == 0 else x.clone()

    # It ends the CUDA context on a view that starts one element in.
    output = functional.scaled_dot_product_attention(*map(aligned, (q, k, v)), is_causal=True)
    if output.requires_grad:
        output.register_hook(aligned)
    return output


# The kernel, its reference, and each input's shape. A number stands for labels below it.
GPU_CASES = {
    "RMSNorm 8192x4096": (fused_rms_norm, rms_norm, (8192, 4096), (4096,)),
    "SwiGLU 4096x14336": (swiglu, lambda g, u: g * g.sigmoid() * u, (4096, 14336), (4096, 14336)),
    "Matmul 4096x4096x4096": (torch.matmul, lambda a, b: a @ b, (4096, 4096), (4096, 4096)),
    "Causal attention 2x16x2048x128": (flash_attention, attention, *[(2, 16, 2048, 128)] * 3),
    "Cross-entropy 2048x32000": (cross_entropy, cross_entropy, (2048, 32000), 32000),
    "Cross-entropy 8192x128256": (cross_entropy, cross_entropy, (8192, 128256), 128256),
}
CPU_CASES = {
    "RMSNorm 1024x4096": (fused_rms_norm, rms_norm, (1024, 4096), (4096,)),
    "SwiGLU 1024x4096": (*GPU_CASES["SwiGLU 4096x14336"][:2], (1024, 4096), (1024, 4096)),
    "Cross-entropy 128x32000": (cross_entropy, cross_entropy, (128, 32000), 32000),
}


def draw(shapes, device):
    torch.manual_seed(0)
    return tuple(
        torch.randint(shape, shapes[0][:1], device=device)
        if isinstance(shape, int)
        else torch.randn(shape, device=device, dtype=torch.bfloat16)
        for shape in shapes
    )


def seconds(run, repeats=2):
    times = []
    for _ in range(1 + repeats):
        started = time.perf_counter()
        run()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return min(times[bool(repeats) :])


def by_hand(op, reference, inputs):
    def results(function, dtype):
        given = [x.to(dtype).detach().requires_grad_() if x.is_floating_point() else x for x in inputs]
        output = function(*given)
        cotangent = torch.ones_like(output).tril() if output.ndim > 1 else torch.ones_like(output)
        return output, *torch.autograd.grad(output, [x for x in given if x.requires_grad], cotangent)

    for actual, expected in zip(results(op, torch.bfloat16), results(reference, torch.float32), strict=True):
        torch.testing.assert_close(actual.float(), expected, rtol=0.1, atol=100)


def both_checks(op, reference, inputs, **options):
    return [
        optest.check_output(op, inputs, reference=reference),
        optest.check_grad(op, inputs, reference=reference, **options),
    ]


def peak_host_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def passing(name, op, reference, *shapes, device="cuda"):
    inputs, records = draw(shapes, device), []
    theirs, before = seconds(partial(by_hand, op, reference, inputs)), peak_host_megabytes()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    ours = seconds(lambda: records.extend(both_checks(op, reference, inputs)))
    memory = f", {torch.cuda.max_memory_allocated() / 1e9:.1f} GB on the device" if device == "cuda" else ""
    figures = ", ".join(
        f"{r.check}: {r.runs} runs, {r.tolerance_used:.0%} used, resolution {r.resolution:.2%}"
        for r in records[-2:]
    )
    memory = f"{peak_host_megabytes() - before:.0f} MB more on the host{memory}"
    return f"{ours:.3f} s, {ours / theirs:.1f}x by hand ({theirs * 1e3:.1f} ms), {memory}; {figures}"


def failing(name, op, reference, *shapes):
    inputs, times = draw(shapes, "cuda"), []

    def fails(check, factor):
        try:
            check(lambda *xs: (op(*xs).float() * factor).bfloat16(), inputs, reference=reference)
        except optest.KernelError:
            return
        times.append("MISSED:")

    for check in (optest.check_output, optest.check_grad):
        for factor in (1.02, -1):
            times.append(f"{check.__name__} x{factor} {seconds(partial(fails, check, factor), 0):.2f} s,")
    return " ".join(times).rstrip(",")


def declared(name, op, reference, *shapes):
    inputs = {
        f"x{k}": optest.Tensor(shapes[0][0], low=0, high=shape, dtype="int64")
        if isinstance(shape, int)
        else optest.Tensor(*shape)
        for k, shape in enumerate(shapes)
    }
    members = {
        "framework": "torch",
        "reference_framework": "torch",
        "places": ["cuda"],
        "dtypes": ["bfloat16"],
    }
    members |= {"op": op, "reference": reference, "inputs": inputs, "contract": optest.Contract(finite=True)}
    cls, records = type("Test", (optest.OpTest,), members), []
    record_listeners.append(records.append)
    tests = [cls(f"test_{check}[cuda-bfloat16]") for check in ("output", "grad")]
    times = [seconds(partial(test.run, unittest.TestResult()), 0) for test in tests]
    record_listeners.pop()
    counts = [max(1, sum(record.cases.values())) for record in records]
    each = sum(total / count for total, count in zip(times, counts, strict=True))
    failures = "".join(f"\n{record.message[:700]}" for record in records if record.status != "passed")
    return f"{each:.3f} s a case; {sum(times):.1f} s for {counts} output and gradient cases{failures}"


def in_jax(name, op, reference, *shapes):
    import jax
    import jax.numpy as jnp

    def attend(q, k, v):
        logits = q @ k.swapaxes(-1, -2) / math.sqrt(q.shape[-1])
        return jax.nn.softmax(jnp.where(jnp.tri(q.shape[-2], dtype=bool), logits, -jnp.inf)) @ v

    formula = {
        "RMSNorm": rms_norm,
        "SwiGLU": lambda g, u: jax.nn.silu(g) * u,
        "Matmul": jnp.matmul,
        "Causal": attend,
        "Cross-entropy": lambda x, y: jax.nn.logsumexp(x, -1) - jnp.take_along_axis(x, y[:, None], 1)[:, 0],
    }[name.split()[0]]
    kernel = jax.jit(
        lambda *xs: formula(*(x.astype("float32") if x.dtype == "bfloat16" else x for x in xs)).astype(
            "bfloat16"
        )
    )
    inputs = tuple(
        jnp.array(jnp.from_dlpack(x if x.is_floating_point() else x.int())) for x in draw(shapes, "cuda")
    )
    return f"{seconds(partial(both_checks, kernel, jax.jit(formula), inputs), 1):.3f} s"


def in_cupy(name, op, reference, *shapes):
    import cupy

    def single(function):
        return lambda *xs: tuple(y.astype("bfloat16") for y in function(*(x.astype("float32") for x in xs)))

    def norm_backward(grad, x, w):
        scale = ((x * x).mean(-1, keepdims=True) + 1e-6) ** -0.5
        return scale * (grad * w - x * scale**2 * (grad * w * x).mean(-1, keepdims=True)), (
            grad * x * scale
        ).sum(0)

    def swiglu_backward(grad, g, u):
        share = 1 / (1 + cupy.exp(-g))
        return grad * u * share * (1 + g * (1 - share)), grad * g * share

    formula, backward = {
        "RMSNorm": (rms_norm, norm_backward),
        "SwiGLU": (lambda g, u: g / (1 + cupy.exp(-g)) * u, swiglu_backward),
        "Matmul": (lambda a, b: a @ b, lambda grad, a, b: (grad @ b.T, a.T @ grad)),
    }[name.split()[0]]
    inputs = tuple(cupy.from_dlpack(x.view(torch.int16)).view("bfloat16") for x in draw(shapes, "cuda"))

    def kernel(*xs):
        return single(lambda *wide: [formula(*wide)])(*xs)[0]

    output = seconds(partial(optest.check_output, kernel, inputs, reference=formula), 1)
    gradient = seconds(
        partial(optest.check_grad, kernel, inputs, backward=single(backward), reference=formula), 1
    )
    cupy.get_default_memory_pool().free_all_blocks()
    return f"{output + gradient:.3f} s, of which the output takes {output:.3f} s"


def on_the_host(name, op, reference, *shapes):
    inputs, before = draw(shapes, "cuda"), peak_host_megabytes()
    took = seconds(
        partial(optest.check_output, op, inputs, reference=reference, reference_framework="numpy"), 0
    )
    return f"the output alone {took:.1f} s, {peak_host_megabytes() - before:.0f} MB more on the host"


# Each with the positions of its cases.
PARTS = {
    "torch": (passing, range(6)),
    "failing": (failing, range(6)),
    "declared": (declared, range(5)),
    "jax": (in_jax, range(5)),
    "cupy": (in_cupy, range(3)),
    "numpy": (on_the_host, [0]),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cpu", action="store_true", help="4 million elements on the CPU")
    parser.add_argument("--part", action="append", choices=PARTS, help="default: all")
    parser.add_argument("--name", default="", help="only cases whose name holds this text")
    options = parser.parse_args()
    settings.case_dir = tempfile.mkdtemp()
    if options.cpu:
        rows = [("torch", partial(passing, device="cpu"), case) for case in CPU_CASES.items()]
    else:
        cases = list(GPU_CASES.items())
        rows = [(part, PARTS[part][0], cases[k]) for part in options.part or PARTS for k in PARTS[part][1]]
    print(
        f"{torch.get_num_threads()} thread(s)" if options.cpu else torch.cuda.get_device_name(),
        f"NumPy {np.__version__}",
    )
    for part, measure, (name, case) in rows:
        if options.name in name:
            try:
                print(f"{part}, {name}: {measure(name, *case)}", flush=True)
            except Exception:
                print(f"{part}, {name}:", traceback.format_exc(-6), file=sys.stderr, flush=True)
            if not options.cpu:
                torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
