"""What a gradient may be besides the expected one: a subgradient, or little where it has died away."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from ...calls.call import Call
from ...numerics.arrays import (
    Array,
    Values,
    blockwise,
    cast,
    dtype_of,
    finite_or,
    namespace,
    quantile,
    sample,
    working_dtype,
)
from ...numerics.compare import Limits, unexplained
from ...numerics.dtypes import limits, widen
from ...numerics.limits import unit_spread, with_float32_residue

_JUMP = 2.0**-10
"""Of its size: a gradient that changes by more, between points so close, is at a kink."""
_CONDITIONING = 4
HURRIED = 2
"""Rounds without progress, for a large case. A small one gets more, to find the middle of a tie."""
_MOST_ROUNDS = 24
"""Beyond those."""
_SLOWING = 1.25
_HALVINGS, _LEAST_HALVINGS = 18, 2
_KNEE = 2.5
"""In magnitudes: a slope taken from a rounded output is out by a rounding of twice its steepest value."""


def without_jumps(bounds: Limits) -> Limits:
    """A run that breaks a tie gives the whole jump for a spread, which would hide the kink."""
    xp, usual = namespace(bounds.expected), quantile(np.abs(widen(sample(bounds.expected))), 0.5)
    capped = blockwise(
        lambda m, e: xp.minimum(m, _CONDITIONING * (abs(e) + usual)), bounds.magnitude, bounds.expected
    )
    return replace(bounds, magnitude=capped) if usual else bounds


def jumped(bounds: Limits, nearby: Array) -> Array:
    xp, spread = namespace(nearby), unit_spread(bounds.standard)

    def flags(nearby: Array, expected: Array, magnitude: Array) -> Array:
        least = _JUMP * xp.maximum(abs(nearby), abs(expected)) + spread * magnitude
        return xp.isfinite(nearby) & (abs(nearby - expected) > least)

    return blockwise(flags, nearby, bounds.expected, bounds.magnitude)


def across_kinks(
    actual: Array, bounds: Limits, nearby: Callable[[Array], Iterable[Array]], patience: int
) -> tuple[Limits, bool]:
    """With the gradients at points very near allowed too, and whether more points would still help.

    `nearby` gives some, having moved only the elements that are flagged, or all for None. Of many that tie,
    a round puts one in the lead.
    """
    xp, idle, spreads, bounds = namespace(actual), 0, bounds.magnitude, without_jumps(bounds)
    wrong = unexplained(actual, bounds)
    count, found = int(xp.count_nonzero(wrong)), False
    # Where terms cancel, the truth's own rounding looks like a jump, too small to have made the spread.
    noisy = replace(bounds, magnitude=xp.maximum(bounds.magnitude, _JUMP * spreads)) if count else bounds
    for number in range(patience + _MOST_ROUNDS):
        if not count or idle >= patience:
            break
        for gradient in nearby(wrong if number % 2 else None):
            gradient = cast(gradient, dtype_of(bounds.expected))
            if (kinked := jumped(noisy, gradient)).any():
                found = True
                if dtype_of(gradient).kind == "c":
                    bounds = bounds.excusing(kinked)
                else:
                    bounds = bounds.allowing(*[xp.where(kinked, gradient, bounds.expected)] * 2)
        if not found:
            return replace(bounds, magnitude=spreads), False
        wrong, before = unexplained(actual, bounds), count
        count = int(xp.count_nonzero(wrong))
        idle = idle + 1 if count == before else 0
    spreads = xp.where(bounds.low < bounds.high, bounds.magnitude, spreads) if found else spreads
    return replace(bounds, magnitude=spreads), bool(count) and idle < patience


def with_unseen_rounding(
    actual: Array, bounds: Limits, size_at: Callable[[Values], Array], call: Call, k: int
) -> Limits:
    """For the gradient of argument `k`. `size_at` gives its size for other arguments."""
    bounds = with_float32_residue(_with_overflowing_terms(actual, bounds))
    inputs = [j for j in call.differentiable() if j >= call.cotangents]
    # A slope may have died away for the size of its own input, or for that of all.
    for scaled in [[k], inputs][: len(inputs)]:

        def smaller(scale: float, scaled: list[int] = scaled) -> Array:
            return size_at(
                [cast(x, working_dtype(x)) * scale if j in scaled else x for j, x in enumerate(call.args)]
            )

        bounds = _saturated(actual, bounds, smaller)
        if not unexplained(actual, bounds).any():
            break
    return bounds


def _saturated(actual: Array, bounds: Limits, size_at: Callable[[float], Array]) -> Limits:
    """A slope that has died away exponentially, as tanh's does, is rounded like the slope that it came from.

    A backward gets it as a difference, such as 1 - y * y.
    `size_at` gives the gradient's size with its input scaled.
    """
    xp, wrong = namespace(actual), unexplained(actual, bounds)
    knee = xp.zeros_like(abs(cast(bounds.expected, working_dtype(bounds.expected))))
    sizes = (finite_or(cast(size_at(2.0**-halvings), dtype_of(knee)), 0) for halvings in range(_HALVINGS))
    size, half, dying = next(sizes), next(sizes), knee == 0
    for number, quarter in enumerate(sizes):
        # A power grows by the same factor at each halving, and an exponential by less and less.
        dying &= (size == 0) | ((half > 2 * size) & (half / size > _SLOWING * quarter / half))
        knee, size, half = (
            xp.where(dying, xp.maximum(half, xp.minimum(quarter, 2 * half)), knee),
            half,
            quarter,
        )
        if not (dying if number < _LEAST_HALVINGS and not wrong.any() else dying & wrong).any():
            break
    return replace(bounds, magnitude=xp.maximum(bounds.magnitude, _KNEE * knee))


def _with_overflowing_terms(actual: Array, bounds: Limits) -> Limits:
    """A term may overflow before the cotangent, or other terms, bring it back into range."""
    xp, largest = namespace(actual), float(limits(bounds.standard.storage).max)
    overflowed = ~xp.isfinite(cast(actual, working_dtype(actual))) & (bounds.magnitude > largest / 2)
    return bounds.excusing(overflowed) if overflowed.any() else bounds


def is_excused(bounds: Limits) -> Array:
    return (bounds.low == -math.inf) & (bounds.high == math.inf)
