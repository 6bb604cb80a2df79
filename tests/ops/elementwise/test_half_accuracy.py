"""Half-precision results are within 1 ulp: the true value lies strictly between the result's neighbours."""

import numpy as np
import pytest

import optest_ops
from optest import as_dtype, require_place

from .references import REFERENCES, reference

HALVES = ["float16", "bfloat16"]
ALL_BITS = np.arange(1 << 16, dtype=np.uint16)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def tables(dtype):
    """For each pattern of bits: its value, the value below it and the value above it, in float64."""
    # The product quiets the signalling NaNs, of which the C library's pow makes 1 ** NaN a NaN.
    values = ALL_BITS.view(dtype).astype(np.float64) * 1
    ordered = np.unique(values[~np.isnan(values)])
    position = np.searchsorted(ordered, values)
    return values, ordered.take(position - 1, mode="clip"), ordered.take(position + 1, mode="clip")


def assert_within_one_ulp(name, x_bits, y_bits, result_bits, values, below, above):
    expected, actual = reference(name, values[x_bits], values[y_bits]), values[result_bits]
    right = (below[result_bits] < expected) & (expected < above[result_bits]) & (expected != 0)
    right |= (expected == actual) | (np.isnan(expected) & np.isnan(actual))
    if not right.all():
        row, column = (int(index) for index in np.argwhere(~right)[0])
        x, y = values[x_bits[row, 0]], values[y_bits[column]]
        pytest.fail(f"{name}({x}, {y}) is {actual[row, column]} but should be {expected[row, column]}.")


def check_sample(machine, name, dtype):
    """Every value on one side, against special and random values on the other; then the sides swapped."""
    dtype = as_dtype(dtype)
    special = np.array([0, -0.0, 1, -1, 0.5, 3, -2, 1.008, 0.996, np.inf, -np.inf, np.nan]).astype(dtype)
    few = np.concatenate(
        [special.view(np.uint16), np.random.default_rng(0).choice(ALL_BITS, 4), ALL_BITS[1:2]]
    )
    for x_bits, y_bits in ((few[:, None], ALL_BITS), (ALL_BITS[:, None], few)):
        x, y = (bits.copy().view(dtype) for bits in np.broadcast_arrays(x_bits, y_bits))
        result = machine.run(getattr(optest_ops, f"elementwise_{name}"), x, y)
        assert_within_one_ulp(name, x_bits, y_bits, result.view(np.uint16), *tables(dtype))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", ["pow", "mod"])
def test_short_cuts_on_a_sample(any_machine, name, dtype):
    check_sample(any_machine, name, dtype)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", [name for name in REFERENCES if name not in ("pow", "mod")])
def test_the_rest_on_a_sample(machine, name, dtype):
    check_sample(machine, name, dtype)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", REFERENCES)
def test_every_pair_on_a_gpu(name, dtype):
    require_place("cuda")
    import cupy

    dtype = as_dtype(dtype)
    y_bits, on_device = cupy.asarray(ALL_BITS), list(map(cupy.asarray, tables(dtype)))
    for x_bits in y_bits.reshape(128, -1, 1):
        result = getattr(optest_ops, f"elementwise_{name}")(x_bits.view(dtype), y_bits.view(dtype))
        assert_within_one_ulp(name, x_bits, y_bits, result.view(np.uint16), *on_device)
