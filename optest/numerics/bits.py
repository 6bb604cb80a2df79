"""A half-precision result whose bits show that it was not rounded to the nearest value of its own type."""

import numpy as np

from .arrays import ulp
from .dtypes import BFLOAT16, FLOAT16, convert, fits, unit_roundoff, widen
from .tolerances import Standard

_WITNESSES = 32
"""Distinct values that must show it. By chance, each does so at most half of the time."""
_NEARLY_ALL = 0.98
_BINADES = 4
"""In so many, bfloat16's last bit must be in use. A difference of near values has one fixed grid."""


@np.errstate(all="ignore")
def crude_rounding(actual: np.ndarray, expected: np.ndarray, standard: Standard) -> str:
    """Say how `actual` was rounded, if it is just what a cruder rounding gives. Both are samples."""
    storage = standard.storage
    if storage.itemsize > 2 or storage.name != standard.precision or expected.itemsize <= storage.itemsize:
        return ""
    actual, expected = widen(actual), widen(expected)
    normal = np.isfinite(actual) & np.isfinite(expected) & (np.abs(expected) >= standard.smallest_normal)
    actual, expected = actual[normal], expected[normal]
    differing = expected[actual != widen(convert(expected, storage))]
    if differing.size < _WITNESSES:
        return ""
    if storage == FLOAT16 and fits(actual, BFLOAT16) and np.unique(differing).size >= _WITNESSES:
        odd = actual[actual / ulp(actual, BFLOAT16) % 2 == 1]
        near = np.abs(actual - expected) <= ulp(expected, BFLOAT16)
        if np.unique(np.frexp(odd)[1]).size >= _BINADES or (near.all() and np.unique(odd).size >= _WITNESSES):
            return "every value is a bfloat16: the result went through that type"
    step = ulp(expected, storage)
    if np.mean(actual == np.trunc(expected / step) * step) < _NEARLY_ALL:
        return ""
    # A rounded factor, then rounding to nearest, can give the same bits in one part of a binade.
    mantissas = np.abs(np.frexp(np.unique(differing))[0])
    if min(np.count_nonzero(mantissas < 0.65), np.count_nonzero(mantissas > 0.8)) < _WITNESSES // 4:
        return ""
    factors = 1 - np.linspace(0.25, 1.25, 65)[:, None] * unit_roundoff(storage)
    if (widen(convert(expected * factors, storage)) == actual).mean(1).max() >= _NEARLY_ALL:
        return ""
    return "every value is truncated toward zero, not rounded to nearest"
