"""Values and sizes that send relu and fc down paths of their own."""

import numpy as np
import pytest

from optest import as_dtype, assert_close
from optest_ops import onednn

from ..dense.reference import fc as fc_reference


@pytest.fixture(params=["float32", "bfloat16", "float16"])
def dtype(request):
    return as_dtype(request.param)


def fc_results(grad_out, x, w, bias):
    return [array.to_numpy() for array in (onednn.fc(x, w, bias), *onednn.fc_grad(grad_out, x, w, bias))]


def expected_fc_results(*arrays):
    grad, x, w, bias = (np.asarray(array).astype(np.float64) for array in arrays)
    with np.errstate(invalid="ignore"):
        grad_x, grad_w = (grad @ w.T).reshape(x.shape), x.reshape(len(x), -1).T @ grad
        return fc_reference(x, w, bias), grad_x, grad_w, grad.sum(0)


@pytest.mark.parametrize("format", ["nchw", "nhwc", "nChw8c"])
@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan, -np.nan], ids=["inf", "-inf", "nan", "-nan"])
def test_a_dead_unit_stops_a_cotangent_that_is_not_finite(draw, dtype, format, value):
    x, grad_out = draw(2, 11, 3, 2, dtype=dtype), draw(2, 11, 3, 2, dtype=dtype)
    x[1, 10, :, 0], grad_out[1, 10, :, 0] = [-1, 0, 1], value
    found = onednn.relu_grad(grad_out, onednn.asarray(x, format))
    assert found.format == format
    np.testing.assert_array_equal(
        found.to_numpy().astype(np.float32), np.where(x > 0, grad_out.astype(np.float32), 0)
    )


@pytest.mark.parametrize("format", ["nchw", "nhwc", "nChw8c"])
@pytest.mark.parametrize("infinite", [0, 1, 2], ids=["grad_out", "input", "w"])
@pytest.mark.parametrize(("rows", "channels", "width"), [(3, 3, 5), (1, 3, 1), (35, 1, 51)])
def test_an_infinity_in_an_unpaired_term_stays_one(dtype, format, infinite, rows, channels, width):
    shapes = (rows, width), (rows, channels, 1, 3), (channels * 3, width), (width,)
    arrays = [np.ones(shape, dtype) for shape in shapes]
    arrays[infinite].flat[-1] = np.inf
    arrays[1] = onednn.asarray(arrays[1], format)
    for found, expected in zip(fc_results(*arrays), expected_fc_results(*arrays), strict=True):
        np.testing.assert_array_equal(found.astype(np.float64), expected)


@pytest.mark.parametrize(("rows", "depth", "width"), [(1, 801, 700), (33, 700, 801), (1025, 37, 70)])
def test_large_weights_and_many_rows(draw, dtype, rows, depth, width):
    shapes = (rows, width), (rows, depth), (depth, width), (width,)
    arrays = [draw(*shape, dtype=dtype) for shape in shapes]
    for found, expected in zip(fc_results(*arrays), expected_fc_results(*arrays), strict=True):
        assert_close(found, expected)


def test_a_recomputed_relu_has_the_mask_of_the_forward():
    rng = np.random.default_rng(0)
    # A reversed view takes the primitive, and its copy takes sgemm, which rounds otherwise.
    x, w = rng.standard_normal((1, 300), np.float32)[:, ::-1], rng.standard_normal((300, 40), np.float32)
    bias = -onednn.fc(x.copy(), w).to_numpy()[0]
    out = onednn.fc(x, w, bias, activation_type="relu").to_numpy()
    *_, grad_bias = onednn.fc_grad(np.ones_like(out), x, w, bias, activation_type="relu")
    assert (grad_bias.to_numpy() == (out[0] > 0)).all()
