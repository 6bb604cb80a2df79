"""The shapes, dtypes and memory of the outputs of reshape2 and flatten_contiguous_range."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from optest import UsageError, as_dtype
from optest_ops import flatten_contiguous_range, flatten_contiguous_range_grad, reshape2, reshape2_grad


def address(array):
    return array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr


def counting(shape, dtype="float32"):
    return np.asarray(np.arange(np.prod(shape)).reshape(shape) % 16).astype(as_dtype(dtype))


@pytest.mark.parametrize(
    ("x_shape", "shape", "expected"),
    [
        ((2, 3, 4), [6, 4], (6, 4)),
        ((2, 3, 4), [0, -1], (2, 12)),
        ((2, 3, 4), [-1, 0, 2, 2], (2, 3, 2, 2)),
        ((), [-1], (1,)),
        ((1, 1), [], ()),
        ((0, 6), [0, 2, 3], (0, 2, 3)),
        ((0, 6), [0, 2, -1], (0, 2, 3)),
        ((0, 6), [-1, 3], (0, 3)),
        ((0,), [3, 0], (3, 0)),
    ],
)
def test_reshape(machine, x_shape, shape, expected):
    x = counting(x_shape)
    out, xshape = machine.run(reshape2, x, shape=shape)
    assert_array_equal(out, x.reshape(expected), strict=True)
    assert xshape.shape == (0, *x_shape)
    assert_array_equal(machine.run(reshape2_grad, out, x), x, strict=True)


@pytest.mark.parametrize(
    ("x_shape", "start", "stop", "expected"),
    [
        ((2, 3, 4, 5), 1, 2, (2, 12, 5)),
        ((2, 3, 4, 5), 0, -1, (120,)),
        ((2, 3, 4, 5), -2, -2, (2, 3, 4, 5)),
        ((2, 0, 4), 1, 2, (2, 0)),
        ((), 0, -1, (1,)),
    ],
)
def test_flatten(machine, x_shape, start, stop, expected):
    x = counting(x_shape)
    out, xshape = machine.run(flatten_contiguous_range, x, start_axis=start, stop_axis=stop)
    assert_array_equal(out, x.reshape(expected), strict=True)
    assert xshape.shape == (0, *x_shape)
    assert_array_equal(machine.run(flatten_contiguous_range_grad, out, x), x, strict=True)


@pytest.mark.parametrize("dtype", ["bool", "int8", "float8_e4m3fn", "bfloat16", "float64", "complex64"])
def test_outputs_keep_the_dtype_and_place_whether_or_not_memory_is_shared(machine, dtype):
    whole = counting((4, 6), dtype)
    for host, shared in ((whole, True), (whole[:, ::2], True), (whole.T, False)):
        x = machine.put(host)
        for out, xshape in (reshape2(x, [-1]), flatten_contiguous_range(x, 0, 1)):
            assert type(out) is type(xshape) is type(x)
            assert out.dtype == xshape.dtype == x.dtype
            assert (address(out) == address(x)) == shared
            assert machine.get(out).tobytes() == host.tobytes()


def test_sizes_may_be_arrays(machine):
    x, sizes = machine.put(counting((4, 6))), machine.put(np.array([3, -1], np.int32))
    assert reshape2(x, sizes)[0].shape == reshape2(x, [sizes[:1], 8])[0].shape == (3, 8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: reshape2(x, [5, 5]), "that has 25 elements, and x has 24"),
        (lambda x: reshape2(x, [5, -1]), "24 elements do not divide by 5"),
        (lambda x: reshape2(x, [-1, -1]), "one size may be -1"),
        (lambda x: reshape2(x, [-2, 12]), "no other may be negative"),
        (lambda x: reshape2(x, [4, 6, 0]), "has only 2 axes"),
        (lambda x: reshape2(x, [4.0, 6]), r"but shape=\[4.0, 6\]"),
        (lambda x: reshape2(x, None), "but shape=None"),
        (lambda x: reshape2(x, [1] * 100), "at most 63 sizes"),
        (lambda x: reshape2([1], [1]), "x is of type list"),
        (lambda x: reshape2_grad(x[0], x), "grad_out to be 24 elements of float32"),
        (lambda x: flatten_contiguous_range(x, 0, 2), "from -2 to 1.*stop_axis=2"),
        (lambda x: flatten_contiguous_range(x, -1, 0), "start_axis=-1 not to come after stop_axis=0"),
    ],
)
def test_a_wrong_call_is_refused(call, message):
    with pytest.raises(UsageError, match=message):
        call(counting((4, 6)))
