"""The documented behaviour at ties, zeros, NaN and the ends of the integers, and the refusal of bad calls."""

import tracemalloc

import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_array_equal

import optest_ops
from optest import UsageError, as_dtype, get_operator

from .references import REFERENCES, reference

FLOATS = ["float64", "float32", "float16", "bfloat16"]
# x, y, the value, dx and dy for a cotangent of 2. None is left open.
EDGES = {
    "mod": [
        (-1, 3, 2, 2, 2),
        (1, -3, -2, 2, 2),
        (7, 3, 1, 2, -4),
        (-7, -3, -1, 2, -4),
        (95, -94.5, -94, 2, 4),
        (6, 3, 0, 2, -4),
        (1, 0, nan, 2, None),
        (inf, 2, nan, 2, None),
        (1, inf, 1, 2, 0),
    ],
    "pow": [
        (0, 0, 1, 0, 0),
        (0, 1, 0, 2, 0),
        (0, 2, 0, 0, 0),
        (0, 0.5, 0, inf, 0),
        (0, -1, inf, -inf, None),
        (1, 0, 1, 0, 0),
        (nan, 0, 1, 0, nan),
        (1, nan, 1, nan, None),
        (-1, 3, -1, 6, nan),
        (-1, 2, 1, -4, nan),
        (-1, 4096, 1, -8192, nan),
        (-2, 0.5, nan, nan, nan),
        (-inf, 0.5, inf, None, None),
        (-1, inf, 1, None, None),
    ],
    "max": [(1, 2, 2, 0, 2), (3, 2, 3, 2, 0), (1, 1, 1, 1, 1), (nan, 1, nan, 2, 2), (1, nan, nan, 2, 2)],
    "min": [
        (1, 2, 1, 2, 0),
        (3, 2, 2, 0, 2),
        (inf, inf, inf, 1, 1),
        (nan, 1, nan, 2, 2),
        (1, nan, nan, 2, 2),
    ],
    "fmax": [(1, 2, 2, 0, 2), (1, 1, 1, 2, 0), (nan, 1, 1, 0, 2), (1, nan, 1, 2, 0), (nan, nan, nan, 2, 0)],
    "fmin": [(3, 2, 2, 0, 2), (1, 1, 1, 2, 0), (nan, 1, 1, 0, 2), (1, nan, 1, 2, 0), (nan, nan, nan, 2, 0)],
    "heaviside": [
        (-1, 5, 0, 0, 0),
        (-0.0, 5, 5, 0, 2),
        (1, nan, 1, 0, 0),
        (nan, 5, nan, 0, 0),
        (0, nan, nan, 0, 2),
    ],
}
# Enough for whole packs and a tail.
COPIES = 4099


def forward(name):
    return getattr(optest_ops, f"elementwise_{name}")


def backward(name):
    return getattr(optest_ops, f"elementwise_{name}_grad")


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", EDGES)
def test_values_and_gradients(machine, name, dtype):
    rows = np.tile(np.array(EDGES[name], object), (COPIES, 1))
    x, y = np.array(rows[:, :2].T, np.float64).astype(as_dtype(dtype), order="C")
    results = machine.run(forward(name), x, y), *machine.run(backward(name), np.full_like(x, 2), x, y)
    for result, column in zip(results, rows[:, 2:].T, strict=True):
        stated = np.not_equal(column, None)
        assert result.dtype == x.dtype
        assert_array_equal(result.astype(np.float64)[stated], column[stated].astype(np.float64))


@pytest.mark.parametrize("dtype", FLOATS)
def test_relu(machine, dtype):
    x = np.tile([-inf, -1, -0.0, 0, 3, inf, nan], COPIES).astype(as_dtype(dtype))
    value, grad = machine.run(optest_ops.relu, x), machine.run(optest_ops.relu_grad, np.full_like(x, 2), x)
    assert_array_equal(value.astype(np.float64), np.tile([0, 0, 0, 0, 3, inf, nan], COPIES))
    assert_array_equal(grad.astype(np.float64), np.tile([0, 0, 0, 0, 2, 2, 2], COPIES))


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("name", REFERENCES)
def test_integers_are_exact_and_wrap(machine, name, dtype):
    limits = np.iinfo(dtype)
    x = np.array([limits.min, limits.min + 1, -40, -7, -2, -1, 0, 1, 2, 3, 7, 39, limits.max], dtype)
    y = x[x != 0] if name in ("div", "mod") else x
    x, y = (array.copy() for array in np.broadcast_arrays(x[:, None], y))
    assert_array_equal(machine.run(forward(name), x, y), reference(name, x, y), strict=True)


def test_integer_powers(any_machine):
    x, y = np.array([[3, 2, -1, -1, 0], [39, -1, -1, -2, 0]])
    assert any_machine.run(optest_ops.elementwise_pow, x, y).tolist() == [3**39, 0, -1, 1, 1]


@pytest.mark.parametrize("name", ["div", "mod"])
@pytest.mark.parametrize("size", [1, 5, 70_001])
def test_integer_division_by_zero_is_an_error(any_machine, name, size):
    y = np.arange(size, dtype=np.int32)[::-1].copy()
    with pytest.raises(UsageError, match=f"elementwise_{name} cannot divide integers by zero"):
        any_machine.run(forward(name), y + 1, y)


