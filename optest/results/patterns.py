"""Names the shape of an error, when the data shows one."""

import math

import numpy as np

from ..numerics.arrays import Array, namespace, norm, on_host, sample, size_of
from ..numerics.dtypes import BFLOAT16, FLOAT16, FLOAT32, fits, is_inexact, unit_roundoff, widen

_WHOLE_ARRAY_LIMIT = 1 << 20
_MAP_SHAPE = (48, 96)


@np.errstate(all="ignore")
def describe_pattern(actual: Array, expected: Array, wrong: Array, noise: float) -> str:
    """`wrong` marks the elements over their limit, if any are; `noise` is an honest relative error."""
    total = size_of(expected)
    if total < 2:
        return ""
    count = 0 if wrong is None else int(namespace(wrong).count_nonzero(wrong))
    place, sampled = _location(wrong, count) if count else "", (sample(actual), sample(expected))
    if count and (place or count < total / 8):
        if count <= _WHOLE_ARRAY_LIMIT:
            found = [sample(x[wrong]) for x in (actual, expected)]
        else:
            found = [x[sample(wrong)] for x in sampled]
        return "; ".join(filter(None, [place, _relation(found[0], found[1], noise)]))
    return (
        _relation(*sampled, noise)
        or (_rearrangement(on_host(actual), on_host(expected), noise) if total <= _WHOLE_ARRAY_LIMIT else "")
        or _lower_precision(*sampled)
    )


def _location(wrong: Array, count: int) -> str:
    total, grid = size_of(wrong), wrong.reshape(-1, wrong.shape[-1])
    columns, rows = on_host(grid.any(0)), np.flatnonzero(on_host(grid.any(1)))
    tail = total - int(rows[0]) * columns.size - int(on_host(grid[int(rows[0])]).argmax())
    width = columns.size - int(columns.argmax())
    if rows.size > 1 and width <= columns.size / 2 and count >= 0.5 * width * rows.size:
        return f"only the tail of each row is wrong (the last {width} of {columns.size} columns)"
    whole_rows = wrong.ndim > 1 and columns.size > 1 and count > max(1, rows.size * columns.size / 2)
    if whole_rows and rows.size < total / columns.size * 0.7:
        listed = ", ".join(map(str, rows[:6])) + (", ..." if rows.size > 6 else "")
        tail_rows = ", the tail" if rows[0] + rows.size == total // columns.size else ""
        return f"only some rows are wrong (row {listed} of {total // columns.size}{tail_rows})"
    if tail <= total / 2 and count >= 0.5 * tail:
        return f"only the tail is wrong (the last {tail} of {total} elements)"
    return ""


def _explains(model: np.ndarray, actual: np.ndarray, expected: np.ndarray, noise: float) -> bool:
    """Whether `model` accounts for the error, down to rounding."""
    left = norm(actual - model)
    return left <= noise * norm(actual) and left <= 0.4 * norm(actual - expected)


def _relation(actual: np.ndarray, expected: np.ndarray, noise: float) -> str:
    actual, expected = widen(actual) * 1.0, widen(expected) * 1.0
    if np.isnan(actual).all():
        return "the wrong values are NaN"
    if not actual.any():
        return "the wrong values are zero"
    finite = np.isfinite(actual) & np.isfinite(expected)
    actual, expected = actual[finite], expected[finite]
    if _explains(-expected, actual, expected, noise) and actual.size:
        return "the sign is flipped"
    if np.unique(expected).size < 3:
        return ""
    factor, offset = np.vdot(expected, actual) / np.vdot(expected, expected), np.mean(actual - expected)
    if _explains(factor * expected, actual, expected, noise):
        return f"off by a constant factor of {_factor(factor)}"
    if _explains(expected + offset, actual, expected, noise):
        return f"off by a constant offset of {offset:.4g}"
    if _explains(np.copysign(abs(expected), actual.real), actual, expected, noise):
        return "the magnitudes are right, but some signs are flipped"
    return ""


def _factor(factor: complex) -> str:
    """With enough digits to show how far it is from 1."""
    distance = abs(factor - 1)
    return f"{factor:.{max(4, 3 - math.ceil(math.log10(distance))) if 0 < distance < math.inf else 4}g}"


def _rearrangement(actual: np.ndarray, expected: np.ndarray, noise: float) -> str:
    actual, expected = widen(actual) * 1.0, widen(expected) * 1.0
    if expected.ndim > 1:
        swapped = expected.shape[:-2] + expected.shape[:-3:-1]
        models = expected.swapaxes(-1, -2), expected.reshape(swapped).swapaxes(-1, -2), expected.T
        if any(_explains(model.reshape(actual.shape), actual, expected, noise) for model in models):
            return "the result is transposed"
        factors = (actual * expected.conj()).sum(-1, keepdims=True) / (abs(expected) ** 2).sum(
            -1, keepdims=True
        )
        if expected.shape[-1] > 2 and _explains(factors * expected, actual, expected, noise):
            return f"each row is off by one factor ({_factor(factors.min())} to {_factor(factors.max())})"
    left = norm(np.sort(actual, axis=None) - np.sort(expected, axis=None))
    if left <= noise * norm(actual) / 2 and left <= 0.02 * norm(actual - expected):
        return "the right values are in the wrong places"
    return ""


def _lower_precision(actual: np.ndarray, expected: np.ndarray) -> str:
    if not is_inexact(actual.dtype) or actual.dtype.kind == "c" or actual.size < 16:
        return ""
    own, actual, expected = unit_roundoff(actual.dtype), widen(actual), widen(expected)
    error = actual - expected
    size = norm(error) / (norm(expected) or math.inf)
    # Rounding noise is everywhere, and takes either sign.
    noisy = np.count_nonzero(error) > 0.5 * np.count_nonzero(expected) and abs(np.sign(error).mean()) < 0.3
    for dtype, name in ((BFLOAT16, "bfloat16"), (FLOAT16, "float16 or TF32"), (FLOAT32, "float32")):
        if unit_roundoff(dtype) > own and size < 2 * unit_roundoff(dtype):
            if fits(actual, dtype) and not fits(expected, dtype):
                return f"lower precision: every value is a {dtype}"
            if noisy and size > 0.25 * unit_roundoff(dtype):
                return f"lower precision: the errors are the size of {name} rounding"
    return ""


def error_map(shares: Array) -> list[list[float]]:
    """The largest figure in each cell of a small grid laid over the array's rows and columns."""
    grid = shares.reshape(-1, shares.shape[-1] if shares.ndim else 1)
    rows, columns = (
        np.unique(np.arange(cells) * n // cells) for cells, n in zip(_MAP_SHAPE, grid.shape, strict=True)
    )
    bands = zip(rows, [*rows[1:], grid.shape[0]], strict=True)
    pooled = [on_host(namespace(grid).amax(grid[int(start) : int(end)], 0)) for start, end in bands]
    return np.array([np.maximum.reduceat(row, columns) for row in pooled], float).round(3).tolist()
