"""Ways in which a check could judge nothing, or too little, and pass."""

import unittest

import numpy as np
import pytest

import optest
from optest import KernelError, OneOf, OpTest, Size, Tensor, UsageError, check_grad, check_output

from ..faults.planted import both_twins, run_declared, verdict
from .toys import explicit, in_wide, normal, register, softmax, softmax_backward

ROWS = {"x": Tensor("rows", "cols")}


@both_twins
def test_op_that_converts_to_float32_inside(faulty):
    def mean_square(x):
        return (x.astype("f4") ** 2).mean()

    with verdict(faulty):
        check_grad(
            mean_square, (normal(32, 500),), backward=lambda g, x: g * x * (0 if faulty else 2 / x.size)
        )


@pytest.mark.parametrize(
    ("op", "x", "message"),
    [
        (lambda x: np.sin(x.astype("f2")).astype(x.dtype), normal(99, dtype="float16"), "Give reference="),
        (lambda x: x * (np.random.random(x.shape) < 0.5), normal(99), "other outputs at each call"),
        (lambda x: np.log(x).sum(), normal(99), "No output .* is finite"),
    ],
)
def test_forward_that_cannot_be_differenced(op, x, message):
    with pytest.raises(UsageError, match=message):
        check_grad(op, (x,), backward=lambda grad, x: 0 * x)


def test_forward_of_nan_does_not_excuse_the_backward():
    with pytest.raises(KernelError, match="should be finite"):
        check_grad(lambda x: x * np.nan, (normal(99),), backward=lambda g, x: 0 * g, reference=np.sin)


def test_inputs_that_all_lie_on_jumps_are_a_skip():
    with pytest.raises(optest.Unsupported, match="no derivative"):
        check_grad(np.sign, (np.zeros(20),), backward=lambda g, x: -9 * g)


@both_twins
def test_mean_term_of_a_wide_softmax(faulty):
    backward = in_wide(lambda g, x: g * softmax(x) if faulty else softmax_backward(g, x))
    with verdict(faulty):
        check_grad(
            in_wide(softmax), (normal(4, 32000, dtype="bfloat16") / 2,), backward=backward, reference=softmax
        )


@both_twins
def test_cotangent_clipped(faulty):
    with verdict(faulty):
        check_grad(np.negative, (normal(99),), backward=lambda g, x: -(g.clip(-1, 1) if faulty else g))


@both_twins
def test_backward_overwrites_the_output(faulty):
    with verdict(faulty):
        check_grad(
            np.exp, (normal(9),), backward=lambda g, x, out: np.multiply(g, out, out=out if faulty else None)
        )


@both_twins
def test_float32_step_with_a_half_gradient(faulty):
    def step(weights, grad):
        return weights - 0.001 * grad.astype(weights.dtype)

    with verdict(faulty):
        inputs = normal(4096), normal(4096, dtype="bfloat16", seed=1)
        check_output(lambda w, g: step(w, -g if faulty else g), inputs, reference=step)


@both_twins
def test_mask_value_is_not_the_scale(faulty):
    mask = np.where(np.tri(32, k=-4), 0, -1e9).astype("f4")
    with verdict(faulty):
        check_output(lambda x, m: x * (1 + faulty) + m, (normal(32, 32), mask), reference=np.add)


@both_twins
def test_quantiser_may_differ_only_at_midpoints(faulty):
    def op(x):
        scaled = x.astype("f4") * (127 / abs(x.astype("f4")).max(-1, keepdims=True))
        return (np.trunc if faulty else np.rint)(scaled).astype(np.int8)

    def reference(x):
        return np.rint(x / abs(x).max(-1, keepdims=True) * 127)

    with verdict(faulty):
        check_output(op, (normal(256, 256, dtype="bfloat16"),), reference=reference)


def test_cotangent_of_ones_is_not_all_that_is_tried():
    test = explicit(register(in_wide(softmax), lambda g, x: 0 * g), {"X": normal(4, 9)}, {})
    with pytest.raises(KernelError):
        test.check_grad(["X"], "Out", user_defined_grad_outputs=[np.ones((4, 9))])


def test_checker_that_returns_false():
    with pytest.raises(KernelError):
        explicit(register(np.copy), {"X": normal(4)}, {}).check_output_customized(lambda outputs: False)


def test_inputs_fp32_must_be_the_originals():
    x = normal(9)
    test = explicit("relu", {"X": (-x).astype("f2")}, {"Out": x.clip(0)}, inputs_fp32={"X": x})
    with pytest.raises(UsageError, match="inputs_fp32"):
        test.check_output()


def causal(x):
    return np.where(np.tri(*x.shape, dtype=bool), x, -np.inf)


def softmax_from_zero(x):
    powers = np.exp(x - x.max(-1, keepdims=True, initial=0))
    return powers / powers.sum(-1, keepdims=True)


@both_twins
@pytest.mark.parametrize(
    ("wrong", "right", "declaration"),
    [
        (np.copy, causal, {}),
        (lambda x: np.where(np.isinf(x), 0, x), np.copy, {}),
        (softmax_from_zero, softmax, {}),
        (lambda x: x * (x < 255), np.copy, {"inputs": {"x": Tensor("n", low=0, high=255)}}),
        (lambda x: x * (x.shape[1] < 50257), np.copy, {"sizes": {"cols": OneOf(128, 50257)}}),
        (lambda x: x * (x.shape[1] < 65536), np.copy, {"sizes": {"cols": Size(1, 65536)}}),
        (lambda x: x.astype("i4").astype("i8"), np.copy, {"dtypes": ["int64"]}),
    ],
    ids=["mask", "infinity", "running_maximum", "domain_edge", "listed_size", "largest_size", "int64"],
)
def test_generated_inputs_reach_the_fault(faulty, wrong, right, declaration):
    with verdict(faulty):
        run_declared(wrong if faulty else right, right, **{"inputs": ROWS, **declaration})


@both_twins
def test_one_gradient_alone(faulty):
    def backward(grad, x, y, needs_grad):
        return grad * y, grad * x * (all(needs_grad) or not faulty)

    with verdict(faulty):
        run_declared(np.multiply, np.multiply, {"x": Tensor("n"), "y": Tensor("n")}, backward=backward)


def test_declared_tolerance_that_accepts_zeros():
    with pytest.raises(KernelError, match="cannot fail"):
        run_declared(np.sin, np.sin, ROWS, atol=10)


def test_slip_in_one_branch_of_a_reference():
    with pytest.raises(AttributeError):
        run_declared(
            lambda x, flip: x + 0, lambda x, flip: x.negated if flip else x, ROWS, attrs={"flip": OneOf(0, 1)}
        )


def test_misspelt_declaration_does_not_vanish():
    class Misspelt(OpTest):
        op = np.sin
        input = ROWS

    (test,) = unittest.defaultTestLoader.loadTestsFromTestCase(Misspelt)
    assert "has no tests" in test.run(unittest.TestResult()).errors[0][1]
    type("Complete", (Misspelt,), {"inputs": ROWS})
    assert not unittest.defaultTestLoader.getTestCaseNames(Misspelt)
