"""A case past 2^31 elements, made of one small case repeated, so that it needs no huge reference."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from ..errors import Unsupported
from ..frameworks import Array
from ..numerics.compare import compare
from ..numerics.sensitivity import Values
from .findings import Finding, mismatch
from .memory import Arena
from .output import OutputJudge
from .problem import Problem

ELEMENTS = 2**31 + 2**22
_CHUNK = 2**25


def check_huge(problem: Problem, axes: Sequence[int | None]) -> list[Finding]:
    """`axes` gives, for each input, the axis along which it is repeated, if it is."""
    kernel, judge = problem.kernel, OutputJudge(problem)
    framework, inputs = kernel.framework, [np.asarray(arg) for arg in problem.args]
    output_axes = _output_axes(problem, judge.expected, axes)
    repeats = -(-ELEMENTS // max(x.size for x, axis in zip(inputs, axes, strict=True) if axis is not None))
    tile = framework.on_device(_tiled) or (lambda *args: _tiled(np, *args))
    with kernel.active(inputs), np.errstate(all="ignore"):
        arrays = [
            tile(framework.from_numpy(x.copy(), kernel.device), a, repeats)
            for x, a in zip(inputs, axes, strict=True)
        ]
        arena = Arena(framework, kernel.device)
        with (
            framework.intercept_allocations(kernel.device, arena.allocate)
            if problem.contract.fenced
            else nullcontext()
        ):
            results = kernel.function(arrays, arena.new_array)
        del arrays
        for k, (result, expected, axis) in enumerate(zip(results, judge.expected, output_axes, strict=True)):
            if axis is None:
                problem.record.note(
                    f"Not checked in the huge case: {problem.subject(k)}, which does not repeat."
                )
            elif finding := _first_finding(judge, k, result, np.asarray(expected), axis, repeats):
                return [finding]
    return []


def _tiled(xp: Any, array: Array, axis: int | None, repeats: int) -> Array:
    return (
        array
        if axis is None
        else xp.tile(array, tuple(repeats if a == axis else 1 for a in range(array.ndim)))
    )


def _output_axes(problem: Problem, once: Values, axes: Sequence[int | None]) -> list[int | None]:
    """The axis along which each output repeats when the inputs do."""
    assert problem.wide
    twice = problem.wide([_tiled(np, arg, axis, 2) for arg, axis in zip(problem.args, axes, strict=True)])
    found: list[int | None] = []
    for small, large in zip(map(np.asarray, once), map(np.asarray, twice), strict=True):
        tilings = ((axis, _tiled(np, small, axis, 2)) for axis in range(small.ndim))
        standard = problem.standard(large.dtype)
        found.append(
            next(
                (a for a, x in tilings if x.shape == large.shape and compare(large, x, standard).passed), None
            )
        )
    if all(axis is None for axis in found):
        raise Unsupported("No output repeats when the inputs do, so a huge case would need a huge reference.")
    return found


def _first_finding(
    judge: OutputJudge, k: int, result: Array, expected: np.ndarray, axis: int, repeats: int
) -> Finding | None:
    problem, period = judge.problem, expected.shape[axis]
    shape = tuple(n * repeats if a == axis else n for a, n in enumerate(expected.shape))
    if tuple(result.shape) != shape:
        return mismatch("shape", problem.subject(k), tuple(result.shape), shape)
    before = (slice(None),) * axis
    step = max(1, _CHUNK // expected.size)
    for start in range(0, repeats, step):
        chunk = result[(*before, slice(start * period, (start + step) * period))]
        periods = chunk.reshape(*shape[:axis], -1, period, *shape[axis + 1 :])
        # Periods that are equal to the first need no judging of their own.
        alike = bool((periods == periods[(*before, slice(0, 1))]).all())
        host = problem.kernel.framework.to_numpy(periods[(*before, slice(0, 1 if alike else None))])
        seen = set()
        for number, values in enumerate(np.moveaxis(host, axis, 0)):
            if values.tobytes() not in seen:
                seen.add(values.tobytes())
                for finding in judge.value_findings(k, np.ascontiguousarray(values), expected):
                    first = (start + number) * period
                    where = f"in a case of shape {shape}, in the stretch from index {first:,} of axis {axis}"
                    return replace(finding, circumstance=where, remedy="An index of 32 bits can do this.")
    return None
