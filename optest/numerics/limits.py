"""Where limits come from: the spread of simulated runs or, with no function to rerun, the table."""

import math
from dataclasses import replace

import numpy as np

from .arrays import (
    Array,
    beside,
    blocks,
    blockwise,
    cast,
    dtype_of,
    finite_or,
    namespace,
    on_host,
    quantile,
    sample,
    size_of,
    working_dtype,
)
from .bulky import narrowed
from .compare import Limits
from .dtypes import FLOAT32, fits, is_inexact, unit_roundoff, widen
from .tolerances import Standard, step_error

# All in spreads. An element's spread is half of the furthest that it moves in any run, which over 16 runs is
# its standard deviation. It can only grow with more runs, so a pass after few of them is final.
WORST, AGGREGATE = 10, 1.5
_LEAST_SPREAD = 0.8
"""In step errors: that of two steps, since a kernel's formula may be longer than its reference's."""
_SUBNORMAL = 3
"""In half steps. A subnormal hardly moves between draws, so its rounding errors last."""
_RESIDUE = 8
"""float32 roundings of a typical element."""
_FEW_VALUES = 32
_MASK_FROM = 1e3
"""A median this large, shared by nearly equal values, is taken for the constant of a mask."""


def unit_spread(standard: Standard) -> float:
    """The spread of an element of magnitude 1."""
    return _LEAST_SPREAD * step_error(standard.precision)


@np.errstate(all="ignore")
def least_limits(expected: Array, standard: Standard, size: Array = None) -> Limits:
    """Before any run. `size` is that of the terms of each element, where they are known."""
    spread, dtype = unit_spread(standard), working_dtype(expected)
    if not is_inexact(standard.storage):
        return Limits(standard, expected, 0, 0, math.inf)
    # Flushing may come a few steps before the end, and otherwise subnormals have a fixed step.
    least = (
        standard.smallest_normal
        * (1 if standard.may_flush else _SUBNORMAL * unit_roundoff(standard.storage))
        / spread
    )

    def magnitude(values: Array) -> Array:
        xp = namespace(values)
        return xp.clip(finite_or(abs(cast(values, dtype)), 0), least, None)

    sizes = blockwise(magnitude, expected if size is None else size)
    return Limits(standard, expected, WORST * spread, 0, AGGREGATE * spread, magnitude=_lean(sizes, standard))


def _lean(magnitude: Array, standard: Standard) -> Array:
    """float64's limits are too small a share of it for float32's range."""
    return magnitude if standard.precision == "float64" else narrowed(magnitude)


@np.errstate(all="ignore")
def widened_by(bounds: Limits, run: Array, base: Array, weight: float = 1.0) -> Limits:
    """With one more simulated run, whose exact counterpart is `base`."""
    xp = namespace(bounds.expected)
    run, base = beside(run, bounds.expected), beside(base, bounds.expected)
    dtype = working_dtype(run, base)
    is_float = is_inexact(bounds.standard.storage)
    scale = weight / 2 / unit_spread(bounds.standard) if is_float else 1

    def moved(run: Array, base: Array) -> Array:
        # A run that leaves the reference's domain says nothing.
        return finite_or(abs(cast(run, dtype) - cast(base, dtype)) * scale, 0)

    if bounds.magnitude is None:
        return replace(bounds, magnitude=blockwise(moved, run, base))
    widest = blockwise(lambda m, *x: xp.maximum(m, moved(*x)), bounds.magnitude, run, base)
    return replace(bounds, magnitude=_lean(widest, bounds.standard) if is_float else widest)


def with_float32_residue(bounds: Limits) -> Limits:
    """A backward that regroups its sums leaves the rounding of their terms, even where the truth is 0."""
    unit = min(step_error(bounds.standard.precision), _RESIDUE * unit_roundoff(FLOAT32))
    least = _typical(np.abs(widen(sample(bounds.expected)))) * unit / unit_spread(bounds.standard)
    return replace(bounds, magnitude=namespace(bounds.magnitude).clip(bounds.magnitude, least, None))


@np.errstate(all="ignore")
def with_room_for_few(bounds: Limits, sampled: Limits, deviations: np.ndarray) -> Limits:
    """The mean of a few errors strays further than that of many, and elements that share an error are few.

    `sampled` holds some of the elements, and `deviations` how far those moved in each run.
    """
    if not is_inexact(bounds.standard.storage):
        return bounds
    spread = unit_spread(bounds.standard)
    moves = deviations / sampled.magnitude / spread
    count = max(1, int(np.count_nonzero(counted(sampled, moves))))
    nonzero = count / max(1, sampled.expected.size)
    widest = max(1.0, math.sqrt(np.square(np.minimum(moves, 2)).sum(-1).max(initial=0) / count))
    few = 1 / math.sqrt(max(1.0, nonzero * size_of(bounds.expected)))
    return replace(bounds, aggregate=AGGREGATE * spread * (widest + few), nonzero=nonzero)


def counted(sampled: Limits, moves: np.ndarray) -> np.ndarray:
    """The elements that have errors to average. Zeros that no rounding moves would dilute the rest."""
    return np.isfinite(sampled.expected) & ((sampled.expected != 0) | moves.any(0))


@np.errstate(all="ignore")
def table_limits(expected: Array, standard: Standard) -> Limits:
    """With nothing to show each element's spread, errors in small ones are measured by the typical one."""
    if not is_inexact(standard.storage):
        return Limits(standard, expected, 0, 0, math.inf)
    values, total = widen(sample(expected)) * 1.0, size_of(expected)
    share = np.count_nonzero(values) / max(1, values.size)
    if total > values.size and np.count_nonzero(values) < _FEW_VALUES:
        # So sparse that a sample says little, and that all of the rest fits in little memory.
        pieces = (expected[block] for block in blocks(expected))
        values = widen(np.concatenate([on_host(piece[piece != 0]) for piece in pieces])) * 1.0
        share = values.size / total
    sizes, bounds = np.nan_to_num(np.abs(values), posinf=0), standard.bounds
    # Copies, selections and the like round nothing, so their small elements get no help from large ones.
    wider = unit_roundoff(dtype_of(expected)) < unit_roundoff(standard.storage)
    exact = wider and not standard.tolerance.given() and fits(values, standard.storage)
    floor = 0.0 if exact else _typical(sizes[sizes >= standard.smallest_normal])
    aggregate = bounds.aggregate * min(2, 1 + 2 / math.sqrt(max(1, share * total)))
    return Limits(
        standard, expected, bounds.relative, bounds.absolute * floor, aggregate, floor, nonzero=share
    )


def _typical(sizes: np.ndarray) -> float:
    """The median, but for a mask's huge constant, even where that fills most of the array."""
    median = quantile(sizes, 0.5)
    if median < _MASK_FROM or np.unique(np.round(16 * np.log2(sizes[sizes >= median]))).size > 4:
        return median
    unmasked = sizes[sizes < median / 64]
    return _typical(unmasked) if unmasked.size >= 4 else median
