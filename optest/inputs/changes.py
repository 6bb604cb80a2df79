"""Other values for the same inputs, which keep what a kernel may count on."""

import math

import numpy as np

from ..numerics.arrays import (
    Array,
    Values,
    blockwise,
    cast,
    dtype_of,
    finite_or,
    namespace,
    quantile,
    sample,
    size_of,
    working_dtype,
)
from ..numerics.dtypes import is_inexact, unit_roundoff, widen

_ROUNDINGS = 48
"""The most that an element moves. Means and maxima move less, and must still land on other roundings."""
_LEAST, _MOST = 2.0**-12, 0.2
"""As shares of an element. Any less would leave a long float32 sum with the same partial sums."""
_WAVES = 5
"""How fast the movement changes with the logarithm of the value. Much faster would upset the order."""


def redrawn(args: Values, unit: float, number: int, within_range: bool) -> Values:
    """Each float array moved by a few roundings of `unit`. Signs, order, ties, zeros and symmetry are kept.

    So is the range. Without `within_range`, an array of one value moves too, if nothing else can.
    """
    floats = {k: x for k, x in enumerate(args) if x is not None and size_of(x) and is_inexact(dtype_of(x))}
    # Whole numbers may be labels, counts or masks, so they change only if nothing else can.
    chosen = {k: x for k, x in floats.items() if not is_whole(x)} or floats
    # Irrational steps keep every two draws far apart, in what all elements share and in the wave.
    shares = (0.9 + number * 0.618034) % 1, number * 2.6
    changed = {k: _shrunk(x, unit, *shares, within_range=True) for k, x in chosen.items()}
    if not within_range and all(changed[k] is x for k, x in chosen.items()):
        changed = {k: _shrunk(x, unit, *shares, within_range=False) for k, x in chosen.items()}
    return [changed.get(k, arg) for k, arg in enumerate(args)]


@np.errstate(all="ignore")
def is_whole(array: Array) -> bool:
    """Whether it holds whole numbers, and not just for being so large that its type has no others."""
    values = widen(sample(array))
    fractions = quantile(np.abs(values), 0.5) * unit_roundoff(dtype_of(array)) < 1 / 16
    return bool(values.size and fractions and np.all((values == np.round(values)) | np.isnan(values)))


@np.errstate(all="ignore")
def _shrunk(array: Array, unit: float, common: float, phase: float, within_range: bool) -> Array:
    """Toward the point of its range that is nearest to zero."""
    xp, dtype, work = namespace(array), dtype_of(array), working_dtype(array)
    anchor, low, high = 0.0, -1.0, 1.0
    if dtype.kind != "c":
        low, high = _finite_range(cast(array, work))
        if (
            low > high
            or (low == high and (within_range or not low))
            or (low == 0 and high == 1 and is_whole(array))
        ):
            return array
        anchor = min(max(0.0, low), high) if low < high else 0.0
    own = unit_roundoff(dtype) * max(-low, high) / max(anchor - low, high - anchor)
    amount = min(_MOST, max(_LEAST, _ROUNDINGS * unit, _ROUNDINGS * own))

    def moved(block: Array) -> Array:
        values = cast(block, work)
        distance = values - anchor
        # Not one factor for all, which a normalisation would undo.
        share = amount / 4 * xp.sin(_WAVES * xp.log(abs(distance)) + phase) + amount * (1 / 4 + common / 2)
        return cast(xp.where(xp.isfinite(share), values - distance * share, values), dtype)

    changed = blockwise(moved, array)
    if low >= 0 and high <= 1 and array.ndim and dtype.kind != "c":
        totals, values = cast(array, work).sum(-1), cast(changed, work)
        if float(abs(totals - 1).max()) <= 4 * unit_roundoff(dtype) + 1e-6:
            return cast(values / values.sum(-1)[..., None], dtype)
    return changed


def _finite_range(values: Array) -> tuple[float, float]:
    low, high = float(values.min()), float(values.max())
    if math.isfinite(high - low):
        return low, high
    return float(finite_or(values, math.inf).min()), float(finite_or(values, -math.inf).max())
