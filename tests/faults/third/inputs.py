"""Input makers that only this batch needs."""

import numpy as np

IGNORED = -100


def labels(count, classes, ignored=()):
    """Class labels, with `IGNORED` at the places given."""

    def draw(rng):
        array = rng.integers(0, classes, count, dtype=np.int32)
        array[list(ignored)] = IGNORED
        return array

    return draw


def shuffled(*shape):
    return lambda rng: rng.permutation(np.prod(shape)).astype(np.int32).reshape(shape)


def counting(count, start=0):
    return lambda rng: np.arange(start, start + count, dtype=np.int32)


def codes(*shape, low, high, dtype):
    return lambda rng: rng.integers(low, high + 1, shape).astype(dtype)


def frequent_tokens(*shape, vocabulary):
    """Token ids with the long-tailed frequencies of text."""
    shares = 1 / np.arange(1, vocabulary + 1)
    return lambda rng: rng.choice(vocabulary, shape, p=shares / shares.sum()).astype(np.int32)


def choices(tokens, experts, chosen):
    """Distinct experts for each token."""
    return lambda rng: rng.random((tokens, experts)).argsort(-1)[:, :chosen].astype(np.int32)


def spans(length, *bounds):
    """One row of flags for each (start, stop)."""
    return lambda rng: np.array([[start <= at < stop for at in range(length)] for start, stop in bounds])


def clear_of(make, *kinks, margin):
    """Values moved to at least `margin` from each kink, so that no rounding changes their side."""

    def draw(rng):
        array = make(rng)
        for kink in kinks:
            array = np.where(abs(array - kink) < margin, kink + np.copysign(margin, array - kink), array)
        return array

    return draw


def around(*shape, centres, spread):
    return lambda rng: rng.choice(centres, shape) + rng.uniform(-spread, spread, shape)
