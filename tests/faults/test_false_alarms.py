"""Right kernels that once failed, each beside a wrong one that the same allowance must not excuse."""

import ml_dtypes
import numpy as np
import pytest

from optest import Contract, KernelError, Tensor, check_grad, check_output

from ..harness.declaring import call, declare
from ..harness.toys import softmax
from .planted import both_twins, sample, verdict

BFLOAT16 = ml_dtypes.bfloat16


@both_twins
def test_a_setting_that_is_rounded_before_it_cancels(faulty):
    def decay(x, beta):
        return (1 - np.float32(beta - 1e-6 * faulty)) * x

    with verdict(faulty):
        check_output(decay, (sample(999),), attrs={"beta": 0.999}, reference=lambda x, beta: (1 - beta) * x)


@both_twins
def test_a_step_that_is_flushed_to_zero(faulty):
    def gated(x, gate):
        return x * np.where(x < (-80 if faulty else -87.4), 0, 1 / (1 + np.exp(-x))) * gate

    x = np.concatenate([np.linspace(-95, -70, 50), sample(200)]).astype(np.float32)
    with verdict(faulty):
        check_output(gated, (x, x * 0 + 90.5), reference=lambda x, gate: x * (1 / (1 + np.exp(-x))) * gate)


@both_twins
def test_a_code_on_a_jump_binds_only_if_every_kernel_reaches_it_exactly(faulty):
    def codes(x, scale):
        scaled = x * (1 / scale)
        return (np.trunc(scaled + np.copysign(0.5, scaled)) if faulty else np.rint(scaled)).astype(np.int8)

    for scale in (0.25,) if faulty else (0.25, 31, 3.7):
        inputs = np.float32((np.arange(-20, 20) + 0.5) * scale), np.float32([scale])
        with verdict(faulty):
            check_output(codes, inputs, reference=lambda x, scale: np.rint(x / scale).astype(np.int8))


@pytest.mark.parametrize("seed", [7, 41, 51])
def test_the_noise_of_a_short_step_is_no_tie(seed):
    def op(x):
        return softmax(x.astype(np.float32)).astype(x.dtype)

    def backward(grad, x):
        y, grad = op(x).astype(np.float32), grad.astype(np.float32)
        return (y * (grad - (y * grad).sum(-1, keepdims=True))).astype(x.dtype)

    x = (np.random.default_rng(seed).normal(size=(15, 24)) * 60).astype(BFLOAT16)
    assert check_grad(op, (x,), backward=backward, reference=softmax, seed=seed).status == "passed"


@both_twins
def test_the_gradient_of_an_index_is_a_long_sum(faulty):
    torch = pytest.importorskip("torch")

    def backward(grad, table, index):
        terms = grad[: -1 if faulty else None].numpy()
        return torch.tensor(terms.cumsum(0, dtype=terms.dtype)[-1:]), None

    inputs = torch.tensor(sample(1, 24)), torch.zeros(60000, dtype=torch.int64)
    with verdict(faulty):
        check_grad(lambda table, index: table[index], inputs, backward=backward, reference=lambda t, i: t[i])


def test_a_float32_loss_of_half_terms_is_told_to_declare_the_inputs_precision():
    def loss(x):
        return (x * x).astype(np.float32).sum(-1)

    inputs, reference = (sample(9, 4, dtype=BFLOAT16),), lambda x: (x * x).sum(-1)
    with pytest.raises(KernelError, match=r"Contract\(precision='inputs'\)"):
        check_output(loss, inputs, reference=reference)
    members = {"dtypes": ["float32", "bfloat16"], "contract": Contract(precision="inputs")}
    call(declare(loss, reference, {"x": Tensor(9, 4)}, **members), "test_output[cpu-bfloat16]")
    with pytest.raises(KernelError):
        call(declare(lambda x: loss(x.astype(BFLOAT16)), reference, {"x": Tensor(9, 4)}, **members))


def test_teeth_that_are_finer_than_the_usual_steps():
    def backward(grad, x, y):
        return grad + 0, -grad * np.floor(x / y)

    x, y = sample(5, 8), 1e-6 * sample(8, 5).T.copy()
    x[0], x[4, 3], y[4, 3] = y[0] / 2, -0.39, -4.2e-12
    check_grad(lambda x, y: x % y, (x, y), backward=backward, reference=np.mod, wrt="x", seed=40)
    for seed in range(30):
        check_grad(lambda x, y: x % y, (x, y), backward=backward, reference=np.mod, wrt="y", seed=seed)
    steeper = np.ones_like(x)
    steeper[4, 3] = 1.5
    with pytest.raises(KernelError):
        check_grad(lambda x, y: x % y, (x, y), backward=lambda g, x, y: (g * steeper, None), wrt="x", seed=40)


@both_twins
@pytest.mark.parametrize("scale", [1e-6, 1e-2])
def test_a_float32_forward_that_the_first_step_does_not_move(scale, faulty):
    def logsumexp(x):
        return np.log(np.exp(x.astype(np.float32)).sum(-1)).astype(x.dtype)

    def backward(grad, x):
        return grad[:, None] * softmax(x) * (1.1 if faulty else 1)

    with verdict(faulty):
        record = check_grad(logsumexp, (scale * sample(2, 50),), backward=backward)
        assert record.resolution > 1e-4, "Differences in float32 can vouch for no more."
