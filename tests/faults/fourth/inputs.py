"""Input makers that only this batch needs."""

import numpy as np

from ..makers import fixed_dtype


def float32(make):
    return fixed_dtype(make, np.float32)


def unit_rows(*shape):
    def draw(rng):
        array = rng.normal(size=shape)
        return array / np.linalg.norm(array, axis=-1, keepdims=True)

    return draw


def shuffled(*shape):
    """Each index below the size, once."""
    return lambda rng: rng.permutation(np.prod(shape)).reshape(shape).astype(np.int32)


def partly_void(make, void, every):
    """Indices of which one in `every` is the marker `void`."""

    def draw(rng):
        array = make(rng)
        array.flat[1::every] = void
        return array

    return draw


def around(centres, *offsets, jitter):
    """`centres` plus one of `offsets` each, which keeps the difference of two inputs off a clipping bound."""
    return lambda rng: (
        centres + rng.choice(offsets, centres.shape) + rng.uniform(-jitter, jitter, centres.shape)
    )


def clear_of(make, bound, margin):
    """No magnitude lies within `margin` of `bound`."""

    def draw(rng):
        array = make(rng)
        return np.where(abs(abs(array) - bound) < margin, array / 2, array)

    return draw


def with_favourite(make):
    """Every other row is sorted, so that the last column leads far more often than the rest."""

    def draw(rng):
        array = make(rng)
        array[::2].sort()
        return array

    return draw


def rotary_table(function, length, pairs):
    """The cosines or sines that a model computes once and keeps."""
    return lambda rng: function(np.arange(length)[:, None] * 1e4 ** (-np.arange(pairs) / pairs))
