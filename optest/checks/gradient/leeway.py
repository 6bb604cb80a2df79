"""What a gradient may be besides the expected one: any subgradient at a kink, or little where it has died away."""

import math
from collections.abc import Callable
from dataclasses import replace

from ...numerics.arrays import Array, cast, dtype_of, finite_or, namespace, working_dtype
from ...numerics.compare import Limits, allowed_error, errors
from ...numerics.dtypes import limits
from ...numerics.limits import unit_spread

_JUMP = 2.0**-10
"""Of its size: a gradient that changes by more, between points so close, is at a kink."""
_ROUNDS = 24
_FASTER_THAN_A_SQUARE = 4.5
_HALVINGS, _LEAST_HALVINGS = 18, 3
_KNEE = 2.5
"""In magnitudes: a slope taken from a rounded output is out by a rounding of twice its steepest value."""


def unexplained(actual: Array, bounds: Limits) -> Array:
    return abs(errors(actual, bounds)) > allowed_error(bounds)


def jumped(bounds: Limits, nearby: Array) -> Array:
    xp, expected = namespace(nearby), bounds.expected
    spread = unit_spread(bounds.standard) * bounds.magnitude
    return xp.isfinite(nearby) & (
        abs(nearby - expected) > _JUMP * xp.maximum(abs(nearby), abs(expected)) + spread
    )


def across_kinks(
    actual: Array, bounds: Limits, nearby: Callable[[Array], list[Array]], patience: int
) -> tuple[Limits, bool]:
    """With the gradients at points very near allowed too, and whether more such points would still have helped.

    `nearby` gives some, having moved only the elements that are flagged, or all for None. Of many that tie, each
    round puts one in the lead. It ends after `patience` rounds that explain nothing.
    """
    xp, wrong, idle = namespace(actual), unexplained(actual, bounds), 0
    count = int(xp.count_nonzero(wrong))
    for number in range(_ROUNDS):
        if not count or idle >= patience:
            return bounds, False
        for gradient in nearby(wrong if number else None):
            gradient = cast(gradient, dtype_of(bounds.expected))
            if (kinked := jumped(bounds, gradient)).any():
                if dtype_of(gradient).kind == "c":
                    bounds = bounds.excusing(kinked)
                else:
                    bounds = bounds.allowing(*[xp.where(kinked, gradient, bounds.expected)] * 2)
        if bounds.low is None:
            return bounds, False
        wrong, before = unexplained(actual, bounds), count
        count = int(xp.count_nonzero(wrong))
        idle = idle + 1 if count == before else 0
    return bounds, bool(count) and not idle


def with_saturation(actual: Array, bounds: Limits, size_at: Callable[[float], Array]) -> Limits:
    """A slope that has died away exponentially, as tanh's does, is rounded like the slope that it came from.

    A backward gets it as a difference, such as 1 - y * y. `size_at` gives the gradient's size with its input scaled.
    """
    xp, wrong, size = namespace(actual), unexplained(actual, bounds), size_at(1)
    dying, knee = xp.isfinite(size), 0 * bounds.magnitude
    for halvings in range(1, _HALVINGS + 1):
        larger = cast(finite_or(size_at(2.0**-halvings), 0), dtype_of(knee))
        if halvings > 1:
            knee = xp.where(dying, xp.maximum(knee, xp.minimum(larger, size * _FASTER_THAN_A_SQUARE)), knee)
        dying &= (larger > _FASTER_THAN_A_SQUARE * size) | (size == 0)
        knee, size = xp.where(dying, larger, knee), larger
        if not (dying if halvings < _LEAST_HALVINGS else dying & wrong).any():
            break
    return replace(bounds, magnitude=xp.maximum(bounds.magnitude, _KNEE * knee))


def with_overflowing_terms(actual: Array, bounds: Limits) -> Limits:
    """A term may overflow before the cotangent, or other terms, bring it back into range."""
    xp, largest = namespace(actual), float(limits(bounds.standard.storage).max)
    overflowed = ~xp.isfinite(cast(actual, working_dtype(actual))) & (bounds.magnitude > largest / 2)
    return bounds.excusing(overflowed) if overflowed.any() else bounds


def is_excused(bounds: Limits) -> Array:
    return (bounds.low == -math.inf) & (bounds.high == math.inf)
