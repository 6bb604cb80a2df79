"""A gradient that is plainly wrong fails in few runs, and one that only looks so still passes."""

import numpy as np
import pytest

from optest import KernelError, check_grad

ROW = np.random.default_rng(0).normal(size=(1, 4096)).astype("float32")


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def softmax_backward(grad, x):
    y = softmax(x)
    return y * (grad - (grad * y).sum(-1, keepdims=True))


def cumsum(x):
    return np.cumsum(x, -1)


def cumsum_backward(grad, x):
    return cumsum(grad[:, ::-1])[:, ::-1].copy()


@pytest.mark.parametrize(("forward", "backward"), [(softmax, softmax_backward), (cumsum, cumsum_backward)])
def test_a_plain_failure_in_a_long_row_takes_at_most_five_times_the_runs_of_a_pass(forward, backward):
    runs = []

    def check(factor):
        def op(x):
            runs.append(factor)
            return forward(x)

        def scaled(grad, x):
            runs.append(factor)
            return backward(grad, x) * factor

        check_grad(op, (ROW,), backward=scaled)

    check(1)
    with pytest.raises(KernelError, match=r"(?s)worst .* off by a constant factor of 1\.02"):
        check(1.02)
    assert runs.count(1.02) <= 5 * runs.count(1)


def test_a_fault_that_the_first_measurements_miss_is_still_found():
    def one_wrong(grad, x):
        result = cumsum_backward(grad, x)
        result[0, 1234] += 1000
        return result

    with pytest.raises(KernelError) as caught:
        check_grad(cumsum, (ROW,), backward=one_wrong)
    assert caught.value.findings[0].index == (0, 1234)


def test_one_wrong_element_in_a_long_row_is_found_without_simulating_every_group():
    row, runs = np.random.default_rng(0).normal(size=(1, 2**18)).astype("float32"), []

    def op(x):
        runs.append(1)
        return softmax(x)

    def one_wrong(grad, x):
        result = softmax_backward(grad, x)
        result[0, 123_456] += abs(result).mean()
        return result

    with pytest.raises(KernelError) as caught:
        check_grad(op, (row,), backward=one_wrong)
    assert caught.value.findings[0].index == (0, 123_456)
    assert len(runs) < 250, "The sixteen groups alone would take 660."


def test_slopes_that_have_died_away_are_no_plain_failure():
    """Most of the gradient is rounded to zero, in float32 even where the inputs are wider."""

    def backward(grad, x):
        y = np.tanh(x.astype("float32"))
        return (cumsum_backward(grad, x) * (1 - y * y)).astype(x.dtype)

    check_grad(lambda x: cumsum(np.tanh(x)), (np.sign(ROW) * 9 + ROW / 2,), backward=backward)
