"""Large arrays in pieces, so that temporaries stay in cache, and in samples."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np

from .dtypes import widen

SAMPLE_SIZE = 4096


def blocks(shape: tuple[int, ...], size: int) -> Iterator[tuple[Any, ...]]:
    """Indices that cut an array into views of at most `size` elements, whatever its strides."""
    if math.prod(shape) <= size:
        yield (...,)
        return
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= size)
    step = size // math.prod(shape[axis + 1 :])
    for outer in np.ndindex(shape[:axis]):
        for start in range(0, shape[axis], step):
            yield (*outer, slice(start, start + step))


def sample(array: Any) -> Any:
    """A flat sample spread over the array: all of a small one, and the same places for the same shape."""
    if math.prod(array.shape) <= SAMPLE_SIZE:
        return array.reshape(-1)
    return array[_sample_indices(tuple(array.shape))]


@lru_cache(maxsize=32)
def _sample_indices(shape: tuple[int, ...]) -> tuple[np.ndarray, ...]:
    # One element from each stretch, at golden-ratio offsets, which no row length keeps in step with.
    stretch = np.arange(SAMPLE_SIZE)
    positions = (stretch + stretch * 0.6180339887 % 1) * (math.prod(shape) / SAMPLE_SIZE)
    return np.unravel_index(positions.astype(np.int64), shape)


def norm(values: np.ndarray) -> float:
    """The Euclidean norm, safe from overflow and underflow of the squares."""
    flat = values.reshape(-1)
    squares = float(np.vdot(flat, flat).real)
    if 1e-280 < squares < 1e280:
        return math.sqrt(squares)
    largest = float(np.abs(flat).max(initial=0))
    return largest * float(np.linalg.norm(flat / largest)) if 0 < largest < math.inf else largest


def root_mean_square(array: np.ndarray) -> float:
    """Of the finite elements."""
    values = widen(array)
    values = values[np.isfinite(values)]
    return norm(values) / math.sqrt(max(1, values.size))


def quantile(values: np.ndarray, share: float) -> float:
    """The value below which `share` of the positive, finite `values` lie; 0 if there is none."""
    kept = values[(values > 0) & (values < np.inf)]
    if not kept.size:
        return 0.0
    position = int(share * kept.size)
    kept.partition(position)
    return float(kept[position])
