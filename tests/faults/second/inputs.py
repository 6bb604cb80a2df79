"""Input makers that only this batch needs."""

import numpy as np


def ranked(rows, columns, gap=0.5):
    """Rows whose values lie about `gap` apart, so that no rounding changes their order."""

    def draw(rng):
        ranks = rng.permuted(np.tile(np.arange(columns), (rows, 1)), axis=1)
        return gap * (ranks - columns / 2 + rng.uniform(-0.2, 0.2, ranks.shape))

    return draw


def listed(*values):
    return lambda rng: np.array(values, np.int32)


def every_label(count, classes):
    """Labels in random order, with each class present."""
    return lambda rng: rng.permutation(np.arange(count, dtype=np.int32) % classes)


def row_scaled(rows, columns, low, high):
    """Normal rows whose scales run from `low` to `high`."""
    return lambda rng: rng.normal(size=(rows, columns)) * np.geomspace(low, high, rows)[:, None]


def outlier_channel(rows, columns, size):
    """Activations with one channel far above the rest, as in a trained transformer."""

    def draw(rng):
        array = rng.normal(size=(rows, columns))
        array[:, 3] = size * rng.uniform(0.5, 1.5, rows)
        return array

    return draw


def near_levels(rows, columns):
    """Rows with a peak of 127 steps, and no value near the boundary between two int8 levels."""

    def draw(rng):
        levels = rng.integers(-30, 31, (rows, columns)) + rng.uniform(-0.3, 0.3, (rows, columns))
        levels[:, 0] = 127
        return levels * 2.0 ** rng.integers(-8, 0, (rows, 1))

    return draw
