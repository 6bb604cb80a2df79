"""The global generators, from which explicit tests draw their inputs."""

import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy as np

from ...results.settings import Settings, settings

# Paddle starts from these, and some of its tests count on the draws: that no integer divisor is 0, for one.
_PADDLE_NUMPY_SEED, _PADDLE_PYTHON_SEED = 123, 124


def seeded_test(seed: int | None) -> AbstractContextManager[None]:
    """For a test and its `setUp`: Paddle's seeds, or the test's own `seed` in a run that was given one."""
    if seed is None or settings.seed == Settings.seed:
        return seeded(_PADDLE_NUMPY_SEED, _PADDLE_PYTHON_SEED)
    return seeded(seed, seed)


@contextmanager
def seeded(numpy_seed: int, python_seed: int) -> Iterator[None]:
    """Seed `np.random` and `random`, and restore both afterwards."""
    states = random.getstate(), np.random.get_state()
    random.seed(python_seed)
    np.random.seed(numpy_seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
