"""Gradients that are measured on a forward which works in float32, whatever it is given."""

import ml_dtypes
import numpy as np
import pytest

from optest import Contract, check_grad

from ..harness.toys import in_wide, softmax, softmax_backward
from .planted import both_twins, sample, verdict

OPS = {
    "exp": (np.exp, lambda grad, x: grad * np.exp(x)),
    "softmax": (softmax, softmax_backward),
    "logsumexp": (lambda x: np.log(np.exp(x).sum(-1)), lambda grad, x: grad[:, None] * softmax(x)),
    "mean square": (lambda x: (x * x).mean(), lambda grad, x: grad * 2 * x / x.size),
    "mean size": (lambda x: abs(x).mean(), lambda grad, x: grad * np.sign(x) / x.size),
}


def in_float32(function, factor=1):
    return in_wide(lambda *arrays: factor * function(*arrays), np.float32)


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


@both_twins
@pytest.mark.parametrize(
    ("forward", "slope"),
    [
        (lambda x: x / (1 + abs(x)), lambda x: 1 / (1 + abs(x)) ** 2),
        (lambda x: np.where(x > 0, x, np.expm1(x)), lambda x: np.exp(np.minimum(x, 0))),
    ],
    ids=["softsign", "elu"],
)
def test_zeros_at_which_the_curvature_jumps(forward, slope, faulty):
    x = sample(8, 64)
    x[::2, ::3] = 0
    with verdict(faulty):
        check(forward, lambda grad, x: grad * slope(x), x, 1 + faulty / 100, reference=in_float32(forward))


@both_twins
@pytest.mark.parametrize("offsets", [0, sample(20, 1)], ids=["rows share values", "each row its own"])
def test_ties_are_broken_for_a_backward_that_compares_in_float32(offsets, faulty):
    def backward(grad, x):
        tied = x == x.max(-1, keepdims=True)
        return grad[:, None] * tied / (1 if faulty else tied.sum(-1, keepdims=True))

    x = np.round(2 * sample(20, 30)) / 2 + offsets
    for seed in range(10):
        with verdict(faulty):
            check(lambda x: 1.7 * x.max(-1), backward, x, 1.7, seed=seed)


@both_twins
def test_a_loss_finds_its_step_whatever_the_direction(faulty):
    labels = sample(50, 8).T > 0

    def loss(p):
        return -np.where(labels, np.log(p), np.log1p(-p)).mean()

    def backward(grad, p):
        return grad * np.where(labels, -1 / p, 1 / (1 - p)) / p.size

    p = np.clip(1 / (1 + np.exp(3 * sample(8, 50))), 0.001, 0.999)
    for seed in range(10):
        with verdict(faulty):
            check(loss, backward, p, 1.2 if faulty else 1, seed=seed)


def test_a_stateful_backward_gets_no_changed_inputs():
    x = sample(16, 200)
    seen = []

    def backward(grad, x):
        seen.append(x.copy())
        return grad[:, None] * softmax(x)

    forward = OPS["logsumexp"][0]
    check(forward, backward, x, reference=in_float32(forward), contract=Contract(stateful=True))
    assert all(np.array_equal(other, x) for other in seen)


@both_twins
def test_ties_that_simulated_runs_break_are_still_kinks(faulty):
    def backward(grad, x):
        result = np.empty(x.shape, "f4")
        np.put_along_axis(result, np.argsort(np.array(x), -1, kind="stable"), np.array(grad), -1)
        return result

    x = np.random.default_rng(20).standard_normal((16, 200)).astype(ml_dtypes.bfloat16)
    with verdict(faulty):
        # Sorting a plain copy hides the choices from the tracer.
        check(lambda x: np.sort(np.array(x), -1), backward, x, 1.2 if faulty else 1, seed=20)
