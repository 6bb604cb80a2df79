"""Input makers: each function returns one that draws an array from a NumPy generator."""

import numpy as np


def normal(*shape, scale=1.0, mean=0.0):
    return lambda rng: rng.normal(mean, scale, shape)


def uniform(*shape, low=0.0, high=1.0):
    return lambda rng: rng.uniform(low, high, shape)


def weights(*shape):
    """Scaled so that a product over the first axis keeps the size of its input."""
    return normal(*shape, scale=shape[0] ** -0.5)


def gains(*shape):
    return normal(*shape, scale=0.2, mean=1.0)


def heavy_tailed(*shape, limit=1e3):
    return lambda rng: rng.standard_t(1.5, shape).clip(-limit, limit)


def log_uniform(*shape, low, high):
    return lambda rng: np.exp(rng.uniform(np.log(low), np.log(high), shape))


def whole(*shape, low=-2, high=2):
    """Floats with whole values from `low` to `high`, and so full of ties and zeros."""
    return lambda rng: rng.integers(low, high + 1, shape).astype(np.float64)


def indices(*shape, high):
    return lambda rng: rng.integers(0, high, shape, dtype=np.int32)


def flags(*shape, share=0.5):
    return lambda rng: rng.random(shape) < share


def complex_normal(*shape):
    return lambda rng: rng.normal(size=shape) + 1j * rng.normal(size=shape)


def fixed_dtype(make, dtype):
    """An input that keeps `dtype` whatever the dtype under test."""
    return lambda rng: make(rng).astype(dtype)


def sprinkled(make, value, share=0.1):
    """`value` in about `share` of the elements, never in the first of a row."""

    def draw(rng):
        array = make(rng)
        chosen = rng.random(array.shape) < share
        chosen[..., 0] = False
        return np.where(chosen, value, array)

    return draw