def test_complex_division_does_not_overflow_inside(machine):
    x, y = np.array([[3e30 + 4e30j, 1e-30j], [3e30 + 4e30j, 1e-30]], np.complex64)
    quotient = machine.run(optest_ops.elementwise_div, x, y)
    assert_array_equal(np.round(quotient, 5), [1, 1j])


@pytest.mark.parametrize(
    ("x_shape", "y_shape", "axis", "shape"),
    [
        ((2, 3, 4), (4, 1), 2, (2, 3, 4)),
        ((3,), (2, 3, 4), 1, (2, 3, 4)),
        ((2, 1, 4), (2, 3), 0, (2, 3, 4)),
        ((2, 1), (1, 3), 1, (2, 3)),
        ((), (), -1, ()),
        ((2, 0, 4), (2,), 0, (2, 0, 4)),
    ],
)
def test_shapes(machine, x_shape, y_shape, axis, shape):
    x, y, ones = np.ones(x_shape), np.ones(y_shape), np.ones(shape)
    assert_array_equal(machine.run(optest_ops.elementwise_add, x, y, axis=axis), 2 * ones, strict=True)
    grads = machine.run(optest_ops.elementwise_add_grad, ones, x, y, axis=axis)
    for grad, operand in zip(grads, (x, y), strict=True):
        assert_array_equal(grad, operand * (ones.size // max(operand.size, 1)), strict=True)


def test_a_gradient_that_is_not_needed_is_none(machine):
    x, y = np.full((3, 4), 2.0), np.full(4, 5.0)
    dx, dy = machine.run(optest_ops.elementwise_mul_grad, x, x, y, needs_grad=(False, True))
    assert dx is None
    assert_array_equal(dy, np.full(4, 12.0), strict=True)


def test_a_bfloat16_gradient_is_summed_in_a_wider_type(machine):
    ones = np.ones((1 << 15, 3), as_dtype("bfloat16"))
    assert machine.run(optest_ops.elementwise_add_grad, ones, ones, ones[0])[1].tolist() == [1 << 15] * 3


def test_the_numpy_backward_makes_no_full_size_temporary():
    x, y = np.ones((2000, 1000), np.float32), np.ones(1000, np.float32)
    tracemalloc.start()
    try:
        optest_ops.elementwise_mul_grad(x, x, y)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1.25 * x.nbytes


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a: forward("add")(a(3), 2.0), "elementwise_add .* y .*is of type float"),
        (lambda a: forward("add")(a(3), a(4)), r"elementwise_add cannot broadcast x of shape \(3,\) and y"),
        (lambda a: forward("add")(a((2, 3)), a(3), axis=2), "cannot broadcast.*axis=2"),
        (lambda a: forward("add")(a((2, 3)), a(3), axis=-2), "from -1 to 2, but axis=-2"),
        (lambda a: forward("add")(a((2, 3)), a(3), axis=[1]), r"but axis=\[1\]"),
        (lambda a: forward("add")(a(3), a(3, "float32")), "y to be float64, as x is, but it is float32"),
        (lambda a: forward("pow")(a(3, "complex64"), a(3, "complex64")), "cannot take x of dtype complex64"),
        (lambda a: backward("mul")(a(4), a(3), a(3)), r"grad_out to have shape \(3,\), but it has \(4,\)"),
        (lambda a: backward("mul")(a(1), a(3), a(3)), r"grad_out to have shape \(3,\)"),
        (lambda a: backward("mul")(a(3, "float32"), a(3), a(3)), "grad_out to be float64"),
        (lambda a: backward("mul")(*[a(3, "int32")] * 3), "no gradient for integers"),
        (lambda a: backward("mul")(a(3), a(3), a(3), needs_grad=[True]), r"needs_grad=\[True\]"),
    ],
)
def test_a_wrong_call_is_refused(any_machine, call, message):
    with pytest.raises(UsageError, match=message):
        call(lambda shape, dtype="float64": any_machine.put(np.ones(shape, dtype)))


def test_operands_on_different_places_are_refused(engine_machine):
    with pytest.raises(UsageError, match=r"y .*is of type numpy\.ndarray"):
        optest_ops.elementwise_add(engine_machine.put(np.ones(3)), np.ones(3))


def test_inference_needs_no_kernel():
    (spec,) = get_operator("elementwise_pow").infer(
        np.ones((2, 3, 4), "float16"), np.ones(3, "float16"), axis=1
    )
    assert spec == ((2, 3, 4), np.float16)


@pytest.mark.parametrize("y_shape", [(70, 30, 40), (30, 1), (70, 1, 40)])
def test_transposed_operands_of_many_blocks(machine, y_shape):
    rng = np.random.default_rng(0)
    g, x = rng.integers(-9, 9, (2, 40, 70, 30)).astype(np.float32).transpose(0, 2, 3, 1)
    y = rng.integers(-9, 9, y_shape).astype(np.float32)
    assert_array_equal(machine.run(optest_ops.elementwise_mul, x, y), x * y, strict=True)
    dx, dy = machine.run(optest_ops.elementwise_mul_grad, g, x, y)
    summed = tuple(axis for axis, size in enumerate((1, *y_shape)[-3:]) if size == 1)
    assert_array_equal(dx, g * y, strict=True)
    assert_array_equal(dy, (g * x).sum(summed).reshape(y_shape), strict=True)
