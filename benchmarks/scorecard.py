"""False alarms and misses on the fault corpus, for optest and for the checkers of PyTorch and JAX.

Run from the repository's root: python benchmarks/scorecard.py --seeds 20 --workers 8

A row is one check of one kernel in one dtype. It counts against a checker if any seed gets the wrong verdict.
Every checker runs at its default tolerances, and only where it applies:
- torch.testing.assert_close gets the kernel's outputs or gradients beside the float64 ones, rounded to the
  kernel's dtype. For a NumPy kernel the float64 gradients are central differences, so kinks are left out.
- gradcheck (PyTorch) and check_grads (JAX) get float64 inputs, so a kernel is one row whatever its dtypes.
  They skip kernels that do not compute in float64, and inputs that are infinite or sit at a kink.
"""

import argparse
import multiprocessing
import os
import sys
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import optest
from tests.faults import corpus, direct

# Slow gradcheck holds two whole Jacobians in float64.
LARGEST_JACOBIAN = 2**24


class NotApplicable(Exception):
    """The checker is not meant for this case."""


class Row(NamedTuple):
    checker: str
    case: str
    dtype: str
    is_right: bool
    wrong_seeds: list[int]
    """The seeds with a false alarm, a miss or a crash."""
    crash: str
    tolerance_used: float


def with_optest(case: corpus.Case, dtype: str, seed: int, device: str) -> tuple[bool, float]:
    """Like every checker, return whether the kernel passed, and the share of the tolerance used if known."""
    try:
        return True, corpus.run(case, dtype, seed, device).tolerance_used
    except optest.KernelError:
        return False, 0.0


def with_assert_close(case: corpus.Case, dtype: str, seed: int, device: str) -> tuple[bool, float]:
    import torch

    if case.framework == "numpy" and case.check == "grad" and case.at_kinks:
        raise NotApplicable
    for actual, expected in direct.results(case, dtype, seed, device):
        pair = (corpus.to_framework(x, "torch", "cpu") for x in (actual, expected.astype(actual.dtype)))
        try:
            torch.testing.assert_close(*pair, equal_nan=True)
        except AssertionError:
            return False, 0.0
    return True, 0.0


def float64_inputs(case: corpus.Case, framework: str, seed: int) -> list[np.ndarray]:
    is_gradient = case.framework == framework and case.check == "grad" and case.backward is None
    if not is_gradient or not case.takes_float64 or case.at_kinks:
        raise NotApplicable
    arrays = [direct.widen(x) for x in corpus.draw(case, case.dtypes[0], seed)]
    if not all(np.isfinite(x).all() for x in arrays):
        raise NotApplicable
    return arrays


def with_gradcheck(case: corpus.Case, dtype: str, seed: int, device: str, fast: bool) -> tuple[bool, float]:
    import torch

    function, inputs = direct.of_floats(case.op, case, float64_inputs(case, "torch", seed), device)
    jacobian = sum(x.numel() for x in inputs) * sum(y.numel() for y in function(*inputs))
    if jacobian > LARGEST_JACOBIAN:
        raise NotApplicable
    inputs = [x.requires_grad_() for x in inputs]
    # Its docs ask for nondet_tol where a backward uses atomics, as many do on a GPU.
    options = {"fast_mode": fast, "nondet_tol": 1e-10, "raise_exception": False}
    return torch.autograd.gradcheck(function, inputs, **options), 0.0


def with_check_grads(case: corpus.Case, dtype: str, seed: int, device: str) -> tuple[bool, float]:
    import jax
    from jax.test_util import check_grads

    arrays = float64_inputs(case, "jax", seed)
    with jax.enable_x64(True):
        function, inputs = direct.of_floats(case.op, case, arrays, device)
        try:
            check_grads(function, inputs, order=1, modes=["rev"])
        except AssertionError:
            return False, 0.0
    return True, 0.0


IN_EACH_DTYPE: dict[str, Callable] = {"optest": with_optest, "torch.testing.assert_close": with_assert_close}
IN_FLOAT64: dict[str, Callable] = {
    "gradcheck": partial(with_gradcheck, fast=False),
    "gradcheck, fast mode": partial(with_gradcheck, fast=True),
    "jax check_grads": with_check_grads,
}


def score_case(batch: str, case_id: str, seed: int, options: argparse.Namespace) -> list[Row]:
    warnings.simplefilter("ignore")
    case = corpus.load(batch)[case_id]
    trials = [(name, checker, dtype) for name, checker in IN_EACH_DTYPE.items() for dtype in case.dtypes]
    trials += [(name, checker, "float64") for name, checker in IN_FLOAT64.items()]
    rows = []
    for name, checker, dtype in trials:
        if name != "optest" and seed >= options.peer_seeds:
            continue
        crash = ""
        try:
            passed, used = checker(case, dtype, seed, options.device)
        except NotApplicable:
            continue
        except Exception as error:
            passed, used, crash = not case.is_right, 0.0, f"{type(error).__name__}: {error}"
        wrong_seeds = [] if passed == case.is_right else [seed]
        rows.append(Row(name, f"{batch}-{case_id}", dtype, case.is_right, wrong_seeds, crash, used))
    return rows


