"""cast rounds once, and gives the same bits on every place."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from optest import UsageError, as_dtype
from optest_ops import ElementwiseKernel, cast, cast_grad
from optest_ops.casting import DTYPES, cuda_kernel

from .samples import FLOATS, exact_cast, hard_values

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def as_python(array):
    return (array.astype(np.float64) if array.dtype in FLOATS else array).tolist()


def assert_same_bits(actual, expected, x):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    differs = (actual.view(np.uint8) != expected.view(np.uint8)).reshape(len(x), -1).any(axis=1)
    assert not differs.any(), (
        f"{x[differs][:3]} became {actual[differs][:3]!r}, not {expected[differs][:3]!r}."
    )


@pytest.mark.parametrize("source", DTYPES)
def test_numpy_agrees_with_exact_arithmetic(source):
    x = hard_values(as_dtype(source))
    special = x[~np.isfinite(x) | (x == 0)][:: 1 + len(x) // 5000][:20]
    x = np.concatenate([np.random.default_rng(0).permutation(x)[:400], special, x[:3], x[-3:]])
    for dtype in map(as_dtype, DTYPES):
        # As text, a NaN equals a NaN and the two zeros differ.
        expected = [repr(exact_cast(value, dtype)) for value in as_python(x)]
        assert list(map(repr, as_python(cast(x, dtype)))) == expected, dtype


@pytest.mark.parametrize("source", DTYPES)
def test_cuda_gives_the_bits_that_numpy_does(gpu, source):
    x = hard_values(as_dtype(source))
    for dtype in DTYPES:
        assert_same_bits(gpu.run(cast, x, out_dtype=dtype), cast(x, dtype), x)


@pytest.mark.parametrize("source", ["int64", "uint32", "float8_e4m3fn", "bfloat16", "float64"])
def test_the_device_code_gives_the_bits_that_numpy_does(engine_machine, source):
    # One kernel with an output for each dtype compiles far sooner than a kernel for each.
    (expression,) = cuda_kernel().functor.outputs
    outputs = [expression.replace("Out<0>", f"Out<{number}>") for number in range(len(DTYPES))]
    x = hard_values(as_dtype(source))
    for result in engine_machine.run(ElementwiseKernel("cast_to_all", ["x"], outputs), x, out_dtypes=DTYPES):
        assert_same_bits(result, cast(x, result.dtype), x)


@pytest.mark.parametrize(
    ("value", "source", "dtype", "expected"),
    [
        (3.14, "float32", "bfloat16", 3.140625),
        (1 + 2**-11 + 2**-40, "float64", "float16", 1 + 2**-10),
        (1 + 2**-8 + 2**-40, "float64", "bfloat16", 1 + 2**-7),
        (2**60 + 2**52 + 1, "int64", "bfloat16", 2**60 + 2**53),
        (2**-133, "bfloat16", "float32", 2**-133),
        (65520, "float32", "float16", np.inf),
        (464, "float32", "float8_e4m3fn", 448),
        (465, "float32", "float8_e4m3fn", np.nan),
        (-2.9, "float32", "int32", -2),
        (300, "float16", "int8", 127),
        (-1, "float64", "uint8", 0),
        (np.inf, "float32", "int64", 2**63 - 1),
        (np.nan, "float32", "int32", 0),
        (np.nan, "float32", "bool", True),
        (300, "int32", "int8", 44),
        (1j, "complex64", "bool", True),
        (2 + 3j, "complex128", "float16", 2),
    ],
)
def test_documented_results(machine, value, source, dtype, expected):
    result = machine.run(cast, np.array(value, as_dtype(source)), out_dtype=dtype)
    assert (result.dtype, result.shape) == (as_dtype(dtype), ())
    assert_array_equal(as_python(result), expected)


@pytest.mark.parametrize("dtype", ["int8", "float8_e5m2", "float32", "complex128"])
@pytest.mark.parametrize(
    "view", [np.s_[:0], np.s_[:, :0], np.s_[1:, 1:], np.s_[::-1, ::2], np.s_[3, 1:]], ids=str
)
def test_narrower_and_wider_types_from_views(machine, view, dtype):
    whole = np.arange(70 * 90, dtype=np.float32).reshape(70, 90) % 7
    for x in (whole[view], whole.T[view]):
        result = machine.run(cast, x, out_dtype=dtype)
        assert (result.dtype, result.shape) == (as_dtype(dtype), x.shape)
        assert as_python(result) == x.tolist()


def test_a_cast_to_the_same_dtype_is_a_copy():
    x = np.ones(3)
    assert not np.shares_memory(cast(x, x.dtype), x)


def test_codes_names_and_dtypes():
    x = np.ones(2, np.float32)
    codes = {0: "bool", 1: "int16", 2: "int32", 3: "int64", 4: "float16", 5: "float32", 6: "float64"}
    codes |= {20: "uint8", 21: "int8", 22: "bfloat16", 23: "complex64", 24: "complex128"}
    assert {code: cast(x, code, in_dtype=5).dtype.name for code in codes} == codes
    assert cast(x, np.int8).dtype == cast(x, np.dtype("int8")).dtype == np.int8


def test_the_gradient_has_the_dtype_of_the_input(machine):
    x = np.ones(3, np.float16)
    assert_array_equal(machine.run(cast_grad, np.full(3, 2 + 5j), x), 2 * x, strict=True)
    assert cast_grad(*map(machine.put, (np.ones(3, np.int32), x))) is None


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: cast(x, None), "cannot take None for out_dtype"),
        (lambda x: cast(x, "half16"), "cannot take 'half16' for out_dtype"),
        (lambda x: cast(x, 7), "cannot take 7 for out_dtype"),
        (lambda x: cast(x, 5, in_dtype=4), "in_dtype=4, which is float16, but x is float64"),
        (lambda x: cast([1.0], 5), "x is of type list"),
        (lambda x: cast(x.astype(str), 5), "for x"),
        (lambda x: cast(x.astype(">f4"), 5), "byte order"),
        (lambda x: cast_grad(x[:1], x), r"grad_out to have shape \(3,\)"),
    ],
)
def test_a_wrong_call_is_refused(call, message):
    with pytest.raises(UsageError, match=message):
        call(np.ones(3))
