"""Zeros of the wrong sign, where an operator only moves its inputs or is held to a number of ulps."""

from collections.abc import Iterator

import numpy as np

from ...calls.call import Call
from ...numerics.arrays import (
    Array,
    Values,
    beside,
    blockwise,
    cast,
    dtype_of,
    namespace,
    on_host,
    size_of,
    widened,
    working_dtype,
)
from ...numerics.dtypes import holds, is_inexact
from ...numerics.errors import tolerated
from ...numerics.rounding import Origin, Rounding, Run
from ...results.findings import Finding
from .baseline import Baseline, Hazard, Trial

_TINY = 2.0**-300
"""Stands for a zero. Its cube is still a float64."""


def _trials(baseline: Baseline) -> Iterator[Trial]:
    call = baseline.call
    if call.reference and not call.cotangents and hasattr(baseline.judge, "expected"):
        yield Trial("", lambda: _findings(call, baseline.cold, [e.values for e in baseline.judge.expected]))  # type: ignore[attr-defined]


def _findings(call: Call, results: Values, expected: Values) -> list[Finding]:
    findings = []
    for k, (actual, wanted) in enumerate(zip(results, expected, strict=True)):
        if wanted is None or not _is_signed(actual) or not _is_signed(wanted) or k in call.results.ignored:
            continue
        differs = blockwise(_opposite_zeros, beside(actual, wanted), wanted)
        if not differs.any() or (call.tolerance_of(k).max_ulp is None and not _only_moves(call)):
            continue
        with tolerated():
            wrong = on_host(differs & _follows_one_zero(call, k, wanted))
            if count := int(np.count_nonzero(wrong)):
                index = list(map(int, np.argwhere(wrong)[0]))
                complaint = (
                    f"has a zero of the wrong sign in {count:,} of {wrong.size:,} elements, first at {index}"
                )
                findings.append(Finding("values", call.results.name(k), complaint))
    return findings


def _is_signed(array: Array) -> bool:
    dtype = dtype_of(array)
    has_zero = is_inexact(dtype) and dtype.kind != "c" and holds(dtype, 0.0)
    return has_zero and size_of(array) > 0 and bool(np.signbit(np.array(-0.0).astype(dtype).astype(float)))


def _opposite_zeros(actual: Array, expected: Array) -> Array:
    xp, actual = namespace(expected), cast(actual, working_dtype(actual))
    return (expected == 0) & (actual == 0) & (xp.signbit(actual) != xp.signbit(expected))


def _only_moves(call: Call) -> bool:
    with tolerated():
        origins = [
            Origin.INPUT if x is not None and is_inexact(dtype_of(x)) else Origin.FINE for x in call.args
        ]
        seen = call.reference.simulate(call.args, origins, run := Run(Rounding(0, 0)), True)[1]  # type: ignore[union-attr]
        return seen and not run.rounds
    return False


def _follows_one_zero(call: Call, k: int, expected: Array) -> Array:
    """Flags for the zeros whose sign the inputs fix. That of max(-0, +0), or of a constant, is free."""

    def result(sign: int) -> Array:
        def tiny(x: Array) -> Array:
            xp = namespace(x)
            return xp.where(x == 0, sign * _TINY * xp.where(xp.signbit(x), x - 1, x + 2), x)

        args = [tiny(widened(x)) if x is not None and is_inexact(dtype_of(x)) else x for x in call.args]
        return beside(cast(call.reference(args)[k], np.dtype(float), copy=True), expected)  # type: ignore[misc]

    xp, kept, swapped = namespace(expected), result(1), result(-1)
    return (kept != 0) & (abs(kept) == abs(swapped)) & (xp.signbit(kept) == xp.signbit(expected))


HAZARD = Hazard(
    "sign of zero",
    "0 - x and x + 0 lose it. If it does not matter, declare Contract(skip='sign of zero').",
    _trials,
)
