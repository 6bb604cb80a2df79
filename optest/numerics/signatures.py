"""Errors too small for the limits, and too regular for honest rounding."""

import numpy as np

from .dtypes import BFLOAT16, FLOAT16, convert, ulp, unit_roundoff, widen
from .tolerances import Standard

# Distinct values that must show a signature. By chance, each does so at most half of the time.
_WITNESSES = 32
# In unit roundoffs. A backward that reuses a rounded logarithm can be off by 8 along a whole row.
_BIAS = 12


def crude_rounding(actual: np.ndarray, expected: np.ndarray, standard: Standard) -> str:
    """Say how `actual` was rounded, if it is just what a cruder rounding of `expected` gives."""
    storage = standard.storage
    if storage.itemsize > 2 or actual.dtype != storage or expected.itemsize <= storage.itemsize:
        return ""
    if standard.row.unit_roundoff > unit_roundoff(storage):
        return ""
    actual, expected = widen(actual), widen(expected)
    normal = np.isfinite(actual) & np.isfinite(expected) & (np.abs(expected) >= standard.smallest_normal)
    actual, expected = actual[normal], expected[normal]
    nearest = widen(convert(expected, storage))
    differing = expected[actual != nearest]
    if differing.size < _WITNESSES or (differing := np.unique(differing)).size < _WITNESSES:
        return ""
    if storage == FLOAT16 and np.array_equal(actual, widen(convert(actual, BFLOAT16))):
        return "every value is a bfloat16: the result went through that type"
    step = ulp(expected, storage)
    # A constant factor can pass for truncation in one part of a binade, but not in both.
    mantissas = np.abs(np.frexp(differing)[0])
    spread = min(np.count_nonzero(mantissas < 0.65), np.count_nonzero(mantissas > 0.8)) >= _WITNESSES // 4
    if spread and np.mean(actual == np.trunc(expected / step) * step) >= 0.99:
        # Among a few dozen values, one rounded factor can still give the same bits by chance.
        factors = 1 - np.linspace(0.25, 1.25, 65)[:, None] * unit_roundoff(storage)
        if (widen(convert(expected * factors, storage)) == actual).mean(1).max() < 0.98:
            return "every value is truncated toward zero, not rounded to nearest"
    return ""


def shared_bias(
    actual: np.ndarray, expected: np.ndarray, standard: Standard, sensitivity: np.ndarray | None
) -> str:
    """Say so if most well-conditioned entries, however small, are off in one direction."""
    actual, expected = widen(actual), widen(expected)
    # Zeros are left out: they are what a saturated output, once rounded, honestly gives.
    judged = (np.abs(expected) >= standard.smallest_normal) & (actual != 0) & np.isfinite(expected)
    if sensitivity is not None:
        judged &= 2 * np.abs(expected) >= sensitivity
    if np.count_nonzero(judged) < 2 * _WITNESSES:
        return ""
    errors = (actual[judged] / expected[judged]).real - 1
    limit = max(_BIAS * standard.row.unit_roundoff, standard.limits.relative)
    for direction, share in (("large", np.mean(errors > limit)), ("small", np.mean(errors < -limit))):
        if share >= 0.75:
            return (
                f"{share:.0%} of its entries are too {direction}, typically by {abs(np.median(errors)):.2%}"
            )
    return ""


def lost_small_entries(
    actual: np.ndarray, expected: np.ndarray, standard: Standard, sensitivity: np.ndarray | None, floor: float
) -> str:
    """Say so if most entries are grossly wrong, and together they weigh more than rounding does."""
    actual, expected = widen(actual), widen(expected)
    size, error = np.abs(expected), np.abs(actual - expected)
    judged = (size >= standard.smallest_normal) & np.isfinite(error)
    gross = judged & (error > size / 2)
    if sensitivity is not None:
        gross &= 32 * size >= sensitivity
    count = np.count_nonzero(gross)
    if count < max(2 * _WITNESSES, np.count_nonzero(judged) / 2):
        return ""
    weight = error[gross].sum() / np.maximum(size[judged], floor).sum()
    if weight <= 1.5 * standard.limits.aggregate:
        return ""
    return f"{count / np.count_nonzero(judged):.0%} of its entries, all small, are out by over a half"
