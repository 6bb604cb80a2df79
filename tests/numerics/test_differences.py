import numpy as np
import pytest

from optest.numerics.arrays import on_host
from optest.numerics.differences import best_ray, hair_away, slopes_between
from optest.numerics.dtypes import FLOAT64
from optest.numerics.structure import find_structure

RNG = np.random.default_rng(0)
X = RNG.normal(size=(4, 5, 6))


@pytest.mark.parametrize(("rate", "offset"), [(1, 0), (1e3, 0), (1, 1e7)])
def test_step_suits_the_function_and_its_error_is_known(rate, offset):
    x = X.reshape(-1)
    ray = best_ray(lambda x: np.sin(rate * x) + offset, x, FLOAT64, RNG)
    error = np.linalg.norm(ray.slopes - rate * np.cos(rate * (x + 2 * ray.displacement)) * ray.displacement)
    assert error < 4 * ray.noise < 1e-4 * ray.signal


def test_slopes_at_a_kink_and_at_the_edge_of_a_domain(there):
    behind, base, ahead = np.array([[0, -1, np.nan, np.nan], [0, 0, 0, 0], [1, 1, 2, np.nan]])
    slopes = slopes_between(there(behind), there(base), there(ahead), 0)
    assert [on_host(part).tolist() for part in slopes] == [
        [0.5, 1, 2, 0],
        [0.5, 0, 0, 0],
        [0, 0, 1, 0],
        [0, 0, 0, 1],
    ]


def test_hair_breaks_ties_and_leaves_zero(there):
    x = np.array([0.0, 0, 3, 3, -3, -3])
    moved = x + on_host(hair_away(there(x), FLOAT64, RNG))
    assert np.unique(moved).size == 6 and moved.all() and np.allclose(moved, x, rtol=0, atol=1e-11)


@pytest.mark.parametrize(
    ("function", "axes"),
    [
        (np.sin, (0, 1, 2)),
        (lambda x: x.sum(1), (0, 2)),
        (lambda x: x.cumsum(0).transpose(2, 0, 1), (1, 2)),
        (lambda x: x + 1e-3 * x[3, 4, 5] * (np.arange(120).reshape(x.shape) == 0), ()),
    ],
)
def test_independent_axes(function, axes):
    structure = find_structure(
        lambda x: function(x).reshape(-1), X, [function(X).shape], np.full(X.shape, 1e-3)
    )
    assert structure.axes == axes
    assert np.array_equal(structure.unrows(structure.rows(X)), X)
    assert structure.sum_by_part(np.ones(function(X).size)).size == len(structure.rows(X))
