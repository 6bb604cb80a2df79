"""The operators in NumPy. Values and gradients get blocks of their operands, already widened."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

Block = np.ndarray
Gradients = tuple[Any, ...]


class Formula(NamedTuple):
    value: Callable[..., Block]
    gradients: Callable[..., Gradients]
    """`gradients(grad_out, *inputs)`, before any sum over broadcast axes."""
    exact_gradients: bool = False
    """The gradients only select from grad_out, so float32 is wide enough for them."""


def _only(mask: Block, values: Block) -> Block:
    """`values` where `mask` is set, and 0 elsewhere. `np.where` branches, and is many times slower."""
    return (values.view(f"i{values.itemsize}") * mask).view(values.dtype)


def _select(mask: Block, first: Block, second: Block) -> Block:
    bits = f"i{first.itemsize}"
    return (first.view(bits) * mask | second.view(bits) * ~mask).view(first.dtype)


def _divide(x: Block, y: Block) -> Block:
    if x.dtype.kind != "i":
        return x / y
    # NumPy's integer division floors. After taking off the truncated remainder it is exact.
    return (x - np.fmod(x, y)) // y


def _divide_gradients(grad: Block, x: Block, y: Block) -> Gradients:
    by_x = grad / y.conj()
    return by_x, -by_x * (x / y).conj()


def _power(x: Block, y: Block) -> Block:
    if x.dtype.kind != "i":
        # Given one exponent of 0.5, NumPy takes a square root, which is another function at -0 and -inf.
        # The products quiet a signalling NaN, of which some processors make 1 ** NaN a NaN.
        return np.power(x * 1, np.broadcast_to(y, np.broadcast(x, y).shape) * 1)
    inverse = y < 0
    return np.where(inverse & (np.abs(x) != 1), 0, x ** np.where(inverse, y & 1, y))


def _power_gradients(grad: Block, x: Block, y: Block) -> Gradients:
    power = _power(x, y)
    # The sign comes from y, because y - 1 can round to a number of other parity.
    sign = np.where(np.signbit(x) & (y % 2 == 0), -1, 1)
    undefined = (x < 0) & np.isfinite(x) & (np.trunc(y) != y)
    by_x = np.where(undefined, np.nan, sign * y * _power(np.abs(x), y - 1))
    return np.where(y == 0, 0, grad * by_x), np.where((x == 0) & (y >= 0), 0, grad * (power * np.log(x)))


def _shared(grad: Block, x_loses: Block, y_loses: Block, tie: Block) -> Gradients:
    share = _select(tie, grad / 2, grad)
    return _only(~x_loses, share), _only(~y_loses, share)


def _choice(x_wins: Callable[[Block, Block], Block]) -> Formula:
    """fmax or fmin: x is chosen where it wins or ties, and where y is NaN."""

    def takes_x(x: Block, y: Block) -> Block:
        return x_wins(x, y) | (y != y)

    def gradients(grad: Block, x: Block, y: Block) -> Gradients:
        chosen = takes_x(x, y)
        return _only(chosen, grad), _only(~chosen, grad)

    def value(x: Block, y: Block) -> Block:
        return _select(takes_x(x, y), x, y)

    return Formula(value, gradients, True)


def _heaviside(x: Block, y: Block) -> Block:
    return np.where(x == 0, y, x > 0) if x.dtype.kind == "i" else np.heaviside(x, y)


FORMULAS = {
    "elementwise_add": Formula(np.add, lambda grad, x, y: (grad, grad), True),
    "elementwise_sub": Formula(np.subtract, lambda grad, x, y: (grad, -grad), True),
    "elementwise_mul": Formula(np.multiply, lambda grad, x, y: (grad * y.conj(), grad * x.conj())),
    "elementwise_div": Formula(_divide, _divide_gradients),
    "elementwise_pow": Formula(_power, _power_gradients),
    "elementwise_mod": Formula(np.mod, lambda grad, x, y: (grad, -grad * np.floor(x / y))),
    "elementwise_max": Formula(np.maximum, lambda grad, x, y: _shared(grad, x < y, y < x, x == y), True),
    "elementwise_min": Formula(np.minimum, lambda grad, x, y: _shared(grad, x > y, y > x, x == y), True),
    "elementwise_fmax": _choice(np.greater_equal),
    "elementwise_fmin": _choice(np.less_equal),
    "elementwise_heaviside": Formula(
        _heaviside, lambda grad, x, y: (np.zeros_like(grad), _only(x == 0, grad)), True
    ),
    "relu": Formula(lambda x: np.maximum(x, 0), lambda grad, x: (_only(~(x <= 0), grad),), True),
}
