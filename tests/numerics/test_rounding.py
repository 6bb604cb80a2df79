"""Simulated rounding, by itself and through each framework's tracer."""

from importlib import import_module

import numpy as np
import pytest

from optest.frameworks import framework_of
from optest.frameworks.base import Tagged
from optest.numerics.arrays import PERIOD, on_host
from optest.numerics.rounding import Origin, Rounding, Run

UNIT = 2**-8
X = np.random.default_rng(0).uniform(1, 2, 3000)


def moved(name, values, operands=(), origin=Origin.INPUT, **options):
    (result,) = Run(Rounding(options.pop("unit", UNIT), 1, **options)).rounded(
        name, origin, operands, [values * 1]
    )
    return on_host(result)


@pytest.mark.parametrize("size", [3000, 2 * PERIOD + 5])
def test_arithmetic_moves_every_element_by_up_to_a_unit(there, size):
    change = moved("mul", there(np.ones(size))) - 1
    assert abs(change).max() <= UNIT and np.all(change != 0)
    assert change.std() == pytest.approx(UNIT / 3**0.5, rel=0.05)


def test_what_is_exact():
    special = np.array([0, np.inf, np.nan])
    assert np.array_equal(moved("mul", special), special, equal_nan=True)
    assert np.array_equal(moved("gather", X), X) and np.array_equal(moved("max", X), X)
    assert np.array_equal(moved("add", X, [X, 0 * X]), X)
    assert np.array_equal(moved("mul", np.arange(9.0), origin=Origin.CONSTANT), np.arange(9))


def test_constants_are_rounded_as_float32():
    assert 0 < abs(moved("pow", X, origin=Origin.CONSTANT) / X - 1).max() <= 4 * 2**-24


def test_long_float32_sums_drift_with_their_length():
    def reach(terms):
        operand = np.broadcast_to(terms[:, None], (len(terms), X.size))
        return abs(moved("sum", X, [operand], unit=2**-20) / X - 1).max() / 2**-24

    assert reach(np.arange(16.0)) == pytest.approx(16, rel=0.01)
    assert reach(np.arange(10_000.0)) == pytest.approx(200, rel=0.01)
    assert reach(np.ones(2000)) == pytest.approx(500, rel=0.01)


def test_subnormal_step():
    assert abs(moved("mul", X * 1e-7, subnormal_step=2**-25) - X * 1e-7).max() == pytest.approx(
        2**-25, rel=0.01
    )


def test_probabilities_can_be_kept_below_one():
    assert moved("exp", np.ones(99), keeps_unit_range=True).max() == 1


def test_by_value_gives_equal_values_equal_errors():
    assert np.unique(moved("exp", np.full(99, 1.3), by_value=True)).size == 1


def traced(there, function):
    """`function(xp, x)` in a simulated run and exactly."""
    x, run = there(X), Run(Rounding(UNIT, 1))
    owner = framework_of(x)
    xp = import_module({"jax": "jax.numpy"}.get(owner.name, owner.name))
    (result,) = owner.tracer(lambda arrays: [function(xp, *arrays)])(
        [Tagged(run.input(x), Origin.INPUT, x)], run
    )
    return on_host(result.value), on_host(function(xp, x)), result.origin


def test_tracers_agree_on_a_chain_of_steps(there):
    result, exact, origin = traced(there, lambda xp, x: (x.reshape(30, 100).T * 3 / 7).reshape(-1))
    # The input, the product and the quotient.
    assert (result / exact - 1).std() == pytest.approx(UNIT, rel=0.06) and origin is Origin.INPUT


def test_choices_see_the_inputs_unmoved(there):
    result, exact, _ = traced(there, lambda xp, x: xp.amax(x.reshape(-1, 5).T, 0))
    assert np.array_equal(result, exact)
