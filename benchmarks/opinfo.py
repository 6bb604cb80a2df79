"""Checks PyTorch's operators against themselves in float64, on the sample inputs that ship in its wheel.

    pip install expecttest && python benchmarks/opinfo.py --samples 3 --workers 2

Operators that are random, leave memory unset, write into an argument or mean something else in float64 are
left out. It prints each check that
does not pass, and then the counts.
"""

import argparse
import faulthandler
import multiprocessing
import os
import re
import warnings
from collections import Counter
from itertools import islice
from multiprocessing.pool import ThreadPool

os.environ.setdefault("OMP_NUM_THREADS", "1")

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_unflatten

import optest

SECONDS = 60
LEFT_OUT = re.compile(
    r"rand|dropout|bernoulli|multinomial|normal$|normal\.|uniform|cauchy|exponential|geometric|rrelu|lowrank|fractional"
    r"|(batch|instance)_norm|nextafter|jiterator|empty|resize|_$|as_strided|sparse|^(to|item|view_as_complex|equal|allclose)$|^(half|float|double|bfloat16|c(half|float|double))\b"
)


def as_function(info, sample):
    """The sample's call as a function of its tensors, and those tensors."""
    leaves, structure = tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [k for k, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    def function(*tensors):
        given = dict(zip(places, tensors, strict=True))
        first, args, kwargs = tree_unflatten([given.get(k, x) for k, x in enumerate(leaves)], structure)
        return tuple(
            y for y in tree_flatten(info.op(first, *args, **kwargs))[0] if isinstance(y, torch.Tensor)
        )

    usable = places and not any(isinstance(leaf, torch.dtype) for leaf in leaves)
    return function, tuple(leaves[k] for k in places) if usable else ()


def outcome(check):
    try:
        check()
    except optest.KernelError as error:
        return "failed", " ".join(str(error).split()).partition(": ")[2][:330]
    except optest.Unsupported:
        return "skipped", ""
    except Exception as error:
        return "error", f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    return "passed", ""


def check_operator(job):
    number, samples = job
    info, rows = op_db[number], []
    warnings.simplefilter("ignore")
    for dtype in (torch.float32, torch.bfloat16):
        if not {dtype, torch.float64} <= info.supported_dtypes("cpu"):
            continue
        has_gradient = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
        torch.manual_seed(0)
        every = list(info.sample_inputs("cpu", dtype, requires_grad=has_gradient))
        for k, sample in islice(enumerate(every), 0, None, max(1, -(-len(every) // samples))):
            function, tensors = as_function(info, sample)
            if tensors:
                checks = {"output": optest.check_output} | (
                    {"grad": optest.check_grad} if has_gradient else {}
                )
                for name, check in checks.items():
                    status, why = outcome(lambda: check(function, tensors, reference=function, seed=0))  # noqa: B023
                    rows.append((status, f"{info.full_name} {name} {str(dtype)[6:]} sample {k}: {why}"))
    return rows


def in_own_process(job):
    """PyTorch may crash or hang."""
    context = multiprocessing.get_context("fork")
    results, sender = context.Pipe(duplex=False)
    process = context.Process(target=lambda: sender.send(check_operator(job)))
    process.start()
    sender.close()
    try:
        return results.recv() if results.poll(SECONDS) else [("error", f"{op_db[job[0]].full_name}: hung")]
    except EOFError:
        return [("error", f"{op_db[job[0]].full_name}: crashed")]
    finally:
        process.kill()
        process.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--samples", type=int, default=3, help="how many of each operator's, evenly spaced")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--name", default="", help="only operators whose name matches this pattern")
    options = parser.parse_args()
    faulthandler.enable()
    names = [info.full_name for info in op_db]
    jobs = [
        (k, options.samples)
        for k, name in enumerate(names)
        if re.search(options.name, name) and not LEFT_OUT.search(name)
    ]
    counts = Counter()
    check_operator((names.index("softmax"), 1))  # What it imports is then shared.
    with ThreadPool(options.workers) as pool:
        for rows in pool.imap(in_own_process, jobs):
            for status, line in rows:
                counts[status] += 1
                if status in ("failed", "error"):
                    print(status, line, flush=True)
    print(f"torch {torch.__version__}, {len(jobs)} operators, {counts.total():,} checks:", dict(counts))


if __name__ == "__main__":
    main()