def score(options: argparse.Namespace) -> tuple[list[Row], int]:
    """The rows, and how many seeds were finished in time."""
    chosen = [
        (batch, case)
        for batch in options.batch or corpus.batches()
        for case in corpus.load(batch).values()
        if options.device in case.places and any(part in case.id for part in options.name or [""])
    ]
    if not chosen:
        sys.exit(f"No case on {options.device} has a name that holds any of {options.name}.")
    for framework in {case.framework for _, case in chosen}:
        corpus.require_device(framework, options.device)
    deadline, merged, done = time.monotonic() + options.seconds, {}, 0
    with ExitStack() as stack:
        # A forked child cannot use CUDA or JAX's threads. A case keeps to one worker, which compiles it once.
        pools = [
            stack.enter_context(multiprocessing.get_context("spawn").Pool(1)) for _ in range(options.workers)
        ]
        rounds = [
            [
                pools[k % len(pools)].apply_async(score_case, (batch, case.id, seed, options))
                for k, (batch, case) in enumerate(chosen)
            ]
            for seed in range(options.seeds)
        ]
        with suppress(multiprocessing.TimeoutError):
            for results in rounds:
                for row in [
                    row for result in results for row in result.get(max(0, deadline - time.monotonic()))
                ]:
                    old = merged.get(row[:3], row._replace(wrong_seeds=[]))
                    used = max(old.tolerance_used, row.tolerance_used)
                    merged[row[:3]] = Row(
                        *row[:4], old.wrong_seeds + row.wrong_seeds, old.crash or row.crash, used
                    )
                done += 1
    if not done:
        sys.exit("Not one seed was finished in time.")
    return list(merged.values()), done


def tally(rows: list[Row], is_right: bool, by_kernel: bool = False) -> str:
    verdicts: dict[tuple[str, str], bool] = defaultdict(bool)
    for row in rows:
        if row.is_right == is_right:
            verdicts[row.case, "" if by_kernel else row.dtype] |= bool(row.wrong_seeds)
    return f"{sum(verdicts.values())} of {len(verdicts)}"


def table(by_checker: dict[str, list[Row]]) -> Iterator[str]:
    line = "{:<48}{:>14}{:>14}".format
    yield line("checker", "false alarms", "missed")
    for checker, rows in by_checker.items():
        yield line(checker, tally(rows, True), tally(rows, False))
        if checker in IN_FLOAT64:
            cases = {row.case for row in rows}
            ours = [row for row in by_checker["optest"] if row.case in cases]
            label = "  optest on those kernels, worst dtype"
            yield line(label, tally(ours, True, by_kernel=True), tally(ours, False, by_kernel=True))


def details(checker: str, rows: list[Row], seeds: int) -> Iterator[str]:
    for is_right, title in ((True, "false alarms"), (False, "missed")):
        by_case = defaultdict(list)
        for row in rows:
            if row.is_right == is_right and row.wrong_seeds:
                crash = f", crashed with {row.crash.splitlines()[0][:150]}" if row.crash else ""
                count = f"{len(row.wrong_seeds)}/{seeds}, first seed {row.wrong_seeds[0]}"
                by_case[row.case].append(f"{row.dtype} ({count}{crash})")
        if by_case:
            yield f"\n{checker}, {title}:"
            yield from (f"  {case}: {', '.join(dtypes)}" for case, dtypes in by_case.items())


def closest_calls(rows: list[Row], count: int = 10) -> Iterator[str]:
    yield "\noptest, right kernels that passed with the largest share of their tolerance used:"
    passed = [row for row in rows if row.is_right and not row.wrong_seeds]
    for row in sorted(passed, key=lambda row: -row.tolerance_used)[:count]:
        yield f"  {row.case}: {row.dtype} {row.tolerance_used:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, default=1, help="how many seeds each row gets")
    parser.add_argument("--batch", action="append", choices=corpus.batches(), help="default: all")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--name", action="append", help="only cases whose id holds this text")
    parser.add_argument("--workers", type=int, default=1, help="how many processes share the cases")
    parser.add_argument("--peer-seeds", type=int, default=1, help="how many the other checkers get")
    parser.add_argument("--seconds", type=float, default=86400, help="report the seeds finished by then")
    options = parser.parse_args()
    if min(options.seeds, options.workers) < 1:
        parser.error("--seeds and --workers must be at least 1.")
    # Workers share the cores, and the GPU's memory, of which JAX would take three quarters.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

    try:
        rows, seeds = score(options)
    except optest.Unsupported as reason:
        sys.exit(str(reason))
    by_checker = {
        checker: own
        for checker in IN_EACH_DTYPE | IN_FLOAT64
        if (own := [row for row in rows if row.checker == checker])
    }
    for checker, own in by_checker.items():
        for line in details(checker, own, seeds if checker == "optest" else min(seeds, options.peer_seeds)):
            print(line)
    print(*closest_calls(by_checker["optest"]), sep="\n")
    print(
        f"\nOn {options.device}: optest's worst of {seeds} seed(s), "
        f"the others' of {min(seeds, options.peer_seeds)}."
    )
    print("A crash counts as a wrong verdict.")
    print(*table(by_checker), sep="\n")


if __name__ == "__main__":
    main()
