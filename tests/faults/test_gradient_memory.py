"""Gradients of inputs so large that a check makes its arrays again, and does not keep them."""

import tracemalloc

import numpy as np
import pytest

from optest import KernelError, check_grad
from optest.numerics import bulky

RNG = np.random.default_rng(0)
ROUTES = pytest.mark.parametrize("differences", [False, True], ids=["wide backward", "differences"])
MOST_INPUTS = 26
"""The aim of 25, and one for the blocks and pools that do not grow with the input."""


def check(forward, backward, x, differences):
    return check_grad(
        lambda x: forward(x), (x,), backward=backward, reference=forward if differences else None
    )


def tanh_backward(grad, x):
    return grad / np.cosh(x) ** 2


@ROUTES
def test_peak_memory(differences):
    x = RNG.standard_normal((1500, 1000), np.float32)
    check(np.tanh, tanh_backward, x[:1], differences)
    tracemalloc.start()
    try:
        check(np.tanh, tanh_backward, x, differences)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < MOST_INPUTS * x.nbytes


@ROUTES
@pytest.mark.parametrize(
    ("forward", "backward"),
    [
        (np.tanh, tanh_backward),
        (lambda x: np.maximum(x, 0), lambda grad, x: grad * (x > 0)),
        (lambda x: (x * x).sum(-1), lambda grad, x: 2 * x * grad[:, None]),
    ],
    ids=["smooth", "kinked", "rows"],
)
def test_verdicts_are_those_of_kept_arrays(forward, backward, differences, monkeypatch):
    x = RNG.standard_normal((20, 30), np.float32)
    x[::3, ::4], x[7, 11] = 0, 0.7

    def wrong(grad, x):
        result = backward(grad, x)
        result[7, 11] *= 1.01
        return result

    kept = check(forward, backward, x, differences)
    monkeypatch.setattr(bulky, "_BULKY", 0)
    remade = check(forward, backward, x, differences)
    assert (remade.tolerance_used, remade.resolution) == pytest.approx(
        (kept.tolerance_used, kept.resolution), rel=1e-5
    )
    with pytest.raises(KernelError) as caught:
        check(forward, wrong, x, differences)
    assert caught.value.findings[0].index == (7, 11)
