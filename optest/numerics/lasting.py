"""The part of an error that comes back when the inputs move by a few roundings.

Errors are in spreads, with a row for each draw of the inputs and a column for each element.
"""

import math

import numpy as np

from .limits import WORST

LASTING = 0.5
"""Of all the elements together. It leaves room for constants and approximations that the reference lacks."""
LASTING_ALONE = 4
"""Of one element, in every draw. One rounding that never changes can reach half of this."""


def _without_jumps(errors: np.ndarray) -> np.ndarray:
    """A draw that lands across a kink has an error that the first draw's spread does not describe."""
    return np.where(np.abs(errors) <= WORST, errors, 0)


def shared_error(errors: np.ndarray) -> float:
    """The root of the mean product of two draws' errors. Those of honest rounding cancel in it."""
    errors, (draws, elements) = _without_jumps(errors), errors.shape
    products = np.square(np.abs(errors.sum(0))).sum() - np.square(np.abs(errors)).sum()
    return math.sqrt(max(0.0, products / max(1, elements * draws * (draws - 1))))


def least_errors(errors: np.ndarray) -> np.ndarray:
    """How far each element is out in every draw, in the direction of the first."""
    errors = _without_jumps(errors)
    return np.maximum(0, (errors * np.conj(np.sign(errors[0]))).real.min(0))


def lasting_limit(elements: int, stuck: float) -> float:
    """`stuck` is the most that honest rounding shares: that of constants, and of values that hardly move."""
    return math.hypot(LASTING * (1 + 1 / math.sqrt(elements)), stuck)


def resolution(expected: np.ndarray, limit: float) -> float:
    """The relative error, the same in every element, that reaches `limit`. `expected` is in spreads."""
    size = math.sqrt(np.square(np.abs(expected)).mean()) if expected.size else 0.0
    return limit / size if size else math.inf
