"""Other values for the same inputs, which keep what a kernel may count on."""

import numpy as np

from ..numerics.blocks import quantile, sample
from ..numerics.dtypes import convert, is_inexact, unit_roundoff, widen
from ..numerics.sensitivity import Values


def slightly_changed(args: Values, within_range: bool) -> Values:
    """Each float array moved by up to a fifth. Signs, order, ties, zeros, symmetry and range are kept."""
    floats = {k: x for k, x in enumerate(args) if x is not None and x.size and is_inexact(x.dtype)}
    # Whole numbers may be labels, counts or masks, so they change only if nothing else can.
    chosen = {k: x for k, x in floats.items() if not _is_whole(x)} or floats
    return [_shrunk(chosen[k], within_range) if k in chosen else arg for k, arg in enumerate(args)]


@np.errstate(all="ignore")
def _is_whole(array: np.ndarray) -> bool:
    values = widen(sample(array))
    return bool(np.all((values == np.round(values)) | np.isnan(values)) and np.abs(values).min() < 128)


@np.errstate(all="ignore")
def _shrunk(array: np.ndarray, within_range: bool) -> np.ndarray:
    values = widen(array)
    finite = np.isfinite(values)
    anchor, sums_to_one = 0.0, False
    if values.dtype.kind == "f":
        low, high = values.min(where=finite, initial=np.inf), values.max(where=finite, initial=-np.inf)
        if low > high or (low >= 0 and high == 1 and _is_whole(array)):
            return array
        anchor = min(max(0.0, low), high) if low < high or within_range else 0.0
        if low >= 0 and high <= 1 and array.ndim:
            sums_to_one = np.allclose(values.sum(-1), 1, rtol=0, atol=4 * unit_roundoff(array.dtype) + 1e-6)
    distance = values - anchor
    size = np.abs(distance)
    # Not one factor for all, which a normalisation would undo.
    changed = anchor + distance * (0.8 + 0.15 * size / (size + (quantile(sample(size), 0.5) or 1)))
    if sums_to_one:
        changed /= changed.sum(-1, keepdims=True)
    return convert(np.where(finite, changed, values), array.dtype)
