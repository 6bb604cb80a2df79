import numpy as np
import pytest

from optest.inputs.changes import redrawn
from optest.numerics.dtypes import BFLOAT16
from optest.numerics.lasting import lasting_limit, least_errors, resolution, shared_error

RNG = np.random.default_rng(0)
NOISE = RNG.normal(size=(4, 20_000))


def test_shared_error_sees_through_noise():
    assert shared_error(NOISE) < 0.1
    assert shared_error(NOISE + 0.6 * np.sign(RNG.normal(size=20_000))) == pytest.approx(0.6, abs=0.03)


def test_a_draw_across_a_kink_is_left_out():
    assert shared_error(np.full((2, 5), 1e6)) == 0


def test_least_error_needs_one_direction_in_every_draw():
    assert least_errors(np.array([[5.0, -5, 5], [6, -7, -6]])).tolist() == [5, 5, 0]


def test_limit_widens_for_few_elements_and_for_stuck_rounding():
    assert lasting_limit(10**8, 0) == pytest.approx(0.5, abs=1e-3)
    assert lasting_limit(1, 0) == 1 and lasting_limit(10**8, 1.2) == pytest.approx(1.3, abs=1e-3)


def test_resolution():
    assert resolution(np.array([100.0, -100]), 0.5) == 0.005 and resolution(np.zeros(3), 0.5) == np.inf


@pytest.mark.parametrize("number", range(6))
@pytest.mark.parametrize("offset", [0, 5, -5])
def test_redraws_keep_what_a_kernel_may_count_on(number, offset):
    x = np.sort(np.append(RNG.normal(size=500), [0, 0.5, 0.5]) + offset).astype(BFLOAT16)
    mask = (x > offset).astype(BFLOAT16)
    moved, same = redrawn([x, mask], 2**-8, number, within_range=True)
    before, after = x.astype(float), moved.astype(float)
    assert same is mask and np.mean(after != before) > 0.5
    assert np.all(np.diff(after) >= 0) and np.all(np.diff(after)[np.diff(before) == 0] == 0)
    assert np.array_equal(np.sign(after), np.sign(before)) and np.all(
        abs(after - before) <= 0.21 * abs(before)
    )
    assert before.min() <= after.min() and after.max() <= before.max()


def test_redrawn_probabilities_still_sum_to_one():
    (moved,) = redrawn([RNG.dirichlet(np.ones(9), 5)], 2**-8, 1, within_range=True)
    assert moved.sum(-1) == pytest.approx(1)
