"""Gradients that are measured on a forward which works in float32, whatever it is given."""

import ml_dtypes
import numpy as np
import pytest

from optest import check_grad

from ..harness.toys import softmax, softmax_backward
from .planted import both_twins, sample, verdict

OPS = {
    "exp": (np.exp, lambda grad, x: grad * np.exp(x)),
    "softmax": (softmax, softmax_backward),
    "logsumexp": (lambda x: np.log(np.exp(x).sum(-1)), lambda grad, x: grad[:, None] * softmax(x)),
    "mean square": (lambda x: (x * x).mean(), lambda grad, x: grad * 2 * x / x.size),
    "mean size": (lambda x: abs(x).mean(), lambda grad, x: grad * np.sign(x) / x.size),
}


def in_float32(function, factor=1):
    return lambda *arrays: np.asarray(factor * function(*(x.astype("f4") for x in arrays)), arrays[-1].dtype)


def check(forward, backward, x, factor=1, **options):
    return check_grad(in_float32(forward), (x,), backward=in_float32(backward, factor), **options)


@both_twins
@pytest.mark.parametrize(("dtype", "scale"), [("float32", 1), ("float32", 0.01), (ml_dtypes.bfloat16, 0.01)])
@pytest.mark.parametrize("name", OPS)
def test_a_few_percent_show_at_any_scale_and_among_ties(name, dtype, scale, faulty):
    x = (scale * sample(16, 200)).astype(dtype)
    x[0, 0] = x[9, 9]
    with verdict(faulty):
        check(*OPS[name], x, 1.03 if faulty else 1, seed=1)


@both_twins
def test_terms_that_happen_to_cancel_vouch_for_nothing(faulty):
    for seed in range(25):
        with verdict(faulty):
            check(*OPS["logsumexp"], sample(2, 50), 1.05 if faulty else 1, seed=seed)


def test_an_output_that_moves_by_chance_is_no_sign_of_half_precision():
    x = 0.01 * np.random.default_rng(2).standard_normal((32, 500)).astype("f4")
    assert check(*OPS["logsumexp"], x, seed=2).status == "passed"


@both_twins
def test_a_long_step_errs_alike_in_every_element_of_a_group(faulty):
    def backward(grad, x):
        return grad[:, None] * 8 * (1 - np.tanh(8 * x) ** 2)

    with verdict(faulty):
        record = check(lambda x: np.tanh(8 * x).sum(-1), backward, sample(2, 20_000), 1.01 if faulty else 1)
        assert record.tolerance_used < 0.5


def test_a_slope_under_the_noise_claims_no_fine_resolution():
    record = check(
        lambda x: 1 + x.mean(-1) / 1e4, lambda grad, x: grad[:, None] / 2e6 + 0 * x, sample(9, 200)
    )
    assert record.resolution > 0.1
