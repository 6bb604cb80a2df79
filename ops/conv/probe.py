"""Runs a plan on made-up operands, to learn how right and how fast it is.

cuDNN's notes on its plans do not tell: some plans without a note round their partial sums to float16.
"""

from math import prod
from pathlib import Path
from time import perf_counter
from typing import Any

import cupy
import ml_dtypes
import numpy as np

from ..cuda.compiler import load_kernel
from .cudnn_graphs import Plan
from .problem import ROLES, Problem

SOURCE = Path(__file__).with_name("probe.cu").read_text()
_SAMPLES = 1024
_SUMMING_THREADS = 64
_DELAY_CYCLES = 400_000


class Probe:
    """Operands for one problem, and a sample of its true result, summed in float64."""

    def __init__(self, problem: Problem, handle: int) -> None:
        self._dtype, self._handle = problem.geometry.dtype, handle
        description = cupy.asarray(_describe(problem))
        self._arrays = [cupy.empty(prod(problem.shape(role)), self._dtype) for role in problem.roles]
        for role, array in zip(problem.roles[:2], self._arrays[:2], strict=True):
            _launch("fill", -(-array.size // 256), 256, description, ROLES.index(role), array, array.size)

        size = self._arrays[2].size
        offsets = np.random.default_rng(0).choice(size, min(size, _SAMPLES), replace=False)
        self._offsets = cupy.asarray(np.array([0, size - 1, *offsets], np.int64))
        sums = cupy.empty((self._offsets.size, _SUMMING_THREADS, 2), np.float64)
        _launch("expect", *sums.shape[:2], description, self._offsets, problem.terms, sums)
        self._expected, self._squares = sums.get().sum(axis=1).T

    def error(self, plan: Plan) -> float:
        """The plan's error beyond one rounding of the result, relative to the size of the sums."""
        result = self._arrays[2]
        # All ones is a NaN in every float type, so what the plan leaves unwritten shows.
        result.data.memset_async(0xFF, result.nbytes)
        self._run(plan)
        sample = cupy.empty(self._offsets.size, self._dtype)
        _launch("gather", sample.size, sample.itemsize, result, self._offsets, sample)
        with np.errstate(all="ignore"):
            actual = sample.get().astype(np.float64)
            rounding = abs(self._expected.astype(self._dtype).astype(np.float64) - self._expected)
            excess = np.maximum(abs(actual - self._expected) - rounding, 0)
            error = np.sqrt(np.square(excess).sum() / max(self._squares.sum(), 1e-30))
        return float(np.nan_to_num(error, nan=np.inf, posinf=np.inf))

    def seconds(self, plan: Plan, runs: int) -> tuple[float, float]:
        """What one run of the plan costs the device, and the host."""
        start, end = cupy.cuda.Event(), cupy.cuda.Event()
        # The runs queue up behind this, so the device's time holds no waiting for the host.
        _launch("delay", 1, 1, _DELAY_CYCLES)
        start.record()
        host_start = perf_counter()
        for _ in range(runs):
            self._run(plan)
        host = perf_counter() - host_start
        end.record()
        end.synchronize()
        return cupy.cuda.get_elapsed_time(start, end) / 1000 / runs, host / runs

    def _run(self, plan: Plan) -> None:
        plan.run(self._handle, *(array.data.ptr for array in self._arrays))


def _describe(problem: Problem) -> np.ndarray:
    """The fields of probe.cu's `Probe`."""
    geometry = problem.geometry
    mantissa_bits = ml_dtypes.finfo(geometry.dtype).nmant
    fields = [
        (geometry.dtype.itemsize, mantissa_bits, ROLES.index(problem.result), geometry.groups),
        *map(problem.shape, ROLES),
        *map(problem.strides, ROLES),
        geometry.strides,
        geometry.dilations,
        geometry.pad_before,
    ]
    return np.concatenate(fields, dtype=np.int64)


def _launch(name: str, blocks: int, threads: int, *arguments: Any) -> None:
    load_kernel(SOURCE, name)((blocks,), (threads,), arguments)
