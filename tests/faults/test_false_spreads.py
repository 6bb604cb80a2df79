"""A simulated run must not compute another function than the reference, or that would pass for rounding."""

import gc
import math

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.nn import functional

from optest import KernelError, check_grad, check_output
from optest.checks.simulation import UNTRACED

X = np.random.default_rng(0).normal(size=(8, 64)).astype(np.float32)


@pytest.mark.parametrize("xp", [np, torch, jnp], ids=lambda xp: xp.__name__)
@pytest.mark.parametrize("offset", [-1, 1])
def test_quantiser_with_a_wrong_zero_point(xp, offset):
    def quantise(x, zero=128):
        levels = xp.clip(xp.round(x * 10) + zero, 0, 255)
        return levels.to(torch.uint8) if xp is torch else levels.astype("uint8")

    check_output(quantise, (xp.asarray(X),), reference=quantise)
    with pytest.raises(KernelError):
        check_output(lambda x: quantise(x, 128 + offset), (xp.asarray(X),), reference=quantise)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_index_after_a_floor_stays_whole(dtype):
    def lerp(table, at):
        low = np.floor(at)
        high = low + 1
        return table[low.astype(int)] * (high - at) + table[high.astype(int)] * (at - low)

    inputs = X[0].astype(dtype), abs(X[1] * 9).astype(dtype)
    check_output(lerp, inputs, reference=lerp)
    with pytest.raises(KernelError):
        check_output(lambda *xs: lerp(*xs) * 1.0002, inputs, reference=lerp)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_float32_sampling_with_coarse_coordinates(mode):
    def sample(image, grid):
        return functional.grid_sample(image, grid, mode=mode, align_corners=False)

    inputs = torch.tensor(X[:2]).view(1, 2, 8, 8), torch.tensor(X[2, :50]).tanh().view(1, 5, 5, 2)
    check_output(sample, inputs, reference=sample)
    with pytest.raises(KernelError):
        check_output(lambda image, grid: sample(image, grid.half().float()), inputs, reference=sample)


@pytest.mark.parametrize("factor", [0, -1, 1.01])
def test_backward_that_drowns_its_own_result_excuses_nothing(factor):
    def pull(x, others=1):
        apart = (x[:, None] - x[None]) * others
        return (apart / (apart.pow(2).sum(-1, keepdim=True) + 1e-6) ** 1.5).sum(1)

    def backward(grad, x):
        return torch.func.vjp(lambda x: pull(x, 1 - torch.eye(8)[..., None]), x)[1](grad)[0]

    x = torch.tensor(X[:, :3])
    check_grad(pull, (x,), backward=backward, reference=pull)
    with pytest.raises(KernelError):
        check_grad(pull, (x,), backward=lambda *xs: factor * backward(*xs), reference=pull)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_gradient_that_nearly_cancels_keeps_its_allowance(dtype):
    x = torch.tensor([[-7.0, 4.5]], dtype=dtype)
    assert check_grad(lambda x: functional.layer_norm(x, (2,)), (x,)).status == "passed"


@pytest.mark.parametrize(
    "keep",
    [lambda x: x * (x - x.amax(-1, True) == 0), lambda x: x * (2 * x == (2 * x).amax(-1, True))],
    ids=["difference", "repeated step"],
)
@pytest.mark.parametrize("check", [check_output, check_grad])
def test_equality_of_computed_values(keep, check):
    check(keep, (torch.tensor(X),), reference=keep)
    with pytest.raises(KernelError):
        check(lambda x: keep(x) * 1.01, (torch.tensor(X),), reference=keep)


def test_adding_to_a_scalar_leaves_its_earlier_values():
    def running(x):
        totals, total = [], 0.0
        for value in x:
            total += value
            totals.append(total)
        return np.array(totals)

    with pytest.raises(KernelError, match=r"wrong in 3\d of 32"):
        check_output(lambda x: np.cumsum(x) * 1.01, (X[0, :32],), reference=running)


@pytest.mark.parametrize(
    "erf",
    [
        np.vectorize(math.erf),
        lambda x: np.vectorize(math.erf)(x),
        lambda x: np.array([[math.erf(v) for v in row] for row in x]),
    ],
    ids=["vectorized before", "vectorized inside", "loop"],
)
def test_reference_that_leaves_the_tracer_half_way(erf):
    def gelu(x):
        return 0.5 * x * (1 + erf(x / 2**0.5))

    options = {"reference": gelu, "reference_framework": "numpy"}
    check_output(functional.gelu, (torch.tensor(X),), **options)
    with pytest.raises(KernelError):
        check_output(lambda x: functional.gelu(x, approximate="tanh"), (torch.tensor(X),), **options)


@pytest.mark.parametrize(
    "aside", [lambda x: f"{x.max():.3f}", lambda x: round(x.max()), lambda x: divmod(x, 0.7)]
)
def test_plain_python_keeps_a_reference_traced(aside):
    assert UNTRACED not in check_output(np.exp, (X,), reference=lambda x: (aside(x), np.exp(x))[1]).notes


def test_row_total_taken_from_a_rounded_output():
    """As flash attention takes it. With an offset in the values, its error is shared by a whole row."""

    def attend(q, k, v):
        return (q @ k.mT / 8).softmax(-1) @ v

    def backward(grad, *inputs):
        grad, q, k, v = (x.float() for x in (grad, *inputs))
        shares = (q @ k.mT / 8).softmax(-1)
        totals = (grad * (shares @ v).bfloat16()).sum(-1, True)
        scores = shares * (grad @ v.mT - totals) / 8
        return tuple(x.bfloat16() for x in (scores @ k, scores.mT @ q, shares.mT @ grad))

    q, k, v = torch.randn(3, 1024, 64, generator=torch.Generator().manual_seed(0))
    inputs = q.bfloat16(), k.bfloat16(), (v + 8).bfloat16()
    check_grad(attend, inputs, backward=backward, reference=attend)


@pytest.mark.parametrize(
    ("check", "reference"), [(check_output, torch.tanh), (check_grad, torch.tanh), (check_grad, None)]
)
def test_check_leaves_no_cycles_to_hold_its_arrays(check, reference):
    x = torch.linspace(-2, 2, 2**17).bfloat16()
    check(torch.tanh, (x,), reference=reference)
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        check(torch.tanh, (x,), reference=reference)
        gc.collect()
        held = {type(y).__name__ for y in gc.garbage if type(y).__module__.startswith("optest")}
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
    assert not held
