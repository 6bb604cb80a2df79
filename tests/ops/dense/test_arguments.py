"""fc as a plain function: exact cases, and what it refuses."""

import ml_dtypes
import numpy as np
import pytest

from optest import UsageError, require_place
from optest_ops import fc, fc_grad

X, W, BIAS = np.ones((2, 3), np.float32), np.ones((3, 4), np.float32), np.ones(4, np.float32)


@pytest.fixture(params=["cpu", "cuda"])
def put(request):
    """Moves a NumPy array to the place."""
    if require_place(request.param).name == "cpu":
        return np.asarray
    return pytest.importorskip("cupy").asarray


def values(array):
    return (array if isinstance(array, np.ndarray) else array.get()).astype(np.float64).tolist()


def test_a_case_worked_by_hand(put):
    x, w, bias = (put(np.array(a, np.float32)) for a in ([[1, 2]], [[1, -3], [2, 1]], [10, -1]))
    grad_out = put(np.array([[2, 5]], np.float32))
    assert values(fc(x, w, bias)) == [[15, -2]]
    assert values(fc(x, w, bias, activation_type="relu")) == [[15, 0]]
    assert list(map(values, fc_grad(grad_out, x, w, bias))) == [[[-13, 9]], [[2, 5], [4, 10]], [2, 5]]
    grads = fc_grad(grad_out, x, w, bias, activation_type="relu")
    assert list(map(values, grads)) == [[[2, 4]], [[2, 0], [4, 0]], [2, 0]]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_types_are_summed_in_float32(put, dtype):
    # A half-precision sum of ones stops growing at 256 or 2,048.
    long, short = put(np.ones((4096, 2), dtype)), put(np.ones((2, 2), dtype))
    assert values(fc(long.T, long)) == [[4096, 4096]] * 2
    _, grad_w, grad_bias = fc_grad(long, long, short, short[0])
    assert (values(grad_w), values(grad_bias)) == ([[4096, 4096]] * 2, [4096, 4096])
    assert grad_w.dtype == grad_bias.dtype == dtype


def test_float32_keeps_the_bits_that_tf32_drops(put):
    x = np.full((256, 256), 1 + 2.0**-20, np.float32)
    assert values(fc(put(x), put(np.eye(256, dtype=np.float32)))) == x.tolist()


def test_a_sum_of_no_terms_gives_the_bias(put):
    assert values(fc(put(X[:, :0]), put(W[:0]), put(BIAS))) == [[1] * 4] * 2


def test_relu_passes_nan_on(put):
    assert np.isnan(values(fc(put(X * np.nan), put(W), activation_type="relu"))).all()


def test_gradients_not_needed_are_none():
    grads = fc_grad(X @ W, X, W, BIAS, needs_grad=(False, True, False))
    assert [grad is None for grad in grads] == [True, False, True]
    assert fc_grad(X @ W, X, W)[2] is None


@pytest.mark.parametrize(
    ("arguments", "attrs", "message"),
    [
        ((X[0], W), {}, r"input to have at least 2 dimensions, but its shape is \(3,\)"),
        ((X, W[0]), {}, r"w to have 2 dimensions, but its shape is \(4,\)"),
        ((X, W.T), {}, r"w needs 3 rows, but its shape is \(4, 3\)"),
        ((X, W, BIAS[:3]), {}, r"bias of shape \(4,\) or \(1, 4\) .* but its shape is \(3,\)"),
        ((X, W.astype(np.float64)), {}, "w in the dtype of input, float32, but its dtype is float64"),
        ((X.astype(np.int32), W), {}, "its dtype is int32"),
        ((X.tolist(), W), {}, "input is of type list"),
        ((X, None), {}, "w to be of the type of input, numpy.ndarray, but it is of type NoneType"),
        ((X, W), {"in_num_col_dims": 2}, "from 1 to 1 .* in_num_col_dims=2"),
        ((X, W), {"in_num_col_dims": 1.0}, "an integer, but got in_num_col_dims=1.0"),
        ((X, W), {"activation_type": "gelu"}, "activation_type='gelu'"),
    ],
)
def test_a_bad_argument_is_named(arguments, attrs, message):
    with pytest.raises(UsageError, match=f"^fc .*{message}"):
        fc(*arguments, **attrs)


def test_a_cotangent_of_the_wrong_shape_is_refused():
    with pytest.raises(UsageError, match=r"grad_out to be float32 of shape \(2, 4\)"):
        fc_grad(X, X, W)


def test_needs_grad_must_cover_every_input():
    assert fc_grad(X @ W, X, W, needs_grad=[True, False])[1] is None
    with pytest.raises(UsageError, match=r"each of its 3 inputs, but got needs_grad=\[True, False\]"):
        fc_grad(X @ W, X, W, BIAS, needs_grad=[True, False])
